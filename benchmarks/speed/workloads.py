"""The models of `make bench`. The harness and its peers build them from the same classes.

Data that is streamed from files suits stock Estimator best, since it keeps the graph small.
"""

import os
import time
import types

import tensorflow as tf

import estimator_harness as eh

v1 = tf.compat.v1
CATEGORIES = ["carrier", "origin", "dest", "month", "day", "hour"]
TOKENS = [f"C{number}" for number in range(1, 27)]
NUMBERS = [f"I{number}" for number in range(1, 14)]
STEP_ENDS = []


class FromFiles(eh.EstimatorTrial):
    def records(self, part):
        path = os.path.join(self.context.get_data_config()["folder"], f"{self.name}.{part}")
        return tf.data.FixedLengthRecordDataset(path, self.record_bytes)

    def batches(self, records):
        share = self.context.wrap_dataset(records)
        return share.batch(self.context.get_per_slot_batch_size()).map(self.decode).prefetch(2)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(
            lambda: self.batches(self.records("train").shuffle(2000).repeat())
        )

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(lambda: self.batches(self.records("test")), steps=None)


class Mlp(FromFiles):
    """784-128-10 on Fashion-MNIST."""

    name, record_bytes = "fashion", 1 + 784

    def decode(self, records):
        rows = tf.reshape(tf.io.decode_raw(records, tf.uint8), [-1, 1 + 784])
        return rows[:, 1:], tf.cast(rows[:, 0], tf.int64)

    def model_fn(self, features, labels, mode):
        hidden = tf.keras.layers.Dense(128, "relu")(tf.cast(features, tf.float32) / 255)
        logits = tf.keras.layers.Dense(10)(hidden)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = {"accuracy": v1.metrics.accuracy(labels, tf.argmax(logits, 1))}
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        v1.summary.scalar("loss", loss)
        optimizer = self.context.wrap_optimizer(v1.train.AdamOptimizer(1e-3))
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def build_estimator(self, run_config=None):
        return tf.estimator.Estimator(self.model_fn, config=run_config)


class LargeMlp(Mlp):
    """With a table of 1 GB, of which each step changes a few rows."""

    def model_fn(self, features, labels, mode):
        spec = super().model_fn(features, labels, mode)
        table = v1.get_variable("table", [2**22, 64], trainable=False)
        if mode == tf.estimator.ModeKeys.EVAL:
            return spec
        change = table.scatter_add(tf.IndexedSlices(1.0, labels))
        return spec._replace(train_op=tf.group(spec.train_op, change.op), training_hooks=[Clock()])


