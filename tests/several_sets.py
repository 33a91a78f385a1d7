"""A trial with an extra validation set, which other processes can import."""

import models
import tensorflow as tf

import estimator_harness as eh


class Tracker(eh.RunHook):
    def __init__(self, path):
        self.path = path

    def on_validation(self, step, metrics):
        with open(self.path, "a") as file:
            print(step, metrics["few/count"], file=file)


class SeveralSets(models.Flexible):
    def model_fn(self, features, labels, mode):
        spec = super().model_fn(features, labels, mode)
        log = self.context.get_data_config().get("log")
        return spec._replace(training_chief_hooks=[Tracker(log)] if log else [])

    def first(self, count):
        return tf.estimator.EvalSpec(lambda: self.share(models.records(count)))

    def build_validation_spec(self):
        return self.first(self.context.get_data_config()["validation"])

    def build_extra_validation_specs(self):
        self.paths = self.context.get_data_config()["paths"]
        return {"few": self.first(37)}


SEVERAL_SETS = f"{__file__}:SeveralSets"
