import numpy as np
import pytest
import tensorflow as tf
from models import TRAIN, X, Y, model_fn, trial_of, v1
from support import history, largest_difference, weights

import estimator_harness as eh

keras, mixed = tf.keras, tf.keras.mixed_precision


def sgd(rate):
    return v1.train.GradientDescentOptimizer(rate)


def minimizing(optimizer, loss):
    step, variables = v1.train.get_global_step(), v1.trainable_variables()
    if isinstance(optimizer, v1.train.Optimizer):
        return optimizer.minimize(loss(), step)
    optimizer.iterations = step
    if isinstance(optimizer, keras.optimizers.legacy.Optimizer):
        return optimizer.get_updates(loss(), variables)[0]
    return optimizer.minimize(loss, variables)


def regression(make_optimizer, *, factor=1.0, overflow_at=(), train=minimizing):
    """A trial whose optimizer is `make_optimizer(context, rate)`."""
    contexts = []

    def model(features, labels, mode):
        layer = keras.layers.Dense(1, kernel_initializer="zeros", name="dense")
        layer.build([None, 4])

        def loss():
            return tf.reduce_mean((tf.cast(layer(features["x"]), tf.float32)[:, 0] - labels) ** 2)

        if mode != TRAIN:
            return tf.estimator.EstimatorSpec(mode, loss=loss())
        train_op = train(
            make_optimizer(contexts[-1], 0.1 / factor),
            lambda: loss() * factor * features["boost"][0],
        )
        return tf.estimator.EstimatorSpec(mode, loss=loss(), train_op=train_op)

    def data():
        def boosted(index):
            overflows = tf.reduce_any(tf.equal(index, tf.constant(overflow_at, tf.int64)))
            return {"x": X, "boost": tf.fill([len(X)], tf.where(overflows, 1e30, 1.0))}, Y

        return tf.data.Dataset.range(1000).map(boosted)

    return trial_of(model, data, lambda: data().take(1), contexts=contexts)


def wrapped_sgd(context, rate):
    return context.wrap_optimizer(sgd(rate))


def scales(run):
    return [row["metrics"].get("loss_scale") for row in history(run, "train")]


FLOAT16 = {"max_steps": 20, "precision": "float16"}
WAYS = {
    "v1": wrapped_sgd,
    "legacy": lambda context, rate: context.wrap_optimizer(keras.optimizers.legacy.SGD(rate)),
    "current": lambda context, rate: context.wrap_optimizer(keras.optimizers.SGD(rate)),
    "configured": lambda _, rate: eh.precision.configure_optimizer(sgd(rate), use_float16=True),
    "configured, then wrapped": lambda context, rate: context.wrap_optimizer(
        eh.precision.configure_optimizer(sgd(rate), True)
    ),
    "wrapped, then configured": lambda *both: eh.precision.configure_optimizer(
        wrapped_sgd(*both), True
    ),
    "stock inside": lambda context, rate: context.wrap_optimizer(
        mixed.LossScaleOptimizer(keras.optimizers.legacy.SGD(rate))
    ),
    "stock outside": lambda context, rate: mixed.LossScaleOptimizer(
        context.wrap_optimizer(keras.optimizers.legacy.SGD(rate))
    ),
    "current stock inside": lambda context, rate: context.wrap_optimizer(
        mixed.LossScaleOptimizer(keras.optimizers.SGD(rate))
    ),
    "v1 stock outside": lambda *both: v1.mixed_precision.MixedPrecisionLossScaleOptimizer(
        wrapped_sgd(*both), "dynamic"
    ),
}


@pytest.fixture(scope="module")
def in_float32(tmp_path_factory):
    return eh.train(
        regression(wrapped_sgd), {"max_steps": 20}, run_dir=tmp_path_factory.mktemp("f") / "run"
    )


@pytest.mark.parametrize("way", WAYS)
def test_tiny_gradients_are_scaled_exactly_once(way, in_float32, run_dir):
    run = eh.train(regression(WAYS[way], factor=1e-6), FLOAT16, run_dir=run_dir)
    assert weights(run)["kernel"] == pytest.approx(weights(in_float32)["kernel"], abs=5e-3)
    assert scales(run) == [2**15]
    assert mixed.global_policy().name == "float32"


def test_without_scaling_they_learn_nothing_and_bfloat16_needs_none(in_float32, tmp_path):
    trial = regression(wrapped_sgd, factor=1e-6)
    unscaled = eh.train(trial, {**FLOAT16, "loss_scale": 1}, run_dir=tmp_path / "a")
    assert not weights(unscaled)["kernel"].any()
    run = eh.train(trial, {"max_steps": 20, "precision": "bfloat16"}, run_dir=tmp_path / "b")
    assert 0 < largest_difference(run, in_float32) < 0.02
    assert scales(run) == [None]