class Clock(v1.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        STEP_ENDS.append(time.perf_counter())


class WideDeep(FromFiles):
    """The bundled wide_deep's columns and optimizers, on the flights."""

    name, record_bytes = "flights", 4 * 8

    def decode(self, records):
        late, miles, *codes = tf.unstack(tf.io.decode_raw(records, tf.int32), 8, axis=1)
        distance = tf.cast(miles, tf.float32) / 1000
        return {"distance": distance, **dict(zip(CATEGORIES, codes, strict=True))}, late

    def build_estimator(self, run_config=None):
        columns, optimizers = tf.feature_column, tf.keras.optimizers.legacy
        categories = [columns.categorical_column_with_identity(name, 128) for name in CATEGORIES]
        crosses = [["month", "day"], ["month", "day", "hour"], ["month", "day", "carrier"]]
        return tf.estimator.DNNLinearCombinedClassifier(
            linear_feature_columns=[
                *categories,
                *(columns.crossed_column(keys, 50_000) for keys in crosses),
            ],
            linear_optimizer=lambda: optimizers.Ftrl(1.0),
            dnn_feature_columns=[
                *(columns.embedding_column(category, 8) for category in categories),
                columns.numeric_column("distance"),
            ],
            dnn_optimizer=lambda: optimizers.Adam(3e-3),
            dnn_hidden_units=[64, 32],
            config=run_config,
        )


class Criteo(eh.EstimatorTrial):
    """Wide and deep on 26 hashed and 13 numeric columns, from dense tensors in memory."""

    buckets = 10_000

    def path(self, name):
        return os.path.join(self.context.get_data_config()["folder"], f"criteo.{name}")

    def batches(self, part):
        def read(name, dtype, *width):
            whole = tf.io.parse_tensor(tf.io.read_file(self.path(f"{part}.{name}")), dtype)
            return tf.reshape(whole, [-1, self.context.get_per_slot_batch_size(), *width])

        def of_unknown_size(*batch):
            """As after `Dataset.batch`."""
            return tf.nest.map_structure(lambda x: v1.placeholder_with_default(x, [None]), batch)

        columns = tf.unstack(read("tokens", tf.string, len(TOKENS)), axis=2)
        columns += tf.unstack(read("numbers", tf.float32, len(NUMBERS)), axis=2)
        whole = dict(zip(TOKENS + NUMBERS, columns, strict=True)), read("labels", tf.int64)
        return tf.data.Dataset.from_tensor_slices(whole).map(of_unknown_size)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(lambda: self.batches("train").repeat().prefetch(2))

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(lambda: self.batches("test").prefetch(2), steps=None)

    def build_estimator(self, run_config=None):
        columns = tf.feature_column
        hashed = [columns.categorical_column_with_hash_bucket(key, self.buckets) for key in TOKENS]
        numeric = [columns.numeric_column(name) for name in NUMBERS]
        return tf.estimator.DNNLinearCombinedClassifier(
            linear_feature_columns=hashed + numeric,
            dnn_feature_columns=[columns.embedding_column(each, 16) for each in hashed] + numeric,
            dnn_hidden_units=[128, 64],
            config=run_config,
        )


class CriteoSparse(Criteo):
    """The same model, on lists of up to four values that are parsed from TFRecords."""

    def batches(self, part):
        spec = {name: tf.io.VarLenFeature(tf.string) for name in TOKENS}
        spec |= {name: tf.io.FixedLenFeature([], tf.float32) for name in NUMBERS}
        spec["label"] = tf.io.FixedLenFeature([], tf.int64)

        def parse(records):
            features = tf.io.parse_example(records, spec)
            return features, features.pop("label")

        records = tf.data.TFRecordDataset(self.path(f"{part}.tfrecord"))
        return records.batch(self.context.get_per_slot_batch_size()).map(parse)


class CriteoLarge(Criteo):
    buckets = 1_000_000


class DeepFm(Criteo):
    """With lookups of its own in two tables that all fields share, and Adam."""

    buckets = 260_000

    def model_fn(self, features, labels, mode):
        size = self.buckets // len(TOKENS)
        tokens = tf.stack([features[name] for name in TOKENS], 1)
        ids = tf.strings.to_hash_bucket_fast(tokens, size) + size * tf.range(26, dtype=tf.int64)
        small = v1.random_normal_initializer(stddev=0.01)
        weights = v1.get_variable("weights", [self.buckets], initializer=small)
        factors = v1.get_variable("factors", [self.buckets, 16], initializer=small)
        vectors = tf.nn.embedding_lookup(factors, ids)
        pairs = tf.square(tf.reduce_sum(vectors, 1)) - tf.reduce_sum(tf.square(vectors), 1)
        logits = tf.reduce_sum(tf.nn.embedding_lookup(weights, ids), 1)
        logits += 0.5 * tf.reduce_sum(pairs, 1)
        numbers = tf.stack([features[name] for name in NUMBERS], 1)
        hidden = tf.concat([tf.reshape(vectors, [-1, 26 * 16]), numbers], 1)
        for units in (128, 64):
            hidden = tf.keras.layers.Dense(units, "relu")(hidden)
        logits += tf.keras.layers.Dense(1)(hidden)[:, 0]
        loss = v1.losses.sigmoid_cross_entropy(labels, logits)
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = {"auc": v1.metrics.auc(labels, tf.sigmoid(logits))}
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        v1.summary.scalar("loss", loss)
        optimizer = self.context.wrap_optimizer(v1.train.AdamOptimizer(1e-3))
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def build_estimator(self, run_config=None):
        return tf.estimator.Estimator(self.model_fn, config=run_config)


def trial_class(name):
    if name == "cnn":
        from estimator_harness_models.fashion_mnist.model_def import FashionMnist

        return FashionMnist
    return globals()[name.title().replace("_", "")]


def stock_context(config, **replaced):
    """What a peer builds a trial with: the config's values, and wrappers that do nothing."""
    hyperparameters = config["hyperparameters"]
    calls = {
        "get_hparams": lambda: hyperparameters,
        "get_data_config": lambda: config.get("data", {}),
        "get_per_slot_batch_size": lambda: (
            hyperparameters["global_batch_size"] // config.get("workers", 1)
        ),
        **dict.fromkeys(("wrap_dataset", "wrap_optimizer", "wrap_model"), lambda same: same),
    }
    return types.SimpleNamespace(**{**calls, **replaced})
