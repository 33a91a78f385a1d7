"""Trials for a search, whose results are known without training."""

import os
import signal
import time
from pathlib import Path

import tensorflow as tf
from models import AtStep

import estimator_harness as eh

v1 = tf.compat.v1
built_in_this_process = []


class Bowl(eh.EstimatorTrial):
    """Its validation loss is (x - 3)² + 1 / step."""

    def __init__(self, context):
        super().__init__(context)
        built_in_this_process.append(self)
        self.x, self.fate = context.get_hparam("x"), context.get_hparams().get("fate")
        if self.fate == "invalid":
            raise eh.InvalidHP("not this one")
        if self.fate == "raises" or os.environ.get("BROKEN"):
            raise KeyError("the user's own bug")
        if self.fate == "dies":
            os.kill(os.getpid(), signal.SIGKILL)

    def model_fn(self, features, mode):
        step, weight = v1.train.get_global_step(), v1.get_variable("weight", [])
        if mode == "eval":
            loss = (self.x - 3.0) ** 2 + 1 / tf.cast(step, tf.float32)
            loss += float("nan") if self.fate == "validates_nan" else 0
            counts = {
                "built": len(built_in_this_process),
                "threads": int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)),
                "workers": self.context.distributed.size,
            }
            metrics = {name: v1.metrics.mean(float(count)) for name, count in counts.items()}
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        loss = tf.reduce_mean((weight - features) ** 2) + (
            float("nan") if self.fate == "diverges" else 0
        )
        optimizer = self.context.wrap_optimizer(v1.train.GradientDescentOptimizer(0.1))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, step))

    def input_fn(self):
        return self.context.wrap_dataset(tf.data.Dataset.from_tensor_slices([1.0, 2.0])).batch(1)

    def build_estimator(self):
        return tf.estimator.Estimator(self.model_fn)

    def build_train_spec(self):
        def wait(run_context):
            Path(os.environ["WAITING"]).write_text(str(os.getpid()))
            while os.path.exists(os.environ["WAITING"]):
                time.sleep(0.01)

        waits = os.environ.get("WAITING_TRIAL") == self.context.get_tensorboard_path().name
        return tf.estimator.TrainSpec(self.input_fn, hooks=[AtStep(2, wait)] * waits)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(self.input_fn)


BOWL = f"{__file__}:Bowl"
