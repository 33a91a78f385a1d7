"""The bridge against Keras's own fit and evaluate."""

import numpy as np
import pytest
import tensorflow as tf
from models import IDS, X, Y, trial_of
from support import command, largest_difference

import estimator_harness as eh

keras, layers = tf.keras, tf.keras.layers
N, BATCH, EPOCHS = 192, 16, 2
CONFIG = {"max_steps": EPOCHS * N // BATCH, "hyperparameters": {"global_batch_size": BATCH}}
WEIGHTS = np.linspace(0.5, 2, len(X), dtype="float32")
WORDS = np.array(["ant", "bee", "cat", "dog"])[IDS % 4]


class Scale(layers.Layer):
    """With no usable config, a constant, a constraint and a loss of its own."""

    def __init__(self, offsets):
        super().__init__()
        self.offsets = tf.constant(offsets)

    def build(self, shape):
        self.factor = self.add_weight(
            "factor", shape[1:], initializer="ones", constraint=lambda w: tf.minimum(w, 1.01)
        )

    def call(self, inputs):
        self.add_loss(0.01 * tf.reduce_mean(inputs**2))
        return inputs * self.factor + self.offsets


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = (
            keras.Sequential([layers.Dense(5, "tanh"), Scale([0.1] * 5)]),
            layers.Dense(1),
        )

    def call(self, inputs, training=False):
        return self.out(self.hidden(inputs))


class Spread(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="spread")
        self.top = self.add_weight("top", initializer="zeros")

    def update_state(self, truth, predicted, sample_weight=None):
        self.top.assign(tf.maximum(self.top, tf.reduce_max(predicted)))

    def result(self):
        return self.top


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.2 * 0.5 ** tf.cast(step // 8, tf.float32)

    def get_config(self):
        return {}


def sequential(wrap):
    model = keras.Sequential(
        [
            layers.Dense(
                6,
                "relu",
                input_shape=[4],
                kernel_regularizer="l2",
                activity_regularizer="l1",
                use_bias=False,
            ),
            layers.BatchNormalization(momentum=0.8),
            layers.Dense(1, "sigmoid"),
        ]
    )
    wrap(model).compile(
        "adam", "binary_crossentropy", ["accuracy", keras.metrics.AUC(name="auc"), Spread()]
    )
    return model, (X, Y)


def functional(wrap):
    numbers, ids, words = (
        keras.Input(*each)
        for each in [
            ([4], None, "numbers"),
            ([], None, "ids", "int64"),
            ([], None, "words", "string"),
        ]
    )
    normalized = layers.Normalization(mean=0.1, variance=2)(numbers)
    looked_up = layers.StringLookup(vocabulary=["ant", "bee", "cat"])(words)
    parts = [normalized, layers.Embedding(20, 2)(ids), layers.Embedding(4, 2)(looked_up)]
    hidden = layers.Dense(4, "tanh")(layers.concatenate(parts))
    model = keras.Model(
        [numbers, ids, words],
        [layers.Dense(1, "sigmoid", name="label")(hidden), layers.Dense(1, name="size")(hidden)],
    )
    wrap(model).compile(
        optimizer=keras.optimizers.legacy.SGD(Halving(), 0.5, global_clipnorm=0.5),
        loss={
            "label": "binary_crossentropy",
            "size": lambda truth, predicted: tf.abs(truth - predicted)[:, 0],
        },
        loss_weights={"label": 1, "size": 0.3},
        weighted_metrics={"label": "accuracy"},
    )
    x = {"numbers": X, "ids": IDS, "words": WORDS}
    return model, (x, {"label": Y, "size": X[:, :1]}, {"label": WEIGHTS, "size": WEIGHTS[::-1]})


def subclassed(wrap):
    model = Subclassed()
    model(X[:1])
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.02, 30), 0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    wrap(model).compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True), ["mae"])
    return model, (X.astype("float64"), Y, WEIGHTS)