@pytest.mark.parametrize("way", ["v1", "legacy", "current"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_overflow_skips_its_step_and_the_scale_resumes(way, accumulate, tmp_path):
    config = {**FLOAT16, "accumulate_steps": accumulate, "max_steps": 6, "validate_every": 1}
    trial = regression(WAYS[way], factor=0.01, overflow_at=[2 * accumulate])
    eh.train(trial, {**config, "max_steps": 4}, run_dir=tmp_path / "run")
    run = eh.train(trial, config, run_dir=tmp_path / "run")
    assert scales(run) == [2**15] * 2 + [2**14] * 4
    losses = [row["metrics"]["loss"] for row in history(run, "validation")]
    assert losses[0] > losses[1] == losses[2] > losses[3]
    assert weights(run)["global_step"] == 6
    assert largest_difference(run, eh.train(trial, config, run_dir=tmp_path / "straight")) == 0


def test_a_train_op_that_counts_for_itself_is_not_counted_twice(run_dir):
    class LikeBerts(v1.train.Optimizer):
        def apply_gradients(self, grads_and_vars, global_step=None, name=None):
            return tf.group(
                [variable.assign_sub(gradient) for gradient, variable in grads_and_vars]
            )

    def train(context, loss):
        variables, step = v1.trainable_variables(), v1.train.get_global_step()
        clipped = [
            tf.clip_by_value(each, -0.1, 0.1) for each in context.gradients(loss(), variables)
        ]
        optimizer = context.wrap_optimizer(LikeBerts(False, "bert"))
        return tf.group(
            optimizer.apply_gradients(zip(clipped, variables, strict=True), step),
            step.assign(step + 1),
        )

    trial = regression(lambda context, _: context, factor=0.01, overflow_at=[1], train=train)
    saved = weights(eh.train(trial, FLOAT16, run_dir=run_dir))
    assert (saved["global_step"], saved["loss_scale/value"]) == (20, 2**14)
    assert np.isfinite(saved["kernel"]).all()


@pytest.mark.parametrize("max_steps", [5, 999])
def test_a_run_whose_every_step_overflows_is_an_error(max_steps, run_dir):
    with pytest.raises(eh.RunError, match=f"overflowed at each of the last {min(max_steps, 50)}"):
        config = {**FLOAT16, "loss_scale": 1e30, "max_steps": max_steps}
        eh.train(regression(wrapped_sgd), config, run_dir=run_dir)


def test_gradients_that_go_round_the_scale_are_an_error(tmp_path):
    def train(optimizer, loss):
        variables = v1.trainable_variables()
        return optimizer.apply_gradients(
            zip(tf.gradients(loss(), variables), variables, strict=True)
        )

    with pytest.raises(eh.UsageError, match=r"went round the loss scale.*context\.gradients"):
        eh.train(regression(wrapped_sgd, train=train), FLOAT16, run_dir=tmp_path / "a")
    with pytest.raises(eh.UsageError, match=r"loss must be scaled.*wrap_optimizer"):
        eh.train(regression(lambda _, rate: sgd(rate)), FLOAT16, run_dir=tmp_path / "b")


@pytest.mark.parametrize(
    "make",
    [
        lambda _, rate: eh.precision.configure_optimizer(sgd(rate), True, loss_scale=128),
        lambda context, rate: context.wrap_optimizer(
            mixed.LossScaleOptimizer(keras.optimizers.legacy.SGD(rate), False, 128)
        ),
    ],
)
def test_an_optimizer_keeps_its_own_scale(make, run_dir, capsys):
    assert scales(eh.train(regression(make), FLOAT16, run_dir=run_dir)) == [128]
    assert capsys.readouterr().err.count("keeps its own loss scale (128), not dynamic") == 1


def test_warnings_where_nothing_happens(tmp_path, capsys):
    eh.train(trial_of(model_fn), {"max_steps": 1, "precision": "bfloat16"}, run_dir=tmp_path / "a")
    assert "no op of the model computes in it" in capsys.readouterr().err
    run = eh.train(
        regression(wrapped_sgd), {"max_steps": 9, "graph_rewrite": True}, run_dir=tmp_path / "b"
    )
    assert "only ops on a GPU" in capsys.readouterr().err
    assert scales(run) == [2**15]


def test_wrong_arguments():
    for dtype in (tf.float64, "half-ish", None):
        with pytest.raises(ValueError, match=f"not {dtype!r}"):
            eh.precision.set_mixed_precision_policy(dtype)
    with pytest.raises(ValueError, match="loss_scale must be"):
        eh.precision.set_mixed_precision_policy("float16", -1)
    with pytest.raises(ValueError, match="needs a float32 model"):
        eh.precision.configure_optimizer(sgd(1), use_float16=True, use_graph_rewrite=True)
    assert mixed.global_policy().name == "float32"


def test_outside_a_run_the_stock_wrapper_scales():
    optimizer = eh.precision.configure_optimizer(keras.optimizers.SGD(), True, loss_scale=64)
    assert optimizer.get_scaled_loss(tf.constant(1.0)) == 64


@pytest.mark.parametrize(("dtype", "scale"), [(tf.float16, 256), ("bfloat16", None)])
def test_a_keras_model_under_a_policy(dtype, scale, run_dir):
    class Mixed(eh.KerasTrial):
        def build_model(self):
            eh.precision.set_mixed_precision_policy(dtype, 256)
            model = keras.Sequential(
                [keras.layers.Dense(8, "relu"), keras.layers.Dense(1, "sigmoid", dtype="float32")]
            )
            self.context.wrap_model(model).compile(
                keras.optimizers.Adam(0.02), "binary_crossentropy", ["accuracy"]
            )
            return model

        def build_training_data_loader(self):
            return X, Y

        build_validation_data_loader = build_training_data_loader

    run = eh.train(
        Mixed, {"max_steps": 60, "hyperparameters": {"global_batch_size": 32}}, run_dir=run_dir
    )
    assert (scales(run), run.metrics["accuracy"] > 0.8) == ([scale], True)


def test_each_precision_is_within_a_point_on_digits(tmp_path):
    runs = {
        name: eh.train("digits", {"precision": name}, run_dir=tmp_path / name)
        for name in ("float32", "float16", "bfloat16")
    }
    for name, run in runs.items():
        assert run.metrics["accuracy"] == pytest.approx(
            runs["float32"].metrics["accuracy"], abs=0.01
        )
        graph = tf.saved_model.load(run.exports["digits"]).graph
        assert name in {
            op.outputs[0].dtype.name for op in graph.get_operations() if "MatMul" in op.type
        }
