"""What `make test-matrix` tries in each environment: each kind of model, and each command."""

import numpy as np
import tensorflow as tf
from models import FLEXIBLE
from support import command
from table_models import TABLES

import estimator_harness as eh

X = np.random.default_rng(0).normal(size=(64, 4))


class Keras(eh.KerasTrial):
    def build_model(self):
        tf.keras.utils.set_random_seed(1)  # Stock tf-keras 2.17 then fails on Python 3.12.
        model = tf.keras.Sequential([tf.keras.layers.Dropout(0.1), tf.keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    def build_training_data_loader(self):
        return X, X.sum(1)

    build_validation_data_loader = build_training_data_loader


if __name__ == "__main__":
    run = eh.train("digits", {"max_steps": 200, "precision": "float16"}, run_dir="digits")
    assert run.metrics["accuracy"] > 0.9
    assert "serving_default" in tf.saved_model.load(run.exports["digits"]).signatures
    for model, extra in ((FLEXIBLE, {"canned": True}), (TABLES, {"kind": "words"}), (Keras, {})):
        check = eh.testing.check_trial(
            model, {"hyperparameters": {"global_batch_size": 8, **extra}}
        )
        assert check.exact_resume, check
    config = {"max_steps": 20, "validate_every": 10, "search": {"max_trials": 2}}
    assert eh.search("digits", config, run_dir="search").best_trial is not None
    assert command("report", "search") == 0
    print("Python {python}, TensorFlow {tensorflow}".format(**run.versions))