def feature_columns(wrap):
    columns = tf.feature_column
    words = columns.categorical_column_with_vocabulary_list("words", ["ant", "cat"])
    ids = columns.categorical_column_with_vocabulary_list("ids", [3, 1, 4], num_oov_buckets=2)
    features = [
        columns.numeric_column("numbers", 4),
        columns.indicator_column(words),
        columns.embedding_column(ids, 2),
        columns.embedding_column(columns.crossed_column([words, ids], 9), 2),
    ]
    model = keras.Sequential([layers.DenseFeatures(features), layers.Dense(1, "sigmoid")])
    x = {"numbers": X, "ids": IDS, "words": WORDS}
    model(head(x))
    wrap(model).compile("adam", "binary_crossentropy", ["accuracy"])
    return model, (x, Y)


def recurrent(wrap):
    model = keras.Sequential(
        [layers.Embedding(20, 3, mask_zero=True), layers.LSTM(3), layers.Dense(1)]
    )
    model.layers[0].trainable = False
    wrap(model).compile(keras.optimizers.SGD(0.1), "mse")
    return model, (np.stack([IDS, IDS[::-1], IDS % 2], 1), Y)


class Batches(keras.utils.Sequence):
    def __init__(self, data):
        self.data, self.epochs = data, 0

    def __len__(self):
        return -(-len(tf.nest.flatten(self.data)[0]) // BATCH)

    def __getitem__(self, index):
        return tf.nest.map_structure(lambda each: each[index * BATCH :][:BATCH], self.data)

    def on_epoch_end(self):
        self.epochs += 1


FORMS = {
    "arrays": lambda data: data,
    "dataset": lambda data: tf.data.Dataset.from_tensor_slices(data).batch(BATCH),
    "sequence": Batches,
}


def head(data):
    return tf.nest.map_structure(lambda each: each[:N], data)


def keras_trial(build, form="arrays", prepare=lambda model: None):
    class Bridged(eh.KerasTrial):
        def __init__(self, context):
            self.wrap = context.wrap_model

        def build_model(self):
            model, self.data = build(self.wrap)
            prepare(model)
            return model

        def build_training_data_loader(self):
            return FORMS[form](head(self.data))

        def build_validation_data_loader(self):
            return FORMS[form](self.data)

    return Bridged


@pytest.mark.parametrize(
    ("build", "form"),
    [
        *((sequential, form) for form in FORMS),
        (functional, "arrays"),
        (functional, "dataset"),
        (subclassed, "sequence"),
        (feature_columns, "dataset"),
        (recurrent, "arrays"),
    ],
)
def test_it_matches_fit_evaluate_and_predict(build, form, run_dir):
    model, data = build(lambda model: model)
    start = model.get_weights()
    run = eh.train(
        keras_trial(build, form, lambda each: each.set_weights(start)),
        {**CONFIG, "validate_every": 10},
        run_dir=run_dir,
    )

    x, y, weights = keras.utils.unpack_x_y_sample_weight(head(data))
    model.fit(x, y, BATCH, EPOCHS, 0, shuffle=False, sample_weight=weights)
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    assert run.metrics == pytest.approx(
        model.evaluate(x, y, BATCH, 0, weights, return_dict=True), abs=1e-5
    )
    loaded = eh.keras.load_weights(build(lambda model: model)[0], run)
    for ours, theirs in zip(loaded.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    serve = tf.saved_model.load(run.exports["model"]).signatures["serving_default"]
    inputs = x if isinstance(x, dict) else dict.fromkeys(serve.structured_input_signature[1], x)
    served = serve(
        **{k: tf.cast(v, serve.structured_input_signature[1][k].dtype) for k, v in inputs.items()}
    )
    for ours, theirs in zip(
        tf.nest.flatten(served), tf.nest.flatten(model.predict(x, verbose=0)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Dropping(eh.KerasTrial):
    shuffle = True

    def build_model(self):
        model = Subclassed()  # Not yet built.
        model.hidden = keras.Sequential(
            [layers.Dense(9), layers.Dropout(0.5), layers.BatchNormalization()]
        )
        model.compile("adam", "mse")
        return model

    def build_training_data_loader(self):
        return FORMS[self.context.get_hparam("form")]((X, Y))

    build_validation_data_loader = build_training_data_loader


@pytest.mark.parametrize("form", ["arrays", "sequence"])
def test_dropout_and_shuffling_resume_exactly(form, tmp_path, capsys):
    config = {"max_steps": 30, "hyperparameters": {"global_batch_size": BATCH, "form": form}}
    straight = eh.train(Dropping, config, run_dir=tmp_path / "straight")
    eh.train(Dropping, {**config, "max_steps": 17}, run_dir=tmp_path / "run")
    resumed = eh.train(Dropping, config, run_dir=tmp_path / "run")
    assert (largest_difference(straight, resumed), resumed.exact_resume) == (0, True)
    assert "anew each time" not in capsys.readouterr().err
    assert command("export", resumed.run_dir, f"--output={tmp_path}/exports") == 0
    (tmp_path / "a.jsonl").write_text('{"input_1": [1, 2, 3, 4]}')
    assert command("predict", resumed.run_dir, f"--input={tmp_path}/a.jsonl") == 0
    assert '{"output_1": [' in capsys.readouterr().out


class Vocabulary(eh.KerasTrial):
    def build_model(self):
        path = self.context.get_data_config()["words"]
        words = tf.feature_column.categorical_column_with_vocabulary_file(
            "words", path, num_oov_buckets=1
        )
        features = layers.DenseFeatures([tf.feature_column.embedding_column(words, 2)])
        model = keras.Sequential([features, layers.Dense(1)])  # Not yet built.
        model.compile("adam", "mse")
        return model

    def build_training_data_loader(self):
        return {"words": WORDS}, Y

    build_validation_data_loader = build_training_data_loader


def test_a_vocabulary_file_resumes_and_its_export_needs_it_no_more(tmp_path, capsys):
    (file := tmp_path / "words.txt").write_text("cat\nant\n")
    config = {**CONFIG, "data": {"words": str(file)}}
    straight = eh.train(Vocabulary, config, run_dir=tmp_path / "straight")
    eh.train(Vocabulary, {**config, "max_steps": 7}, run_dir=tmp_path / "run")
    resumed = eh.train(Vocabulary, config, run_dir=tmp_path / "run")
    assert (largest_difference(straight, resumed), resumed.exact_resume) == (0, True)
    file.unlink()
    (tmp_path / "a.csv").write_text("words\nant\ncat\nbee\ndog\n")
    assert command("predict", resumed.run_dir, f"--input={tmp_path}/a.csv") == 0
    _, ant, cat, bee, dog = capsys.readouterr().out.split()
    assert len({ant, cat, bee}) == 3 and bee == dog


def test_to_estimator_in_an_estimator_trial(run_dir):
    contexts = []

    def data():
        return tf.data.Dataset.from_tensor_slices(
            ({"features": X, "sample_weights": WEIGHTS}, Y)
        ).batch(BATCH)

    trial = trial_of(
        None,
        data,
        data,
        contexts=contexts,
        estimator=lambda: eh.keras.to_estimator(sequential(lambda m: m)[0], contexts[-1]),
    )
    run = eh.train(trial, {"max_steps": 5}, run_dir=run_dir)
    model = eh.keras.load_weights(sequential(lambda m: m)[0], run_dir)
    assert run.metrics["loss"] == pytest.approx(
        model.evaluate(X, Y, BATCH, 0, WEIGHTS)[0], abs=1e-5
    )


class OwnStep(Subclassed):
    def train_step(self, data):
        return super().train_step(data)


class OwnMetric(Subclassed):
    def compute_metrics(self, *args):
        return {**super().compute_metrics(*args), "extra": tf.constant(1.0)}


def compiled(make=Subclassed, **arguments):
    def build(wrap):
        model = wrap(make())
        if arguments:
            model.compile(loss="mse", **arguments)
        return model, (X, Y)

    return build


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (compiled(), "never compiled"),
        (compiled(OwnStep, optimizer="sgd"), "overrides train_step.*compute_loss"),
        (compiled(OwnMetric, optimizer="sgd"), "returns 'extra'"),
        (compiled(run_eagerly=True), "Remove run_eagerly"),
        (compiled(optimizer=["sgd", "adam"]), "several optimizers"),
        (compiled(optimizer=object()), "compile takes an optimizer"),
        (compiled(optimizer=keras.optimizers.SGD(use_ema=True)), "use_ema"),
        (lambda wrap: (layers.Dense(1), None), "must be a tf.keras.Model, but is a Dense"),
        (lambda wrap: (sequential(wrap)[0], (X, Y[:5])), "differ in length"),
        (lambda wrap: (sequential(wrap)[0], [X, Y]), "returned a list, but must return"),
    ],
)
def test_what_it_cannot_honour_is_refused(build, message, run_dir):
    with pytest.raises(ValueError, match=message):
        eh.train(keras_trial(build), CONFIG, run_dir=run_dir)


@pytest.mark.usefixtures("installed_keras")
def test_callbacks_and_keras_3_are_refused(run_dir):
    import keras as bare

    trial = type("Calling", (keras_trial(sequential),), {"keras_callbacks": lambda self: [1]})
    with pytest.raises(eh.UsageError, match="`fit` is never called"):
        eh.train(trial, CONFIG, run_dir=run_dir)
    if bare.__version__.startswith("3"):
        with pytest.raises(eh.UsageError, match="a Keras 3 Sequential"):
            eh.train(keras_trial(lambda wrap: (bare.Sequential(), None)), CONFIG, run_dir=run_dir)


@pytest.mark.parametrize("passes_it", [True, False])
def test_an_optimizer_that_the_user_wrapped(passes_it, tmp_path, capsys):
    class Wrapping(keras_trial(sequential)):
        def __init__(self, context):
            self.context, self.data = context, (X, Y)

        def build_model(self):
            wrapped = self.context.wrap_optimizer(keras.optimizers.SGD(0.1))
            model = self.context.wrap_model(keras.Sequential([layers.Dense(1, input_shape=[4])]))
            model.compile(wrapped if passes_it else keras.optimizers.SGD(0.1), "mse")
            return model

    whole = eh.train(Wrapping, CONFIG, run_dir=tmp_path / "whole")
    pieces = eh.train(Wrapping, {**CONFIG, "accumulate_steps": 2}, run_dir=tmp_path / "pieces")
    assert largest_difference(whole, pieces) < 1e-5
    assert ("another, unwrapped optimizer" in capsys.readouterr().err) != passes_it


def test_adapted_layers_and_batches_of_varying_length(run_dir):
    tokens = np.stack([WORDS, WORDS[::-1], WORDS], 1)

    def build(wrap, adapted=True):
        normalize, look_up = layers.Normalization(), layers.StringLookup()
        look_up.adapt(tokens)
        if adapted:
            normalize.adapt(3 * X + 5)
        numbers, words = keras.Input([4]), keras.Input([None], dtype="string")
        pooled = layers.GlobalAveragePooling1D()(layers.Embedding(5, 2)(look_up(words)))
        model = keras.Model(
            [numbers, words], layers.Dense(1)(layers.concatenate([normalize(numbers), pooled]))
        )
        wrap(model).compile("adam", "mse")
        return model, ((3 * X + 5, tokens), Y)

    class Ragged(Batches):
        def __getitem__(self, index):
            (numbers, words), labels = super().__getitem__(index)
            return (numbers, words[:, : 2 if index == 2 else 3]), labels

    class Trial(keras_trial(build)):
        def build_validation_data_loader(self):
            return Ragged(self.data)

    run = eh.train(Trial, CONFIG, run_dir=run_dir)
    fresh, data = build(lambda model: model, adapted=False)
    loss = eh.keras.load_weights(fresh, run).evaluate(Ragged(data), verbose=0)
    assert run.metrics["loss"] == pytest.approx(loss, abs=1e-5)


class OnWorkers(keras_trial(subclassed)):
    def __init__(self, context):
        self.wrap, self.form = context.wrap_model, context.get_hparam("form")

    def build_training_data_loader(self):
        return FORMS[self.form](head(self.data))


@pytest.mark.slow_unless_local
def test_two_workers_match_one(two_workers, tmp_path):
    # A Sequence's batches are each worker's own, so two of them make a global batch.
    configs = {
        form: {"max_steps": 20, "hyperparameters": {"global_batch_size": 2 * BATCH, "form": form}}
        for form in ("arrays", "sequence")
    }
    two_workers.train_all(f"{__file__}:OnWorkers", configs.items(), tmp_path)
    one = eh.train(OnWorkers, configs["arrays"], run_dir=tmp_path / "one")
    for form in configs:
        assert largest_difference(eh.load_run(tmp_path / form), one) < 1e-5
        assert eh.load_run(tmp_path / form).metrics["mae"] == pytest.approx(
            one.metrics["mae"], abs=1e-5
        )
