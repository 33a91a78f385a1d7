"""Patterns from other people's code, as trials that workers can import."""

import os

import numpy as np
import tensorflow as tf
from models import TRAIN, AtStep, Flexible, Y, logits_of, records, spec_of, v1


def sgd(trial):
    return trial.context.wrap_optimizer(v1.train.MomentumOptimizer(0.1, 0.5))


class Alternating(Flexible):
    """Two optimizers take turns under a tf.cond, as a GAN's may."""

    def minimize(self, loss):
        step, (first, *rest) = v1.train.get_global_step(), v1.trainable_variables()
        chosen = loss > 0.7 if self.option("by_loss") else tf.equal(step % 2, 0)
        update = tf.cond(
            chosen,
            lambda: sgd(self).minimize(loss, var_list=[first]),
            lambda: sgd(self).minimize(loss, var_list=rest),
        )
        with tf.control_dependencies([update]):
            return step.assign_add(1).op


class TrainedByAHook(Flexible):
    def model_fn(self, features, labels, mode):
        spec = spec_of(logits_of(features), labels, mode, self.count, self.metrics)
        if mode != TRAIN:
            return spec
        update = sgd(self).minimize(spec.loss)

        class Train(v1.train.SessionRunHook):
            def before_run(self, run_context):
                run_context.session.run(update)

        return spec._replace(training_hooks=[Train()])

    def count(self, loss):
        return v1.train.get_global_step().assign_add(1)


class AccumulatingByHand(Flexible):
    def minimize(self, loss):
        step, variables, optimizer = v1.train.get_global_step(), v1.trainable_variables(), sgd(self)
        # Trainable by oversight, as such sums often are.
        sums = [
            v1.get_variable(f"sum_{v.op.name}", initializer=tf.zeros(v.shape)) for v in variables
        ]
        gradients = map(tf.convert_to_tensor, tf.gradients(loss, variables))
        added = [each.assign_add(g) for each, g in zip(sums, gradients, strict=True)]

        def apply():
            pairs = zip((each.read_value() for each in sums), variables, strict=True)
            with tf.control_dependencies([optimizer.apply_gradients(pairs)]):
                return tf.group([each.assign(tf.zeros_like(each)) for each in sums])

        with tf.control_dependencies(added):
            update = tf.cond(tf.equal(step % 3, 2), apply, tf.no_op)
        with tf.control_dependencies([update]):
            return step.assign_add(1).op


class StatefulRnn(Flexible):
    def model_fn(self, features, labels, mode):
        rows = tf.reshape(features["x"], [self.context.get_per_slot_batch_size(), 4, 1])
        layer = tf.keras.layers.SimpleRNN(1, stateful=mode == TRAIN, unroll=True)
        logits = layer(rows)[:, 0]

        def minimize(loss):
            update = sgd(self).minimize(loss, v1.train.get_global_step(), layer.trainable_weights)
            with tf.control_dependencies([update]):
                return tf.group(layer.updates)

        return spec_of(logits, labels, mode, minimize)


class OwnState(Flexible):
    """Each worker has a table, and a variable that a hook sets, of its own."""

    def model_fn(self, features, labels, mode):
        sums = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0, name="sums")
        shift = v1.get_variable("shift", initializer=0.0, trainable=False)
        total = sums.lookup(features["id"]) + 0.01 * labels
        with tf.control_dependencies([sums.insert(features["id"], total)] if mode == TRAIN else []):
            logits = logits_of(features) + total + shift
        rank = self.context.distributed.rank
        hook = AtStep(2, lambda run_context: shift.load(rank, run_context.session))
        return spec_of(logits, labels, mode, self.minimize)._replace(training_hooks=[hook])


class Noisy(Flexible):
    """Has each worker write the first step's draws to a file. Their rows take turns."""

    def build_train_spec(self):
        def draw():
            return tf.random.uniform([])

        def python():
            value = tf.numpy_function(lambda: np.float32(np.random.random()), [], tf.float32)
            return tf.reshape(value, [])

        def input_fn():
            offset = draw()
            dataset = records().map(lambda x, y: ({**x, "before": draw() + offset}, y))
            dataset = self.context.wrap_dataset(dataset, shard_dataset=False)
            rank = self.context.distributed.rank
            dataset = dataset.flat_map(lambda *row: tf.data.Dataset.from_tensors(row).repeat(2))
            dataset = dataset.shard(2, rank)  # So each worker has every record.
            order = dataset.enumerate().map(lambda index, _: float(index)).shuffle(200)
            seeds = tf.data.Dataset.random().map(float)
            return (
                tf.data.Dataset.zip((dataset, order, seeds))
                .map(
                    lambda row, order, seed: (
                        {
                            **row[0],
                            "after": draw(),
                            "python": python(),
                            "order": order,
                            "seed": seed,
                        },
                        row[1],
                    )
                )
                .batch(6)
            )

        return tf.estimator.TrainSpec(input_fn)

    def model_fn(self, features, labels, mode):
        if mode == TRAIN:
            draws = {
                name: features[name] for name in ("before", "after", "python", "order", "seed")
            }
            draws["model"] = tf.random.uniform([6])
            draws["function"] = tf.function(lambda: tf.random.uniform([6]))()
            lines = [
                tf.strings.reduce_join(tf.concat([[name], tf.as_string(each)], 0), separator=" ")
                for name, each in draws.items()
            ]
            path = f"{os.environ['DRAWS']}/{self.context.distributed.rank}"
            with tf.control_dependencies([tf.io.write_file(path, tf.strings.join(lines, "\n"))]):
                labels = tf.identity(labels)
        return super().model_fn(features, labels, mode)


class BadRecord(Flexible):
    """The record that BAD_RECORD numbers can't be parsed, in the input that BAD_INPUT names."""

    def parsed(self, dataset, name):
        bad = int(os.environ["BAD_RECORD"]) if os.environ.get("BAD_INPUT") == name else -1
        numbered = self.context.wrap_dataset(dataset.enumerate())

        def parse(index, row):
            return row[0], row[1] + tf.strings.to_number(tf.where(tf.equal(index, bad), "n/a", "0"))

        return numbered.map(parse).batch(self.context.get_per_slot_batch_size())

    def build_train_spec(self):
        spec = super().build_train_spec()
        return spec._replace(input_fn=lambda: self.parsed(records().repeat(), "training"))

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(lambda: self.parsed(records(len(Y)), "validation"))


def named(trial):
    return f"{__file__}:{trial.__name__}"
