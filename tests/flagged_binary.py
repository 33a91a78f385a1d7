"""An absl binary with flags of its own."""

import numpy as np
import tensorflow as tf
from absl import flags, logging
from models import Flexible, batches

import estimator_harness as eh

flags.DEFINE_float("shift", 0, "A number that each worker reports.")
flags.DEFINE_multi_string("tag", [], "Words that each worker counts.")


class Flagged(Flexible):
    def metrics(self, labels, probability):
        class Each(eh.MetricReducer):
            def accumulate(self, metric):
                return metric

            def cross_slot_reduce(self, per_slot_metrics):
                return per_slot_metrics

        values = {"shifts": flags.FLAGS.shift, "tags": len(flags.FLAGS.tag)}
        make = self.context.make_metric
        return {name: make(tf.constant(each), Each(), np.float32) for name, each in values.items()}

    def build_train_spec(self):
        logging.info("In brief")
        logging.debug("In detail: %s", flags.FLAGS.shift)
        return tf.estimator.TrainSpec(lambda: self.context.wrap_dataset(batches()), max_steps=3)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(lambda: self.context.wrap_dataset(batches()))


if __name__ == "__main__":
    eh.main(Flagged)
