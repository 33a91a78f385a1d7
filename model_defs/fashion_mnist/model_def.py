"""A Keras CNN on Fashion-MNIST. Set data.folder to read the IDX files from a folder of yours."""

from typing import Any

import tensorflow as tf

import estimator_harness as eh

from . import data


class FashionMnist(eh.KerasTrial):
    shuffle = True

    def build_model(self) -> Any:
        hparams, layers = self.context.get_hparams(), tf.keras.layers
        model = tf.keras.Sequential(
            [
                tf.keras.Input([28, 28, 1], name="image"),
                layers.Rescaling(1 / 255),
                layers.Conv2D(16, 3, padding="same", activation="relu"),
                layers.MaxPool2D(),
                layers.Conv2D(32, 3, padding="same", activation="relu"),
                layers.MaxPool2D(),
                layers.Flatten(),
                layers.Dropout(hparams["dropout"]),
                layers.Dense(128, activation="relu"),
                layers.Dense(10, activation="softmax", dtype="float32", name="probabilities"),
            ]
        )
        rate = tf.keras.optimizers.schedules.CosineDecay(
            hparams["learning_rate"], hparams["decay_steps"]
        )
        model = self.context.wrap_model(model)
        model.compile(
            tf.keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", ["accuracy"]
        )
        return model

    def build_training_data_loader(self) -> Any:
        return data.load("train", self.context.get_data_config().get("folder"))

    def build_validation_data_loader(self) -> Any:
        return data.load("t10k", self.context.get_data_config().get("folder"))
