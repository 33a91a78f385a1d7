"""Models with tables, each beside its twin on a plain variable."""

import re

import numpy as np
import tensorflow as tf
from models import Flexible, spec_of, v1

import estimator_harness as eh

embedding, keras = eh.embedding, tf.keras
_random = np.random.default_rng(1)
USERS = _random.normal(size=(20, 3)).astype("float32")
FLAGS = _random.normal(size=(2, 3)).astype("float32")  # Fewer rows than three workers.
WORDS = np.array([f"wörd {each}" * (each % 3) for each in range(20)])  # With an empty one.

OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.3),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.3),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.3),
    "lazy": lambda: embedding.LazyAdamOptimizer(0.01),
    "adam": lambda: v1.train.AdamOptimizer(0.01),
}


class Tables(Flexible):
    """Two tables, one looked up twice. `kind` is plain, sharded, dynamic or words."""

    def table(self, name, start):
        kind = self.option("kind", "sharded")
        if kind == "plain":
            variable = v1.get_variable(name, initializer=start)
            return lambda ids: tf.nn.embedding_lookup(variable, ids)
        if kind == "sharded":
            return embedding.ShardedEmbedding(
                *start.shape, name=name, initializer=start, dtype="float32"
            )
        if kind == "dynamic":
            rows = np.arange(len(start)) * -(2**40), start
            table = embedding.DynamicEmbedding(3, name=name, initial_rows=rows, dtype="float32")
            return lambda ids: table(ids * -(2**40))
        table = embedding.DynamicEmbedding(3, name=name)
        return lambda ids: table(tf.gather(WORDS, ids))

    def model_fn(self, features, labels, mode):
        # Before the tables, whose ops would shift the seeds.
        out = v1.get_variable("out", initializer=np.linspace(-1, 1, 10, dtype="float32")[:, None])
        users, flags, ids = self.table("users", USERS), self.table("flags", FLAGS), features["id"]
        hidden = [users(ids) * flags(ids % 2), users((ids + 1) % 20), features["x"]]
        logits = tf.squeeze(tf.tanh(tf.concat(hidden, 1)) @ out, 1)
        if self.option("overflow") and mode == "train":
            # In one row's gradient alone, and so on one worker.
            is_due = tf.equal(v1.train.get_global_step(), 2) & (ids[0] >= 0)
            vector = users(ids[:1] * 0)
            logits += tf.reduce_sum(vector - tf.stop_gradient(vector)) * tf.where(is_due, 1e38, 0.0)
        return spec_of(logits, labels, mode, self.minimize)

    def minimize(self, loss):
        make, step = OPTIMIZERS[self.option("optimizer", "adagrad")], v1.train.get_global_step()
        optimizer, variables = self.context.wrap_optimizer(make()), v1.trainable_variables()
        if self.option("clip"):
            gradients, _ = tf.clip_by_global_norm(self.context.gradients(loss, variables), 1)
            return optimizer.apply_gradients(zip(gradients, variables, strict=True), step)
        if not self.option("scope"):
            return optimizer.minimize(loss, step)
        tables, others = embedding.split_embedding_variable_from_others(variables)
        with embedding.OptimizerScope(variables):
            of_tables = make().minimize(loss, var_list=tables)
        return tf.group(of_tables, optimizer.minimize(loss, step, others))

    def build_estimator(self):
        kind = self.option("kind")
        if kind == "columns":
            ids = tf.feature_column.categorical_column_with_vocabulary_list("id", range(17))
            optimizer = self.context.wrap_optimizer(lambda: embedding.LazyAdam(0.02))
            return tf.estimator.DNNClassifier(
                [4], [embedding.embedding_column(ids, 3, name="users")], optimizer=optimizer
            )
        if kind not in ("keras", "plain keras"):
            return super().build_estimator()
        ids, x = keras.Input([], name="id", dtype="int64"), keras.Input([4], name="x")
        users = embedding.ShardedEmbedding(20, 3, name="users", initializer=USERS)
        if kind == "plain keras":
            users = keras.layers.Embedding(20, 3, keras.initializers.Constant(USERS), name="users")
        dense = keras.layers.Dense(
            1, "sigmoid", kernel_initializer=keras.initializers.Constant(0.3)
        )
        model = keras.Model({"id": ids, "x": x}, dense(keras.layers.concatenate([users(ids), x])))
        model.compile(keras.optimizers.Adagrad(0.2), "binary_crossentropy", ["accuracy"])
        return eh.keras.to_estimator(model, self.context)

    def build_train_spec(self):
        spec = super().build_train_spec()
        return spec._replace(hooks=[*spec.hooks, CountRounds()])


class CountRounds(v1.train.SessionRunHook):
    def begin(self):
        ops = v1.get_default_graph().get_operations()
        print(
            "all-to-alls:", sum(bool(re.fullmatch(r"harness_alltoall_\d+", op.name)) for op in ops)
        )


TABLES = f"{__file__}:Tables"
