"""Trials whose hooks and summaries look into the step."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf
from models import TRAIN, Flexible, logits_of, spec_of, v1


class Recording(v1.train.SessionRunHook):
    """Saves what `fetches()` gives at every other step."""

    def __init__(self, name, fetches):
        self._name, self._make, self._seen = name, fetches, []

    def begin(self):
        self._fetches, self._step = self._make(), 0

    def before_run(self, run_context):
        self._step += 1
        return v1.train.SessionRunArgs(self._fetches if self._step % 2 else None)

    def after_run(self, run_context, run_values):
        self._seen += map(np.ravel, tf.nest.flatten(run_values.results or []))

    def end(self, session):
        np.save(Path(os.environ["SEEN"], self._name), np.concatenate(self._seen))


class Feeding(v1.train.SessionRunHook):
    def __init__(self, rate, logits):
        self._rate, self._logits, self._step = rate, logits, 0

    def before_run(self, run_context):
        self._step += 1
        feeds = {self._rate: 0.1 * self._step}
        if self._step == 4:
            feeds[self._logits] = np.linspace(-1, 1, 12)
        return v1.train.SessionRunArgs([], feeds)


class Watched(Flexible):
    def model_fn(self, features, labels, mode):
        logits = tf.identity(logits_of(features), name="logits")
        if mode != TRAIN:
            return spec_of(logits, labels, mode)
        v1.summary.scalar("spread", tf.math.reduce_std(logits))
        rate, step = v1.placeholder(tf.float32, []), v1.train.get_global_step()
        spec = spec_of(
            logits, labels, mode, lambda x: v1.train.MomentumOptimizer(rate, 0.5).minimize(x, step)
        )
        top = tf.reduce_max(logits * labels)
        rank = self.context.distributed.rank
        return spec._replace(
            training_hooks=[
                Feeding(rate, logits),
                Recording(f"all_{rank}", lambda: ["logits:0", top, features["id"]]),
            ],
            training_chief_hooks=[Recording("chief", lambda: [tf.sort(tf.sigmoid(logits))])],
        )


class Decaying(v1.train.SessionRunHook):
    """Writes in each of the three ways that a hook can."""

    def __init__(self, rate, count):
        self._halve, self._raise = rate.assign(rate / 2), rate.assign_add(0.01)
        self._count = count.assign_add(1)

    def before_run(self, run_context):
        run_context.session.run(self._raise)
        return v1.train.SessionRunArgs(self._count)

    def after_run(self, run_context, run_values):
        run_context.session.run(self._halve)


class DecayedByTheChief(Flexible):
    def model_fn(self, features, labels, mode):
        rate = v1.get_variable("rate", initializer=0.4, trainable=False)
        count = v1.get_variable("visits", initializer=0, trainable=False)
        optimizer, step = v1.train.GradientDescentOptimizer(rate), v1.train.get_global_step()
        spec = spec_of(logits_of(features), labels, mode, lambda x: optimizer.minimize(x, step))
        return spec._replace(training_chief_hooks=[Decaying(rate, count)])


class KeepingItsSize(Flexible):
    """Divides by a per-slot batch size that it has asked for once."""

    def __init__(self, context):
        super().__init__(context)
        self._size = context.get_per_slot_batch_size()

    def share(self, dataset):
        return self.context.wrap_dataset(dataset).batch(self._size, drop_remainder=True)

    def build_estimator(self):
        size = self._size

        def model_fn(features, labels, mode, params):
            x = tf.reshape(tf.reshape(features["x"], [params["values"]]), [self._size, 4])
            logits = logits_of({**features, "x": x})
            loss = tf.reduce_sum(tf.square(logits - labels)) / size
            train_op = self.minimize(loss) if mode == TRAIN else None
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

        return tf.estimator.Estimator(model_fn, params={"values": 4 * size})


class Summing(Flexible):
    def model_fn(self, features, labels, mode):
        return spec_of(tf.cumsum(logits_of(features)[:, None])[:, 0], labels, mode, self.minimize)
