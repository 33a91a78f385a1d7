"""What `fit` does with optimizers, `trainable` and each form of data, the bridge does too."""

import collections

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from support import weights

import estimator_harness as eh

keras, layers = tf.keras, tf.keras.layers
current, legacy = keras.optimizers, keras.optimizers.legacy
X = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
Y, W = X.sum(1, keepdims=True), np.linspace(0.1, 2, 12, dtype="float32")
BATCH, STEPS = 4, 6
CONFIG = {"max_steps": STEPS, "hyperparameters": {"global_batch_size": BATCH}}


def dense(units=1, **options):
    return layers.Dense(units, kernel_initializer=keras.initializers.Constant(0.2), **options)


def trial_of(build, load=lambda: (X, Y)):
    class Bridged(eh.KerasTrial):
        def build_model(self):
            return build()

        def build_training_data_loader(self):
            return load()

        build_validation_data_loader = build_training_data_loader

        def build_serving_input_receiver_fns(self):
            return {}

    return Bridged


def check(run_dir, build, load=lambda: (X, Y)):
    run = eh.train(trial_of(build, load), CONFIG, run_dir=run_dir)
    model, data = build(), load()
    arguments = {"x": data}
    if isinstance(data, tuple):
        arguments = dict(zip(("x", "y", "sample_weight"), data, strict=False), batch_size=BATCH)
    model.fit(**arguments, epochs=2, shuffle=False, verbose=0)
    expected, fitted = model.evaluate(**arguments, verbose=0, return_dict=True), model.get_weights()
    assert run.metrics == pytest.approx(expected, rel=1e-5, abs=1e-5)
    for ours, theirs in zip(eh.keras.load_weights(model, run).get_weights(), fitted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    return run


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    """With no config, a tensor, a variable, and a schedule inside it."""

    def __init__(self, steps):
        self.steps, self.factor = tf.constant(float(steps)), tf.Variable(0.5)
        self.after = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)

    def __call__(self, step):
        ramp = tf.minimum(tf.cast(step + 1, tf.float32) / self.steps, 1)
        return self.factor * ramp * self.after(step) * tf.where(step % 2 == 0, 1.0, 0.5)


class Boosted(current.Adam):
    def __init__(self, boosts, **options):
        super().__init__(**options)
        self.boosts = boosts

    def compute_gradients(self, loss, var_list, tape=None):
        return [(g + 0.5, v) for g, v in super().compute_gradients(loss, var_list, tape)]

    def update_step(self, gradient, variable):
        super().update_step(gradient, variable)
        variable.assign(variable * self.boosts.get(variable.ref(), 1))


class Smoothed(legacy.Optimizer):
    """With no config, and with updates that count on a tf.function to run."""

    def __init__(self, rates):
        super().__init__("Smoothed")
        self.rates = rates

    def _create_slots(self, var_list):
        for each in var_list:
            self.add_slot(each, "last")

    def _transform_loss(self, loss):
        return 2 * loss

    def _resource_apply_dense(self, grad, var):
        last = self.get_slot(var, "last")
        var.assign_sub(self.rates.get(var.name, 0.01) * (grad + last))
        return last.assign(grad)


class Tempered(keras.Model):
    """With a weight whose name has no scope, and a loss that reads the optimizer's step."""

    def __init__(self):
        super().__init__()
        self.first, self.last = dense(2, name="first"), dense(name="last")
        self.heat = tf.Variable(1.0, name="heat")

    def call(self, x):
        return self.heat * self.last(self.first(x))

    def compute_loss(self, x, y, predicted, sample_weight):
        step = tf.cast(self.optimizer.iterations, tf.float32)
        return super().compute_loss(x, y, predicted * (1 + step / 20), sample_weight)


def current_subclass(model):
    optimizer = Boosted({model.last.kernel.ref(): 0.9}, weight_decay=0.5)
    optimizer.learning_rate = Warmup(3)
    optimizer.exclude_from_weight_decay([model.first.kernel], ["^heat"])
    optimizer.build(model.trainable_variables)
    return optimizer


def legacy_with_functions(model):
    rate, seen = tf.Variable(0.05), tf.Variable(0.0)

    def transform(pairs):
        seen.assign_add(1)
        return [(g * (0 if v is model.first.bias else 1 / seen), v) for g, v in pairs]

    optimizer = legacy.SGD(
        lambda: rate / tf.cast(optimizer.iterations + 1, tf.float32),
        gradient_aggregator=lambda pairs: [(g / 2, v) for g, v in pairs],
        gradient_transformers=[transform],
    )
    optimizer.nesterov = True
    return optimizer


def in_a_loss_scale_optimizer(model):
    inner = Smoothed({"heat:0": 0.002})
    return keras.mixed_precision.LossScaleOptimizer(inner, dynamic=False, initial_scale=8)


def tempered(make_optimizer):
    def build():
        model = Tempered()
        model(X)
        model.compile(make_optimizer(model), "mse")
        return model

    return build


@pytest.mark.parametrize("make", [current_subclass, in_a_loss_scale_optimizer])
def test_an_optimizer_is_the_one_that_was_built(make, run_dir):
    check(run_dir, tempered(make))


def test_an_optimizers_functions_and_their_state(run_dir):
    saved = weights(check(run_dir, tempered(legacy_with_functions)))
    assert [value for name, value in saved.items() if "optimizer_state" in name] == [STEPS]
    assert "SGD/learning_rate" not in saved  # A function gives it.


