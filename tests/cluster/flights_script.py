"""A wide-and-deep job on the flights, written for parameter servers: `flights_script.py FOLDER`.

FOLDER's parent has the data, as `train.npz` and `test.npz`. If FOLDER ends in `-killed`, the chief
is killed halfway, once.
"""

import os
import signal
import sys

import numpy as np
import tensorflow as tf

columns, optimizers = tf.feature_column, tf.keras.optimizers.legacy
FOLDER, STEPS = sys.argv[1], 4200


def flights(name):
    table = dict(np.load(os.path.join(os.path.dirname(FOLDER), f"{name}.npz")))
    labels = table.pop("late")
    return tf.data.Dataset.from_tensor_slices((table, labels))


def own_shard(config):
    shard = flights("train").shard(config.num_worker_replicas, config.global_id_in_cluster)
    return shard.shuffle(5000).repeat().batch(128)


class Kills(tf.estimator.SessionRunHook):
    def before_run(self, _):
        return tf.estimator.SessionRunArgs(tf.compat.v1.train.get_global_step())

    def after_run(self, _, step):
        is_due = FOLDER.endswith("-killed") and model.config.is_chief and step.results > STEPS * 0.6
        if is_due and not os.system(f"mkdir {FOLDER}.has_killed 2>/dev/null"):
            os.kill(os.getpid(), signal.SIGKILL)


names = ["carrier", "origin", "dest", "month", "day", "hour"]
categories = [columns.categorical_column_with_identity(name, 128) for name in names]
crosses = [["month", "day"], ["month", "day", "hour"], ["month", "day", "carrier"]]
model = tf.estimator.DNNLinearCombinedClassifier(
    FOLDER,
    linear_feature_columns=categories + [columns.crossed_column(keys, 50_000) for keys in crosses],
    linear_optimizer=lambda: optimizers.Ftrl(1.0),
    dnn_feature_columns=[columns.embedding_column(category, 8) for category in categories],
    dnn_optimizer=lambda: optimizers.Adam(3e-3),
    dnn_hidden_units=[64, 32],
    config=tf.estimator.RunConfig(save_checkpoints_steps=STEPS // 4),
)
spec = columns.make_parse_example_spec(categories)
exporter = tf.estimator.FinalExporter(
    "final", tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
)
tf.estimator.train_and_evaluate(
    model,
    tf.estimator.TrainSpec(own_shard, STEPS, [Kills()]),
    tf.estimator.EvalSpec(
        lambda: flights("test").batch(4096),
        steps=None,
        exporters=exporter,
        start_delay_secs=0,
        throttle_secs=10,
    ),
)
