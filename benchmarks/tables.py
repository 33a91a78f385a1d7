"""What sharded tables cost: step time against size and against a plain lookup, and memory."""

import resource
import statistics
import tempfile
import time

import numpy as np
import tensorflow as tf

import estimator_harness as eh

v1 = tf.compat.v1
PAIRS, STEPS, BATCH = 5, 1500, 1024
step_secs = []


class Clock(v1.train.SessionRunHook):
    """Its only per-step work is the time."""

    def begin(self):
        step_secs.clear()

    def after_run(self, run_context, run_values):
        step_secs.append(time.perf_counter())


class Peak(eh.MetricReducer):
    def accumulate(self, metric):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    def cross_slot_reduce(self, per_slot_metrics):
        return max(per_slot_metrics)


class Lookup(eh.EstimatorTrial):
    """Uniformly random ids, the worst case for the caches, into a small tower."""

    def model_fn(self, features, labels, mode):
        rows, width, kind, optimizer = map(
            self.context.get_hparam, ("rows", "width", "kind", "optimizer")
        )
        if kind == "plain":
            vectors = tf.nn.embedding_lookup(v1.get_variable("table", [rows, width]), features)
        else:
            vectors = eh.embedding.ShardedEmbedding(rows, width, name="table")(features)
        hidden = tf.keras.layers.Dense(64, "relu")(vectors)
        loss = tf.reduce_mean((tf.keras.layers.Dense(1)(hidden) - 1) ** 2)
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = {"peak_gib": self.context.make_metric(loss, Peak(), np.float32)}
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        make = {"sgd": v1.train.GradientDescentOptimizer, "adagrad": v1.train.AdagradOptimizer}
        train_op = self.context.wrap_optimizer(make[optimizer](0.01)).minimize(
            loss, v1.train.get_global_step()
        )
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def build_estimator(self):
        return tf.estimator.Estimator(self.model_fn)

    def ids(self, batches):
        def draw(number):
            rows = self.context.get_hparam("rows")
            return tf.random.stateless_uniform([BATCH], [number, 0], 0, rows, tf.int64)

        return self.context.wrap_dataset(tf.data.Dataset.range(batches)).map(draw).prefetch(2)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(lambda: self.ids(10**6), hooks=[Clock()])

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(lambda: self.ids(10))


def run(config, **hyperparameters):
    with tempfile.TemporaryDirectory() as run_dir:
        return eh.train(Lookup, {**config, "hyperparameters": hyperparameters}, run_dir=run_dir)


def step_ms(rows, kind="sharded"):
    run({"max_steps": STEPS}, rows=rows, width=16, kind=kind, optimizer="adagrad")
    return 1000 * np.median(np.diff(step_secs))


def peak_gib(workers):
    # The second validation comes after a save, and so has seen the peak of both.
    config = {
        "max_steps": 20,
        "validate_every": 10,
        "workers": workers,
        "keep_latest": 1,
        "keep_best": 0,
        "checkpoint_every": 10,
    }
    return run(config, rows=2**24, width=64, kind="sharded", optimizer="sgd").metrics["peak_gib"]


def show(title, pairs):
    ratios = [first / second for first, second in pairs]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{title}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{first:.2f} against {second:.2f}"
    )


if __name__ == "__main__":
    # First, since a process's peak is of its whole life.
    show(
        "Peak GiB with a 4 GiB table, each of two workers against one", [(peak_gib(2), peak_gib(1))]
    )
    times = [(step_ms(10**7), step_ms(10**5), step_ms(10**5, "plain")) for _ in range(PAIRS)]
    show("Step ms, 10,000,000 rows against 100,000", [(large, small) for large, small, _ in times])
    show("Step ms, sharded against plain", [(small, plain) for _, small, plain in times])
