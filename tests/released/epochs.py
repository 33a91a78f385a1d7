"""The script behind `script-1`. With KILL_AT, it dies at that step."""

import json
import os
import random

import numpy as np
import tensorflow as tf

v1, out = tf.compat.v1, os.environ["OUT"]
x = np.random.normal(size=(22, 3)).astype("float32")
generator, order = np.random.default_rng(1), np.arange(22)


def batches():
    generator.shuffle(order)
    rows = tf.data.Dataset.from_tensor_slices(({"x": x[order]}, x[order].sum(1)))
    return rows.shuffle(22).batch(4)


def model_fn(features, labels, mode):
    rows = tf.nn.dropout(features["x"], 0.2) if mode == "train" else features["x"]
    guess = tf.reduce_sum(rows * v1.get_variable("w", [3]), 1)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"guess": guess})
    loss = tf.reduce_mean((guess - labels) ** 2)
    optimizer = v1.train.MomentumOptimizer(v1.placeholder_with_default(0.1, [], "rate"), 0.5)
    train_op = optimizer.minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


class Decay(v1.train.SessionRunHook):
    def __init__(self):
        self.rate, self.steps = 0.1, []

    def before_run(self, context):
        return v1.train.SessionRunArgs([], {"rate:0": self.rate})

    def after_run(self, context, values):
        self.steps.append(context.session.run(v1.train.get_global_step()))
        self.rate *= 0.9 + 0.1 * random.random()
        if str(self.steps[-1]) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), 9)


features = {"x": tf.io.FixedLenFeature([3], tf.float32)}
serving = tf.estimator.export.build_parsing_serving_input_receiver_fn(features)
config = tf.estimator.RunConfig(out, save_checkpoints_steps=4, keep_checkpoint_max=1)
model, hook, seen = tf.estimator.Estimator(model_fn, config=config), Decay(), []
for epoch in range(4):
    model.train(batches, hooks=[hook])
    seen += [model.evaluate(batches)["loss"], next(model.predict(batches))["guess"]]
    if epoch == 0:
        model.export_saved_model(f"{out}/export", serving)
with open(os.path.join(model.model_dir, "results.json"), "w") as file:
    numbers = [*seen, *hook.steps, hook.rate, *model.get_variable_value("w")]
    json.dump([float(each) for each in numbers], file)