def test_sgd_on_a_table_clips_and_schedules_as_it_does_in_fit(tmp_path):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 1 / tf.cast(tf.bitwise.left_shift(tf.ones_like(step), step), tf.float32)

    def build(layer):
        model = keras.Sequential([layer, dense(name="out")])
        model.compile(current.SGD(Halving(), clipnorm=0.5, clipvalue=0.01), "mse")
        return model

    ids, start = np.arange(12), keras.initializers.Constant(0.1)
    table = lambda: eh.embedding.ShardedEmbedding(12, 2, initializer=start, name="t")  # noqa: E731
    run = eh.train(trial_of(lambda: build(table()), lambda: (ids, Y)), CONFIG, run_dir=tmp_path)
    model = build(layers.Embedding(12, 2, start))
    model.fit(ids, Y, BATCH, 2, 0, shuffle=False)
    np.testing.assert_allclose(weights(run)["out/kernel"], model.layers[1].kernel, atol=1e-5)


def test_trainable_is_what_it_was_at_compile(run_dir):
    def build():
        norm = layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([dense(2, input_shape=[3], name="a"), norm, dense(name="b")])
        model.layers[0].trainable = False
        model.compile(current.Adam(0.1), "mse")
        model.layers[0].trainable, norm.trainable = True, False
        return model

    # Released runs resume only while these names stay.
    assert {name for name in weights(check(run_dir, build)) if "norm" not in name} == {
        *("a/kernel", "a/bias", "b/kernel", "b/bias", "keras_weight_names"),
        *(f"Adam/{slot}/b/{name}" for slot in "mv" for name in ("kernel", "bias")),
        *("global_step", "learning_rate"),
    }


class Batches(keras.utils.Sequence):
    def __init__(self, batch_of):
        self.batch_of = batch_of

    def __len__(self):
        return len(X) // BATCH

    def __getitem__(self, index):
        return self.batch_of(slice(index * BATCH, (index + 1) * BATCH))


def two_outputs():
    x = keras.Input([3])
    model = keras.Model(x, [dense(name="a")(x), dense(name="b")(x)])
    # Not "mse", which would hide the difference between a column and a vector.
    loss = lambda truth, predicted: tf.reduce_mean((truth[:, :1] - predicted) ** 2, 1)  # noqa: E731
    model.compile(legacy.SGD(0.05), loss, weighted_metrics=["mae"])
    return model


class OwnLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.out = dense()
        self.compile(legacy.SGD(0.05))

    def call(self, x):
        self.add_loss(tf.reduce_mean((predicted := self.out(x) - 1) ** 2))
        return predicted

    def compute_loss(self, x, y, predicted, sample_weight):
        assert y is None
        weighted = [] if sample_weight is None else [sample_weight[0] * predicted[0, 0]]
        return self.compiled_loss(y, predicted, regularization_losses=self.losses + weighted)


Inputs = collections.namedtuple("Inputs", "sparse dense")
Batch = collections.namedtuple("Batch", "x y w")
SPARSE = scipy.sparse.csr_matrix(np.maximum(X, 0))


class Product(keras.Model):
    def __init__(self):
        super().__init__()
        self.out = dense()
        self.compile(legacy.SGD(0.05), "mse")

    def call(self, x):
        return self.out(x.sparse) * x.dense


def temporal():
    model = keras.Sequential([dense(input_shape=[3, 1])])
    model.compile(current.Nadam(0.05), "mse")
    return model


def batched(data, size=BATCH):
    return tf.data.Dataset.from_tensor_slices(data).batch(size)


DATA = {
    "pandas and tensors": (
        two_outputs,
        lambda: (tf.constant(X), [pd.Series(Y[:, 0]), pd.DataFrame(-Y)], [None, W]),
    ),
    "sequence of lists": (
        two_outputs,
        lambda: Batches(lambda i: [tf.constant(X[i]), [Y[i], -Y[i]], [None, W[i]]]),
    ),
    "dataset of namedtuples": (
        two_outputs,
        lambda: batched(Batch(X, {"a": None, "b": Y}, (None, W))),
    ),
    "no targets": (OwnLoss, lambda: (X, None, W)),
    "dataset with no targets": (OwnLoss, lambda: batched((X, None, W), 5)),
    "sparse": (Product, lambda: (Inputs(SPARSE, W[:, None]), Y)),
    "temporal": (
        temporal,
        lambda: tuple(each.tolist() for each in (X[..., None], -X[..., None], abs(X))),
    ),
}


@pytest.mark.parametrize("form", DATA)
def test_each_form_of_data(form, run_dir):
    check(run_dir, *DATA[form])


def test_a_loss_with_no_targets_is_refused(run_dir):
    with pytest.raises(eh.UsageError, match="have no targets"):
        eh.train(trial_of(two_outputs, lambda: (X,)), CONFIG, run_dir=run_dir)


def test_only_tensorflows_own_error_is_taken_for_a_capture(tmp_path):
    def fail():
        raise RuntimeError("Attempting to capture an EagerTensor without building a function.")

    with pytest.raises(RuntimeError, match="Attempting to capture"):
        eh.train(trial_of(two_outputs, fail), CONFIG, run_dir=tmp_path / "a")
    outside = tf.constant(X)
    with pytest.raises(eh.UsageError, match="made outside it"):
        eh.train(trial_of(two_outputs, lambda: (outside + 1, Y)), CONFIG, run_dir=tmp_path / "b")
