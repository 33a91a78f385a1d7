"""The gradient path on one worker: accumulation, and what it refuses."""

import pytest
import tensorflow as tf
from models import FLEXIBLE, AtStep, Flexible, logits_of, spec_of, trial_of, v1
from support import history, largest_difference, weights

import estimator_harness as eh
from estimator_harness.gradients import optimizers
from estimator_harness.graphs import ancestry


def config_of(options=None, **changes):
    return {
        "max_steps": 20,
        "hyperparameters": {"global_batch_size": 12, **(options or {})},
        **changes,
    }


@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in ("v1", "legacy", "current", "two", "clipped")),
        {"canned": True},
    ],
    ids=str,
)
def test_accumulation_equals_the_whole_batch(options, tmp_path):
    whole = eh.train(FLEXIBLE, config_of(options), run_dir=tmp_path / "whole")
    pieces = eh.train(FLEXIBLE, config_of(options, accumulate_steps=3), run_dir=tmp_path / "pieces")
    assert largest_difference(whole, pieces) < 1e-5
    assert history(pieces, "train")[0]["metrics"] == pytest.approx(
        history(whole, "train")[0]["metrics"]
    )


def test_a_current_keras_optimizer_trains_as_the_legacy_one_does(tmp_path, capsys):
    legacy, current = (
        weights(eh.train(FLEXIBLE, config_of({"optimizer": name}), run_dir=tmp_path / name))
        for name in ("legacy", "current")
    )
    for name in ("hidden", "out"):
        assert current[name] == pytest.approx(legacy[name], abs=1e-4)
    assert "changes no trainable" not in capsys.readouterr().err
    eh.train(
        FLEXIBLE, config_of({"optimizer": "current", "unwrapped": True}), run_dir=tmp_path / "c"
    )
    assert "changes no trainable" in capsys.readouterr().err


def test_a_wrapped_subclass_keeps_its_own_minimize():
    class Doubling(tf.keras.optimizers.SGD):
        def minimize(self, loss, var_list, tape=None):
            super().minimize(lambda: 2 * loss(), var_list, tape)

    with tf.Graph().as_default(), v1.Session() as session:
        weight = tf.Variable(0.0)
        update = optimizers.wrap(Doubling(1.0)).minimize(lambda: 3 * weight, [weight])
        session.run(v1.global_variables_initializer())
        session.run(update)
        assert session.run(weight) == -6


def test_no_initialiser_of_a_scheduled_optimizer_reads_a_variable():
    with tf.Graph().as_default():
        schedule = tf.keras.optimizers.schedules.CosineDecay(0.1, 9)
        optimizer = optimizers.wrap(tf.keras.optimizers.SGD(schedule))
        optimizer.apply_gradients([(tf.constant(1.0), tf.Variable(1.0))])
        ops = ancestry.ancestors(each.initializer for each in v1.global_variables())
    assert "ReadVariableOp" not in {op.type for op in ops}


def test_accumulation_resumes_exactly(tmp_path):
    config = config_of({"dropout": 0.3}, accumulate_steps=2)
    straight = eh.train(FLEXIBLE, config, run_dir=tmp_path / "straight")
    eh.train(FLEXIBLE, {**config, "max_steps": 7}, run_dir=tmp_path / "run")
    assert largest_difference(straight, eh.train(FLEXIBLE, config, run_dir=tmp_path / "run")) == 0


def test_hooks_and_statistics_see_each_global_batch_once(run_dir):
    seen = []

    class Counting(Flexible):
        def model_fn(self, features, labels, mode):
            total = v1.get_variable("seen", initializer=0, trainable=False)
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, total.assign_add(tf.size(labels)))
            return super().model_fn(features, labels, mode)

        def build_train_spec(self):
            def on_batch(run_context):
                seen.append(1)
                run_context.request_stop()

            return super().build_train_spec()._replace(hooks=[AtStep(1, on_batch)])

    run = eh.train(Counting, config_of({"optimizer": "two"}, accumulate_steps=3), run_dir=run_dir)
    assert (run.step, seen.count(1), weights(run)["seen"]) == (1, 1, 12)


def accumulating(minimize, run_dir):
    contexts = []

    def model(features, labels, mode):
        return spec_of(logits_of(features), labels, mode, lambda loss: minimize(contexts[0], loss))

    return eh.train(
        trial_of(model, contexts=contexts), {"max_steps": 2, "accumulate_steps": 2}, run_dir=run_dir
    )


def sgd():
    return v1.train.GradientDescentOptimizer(0.1)


def test_updates_that_wait_for_each_other_are_refused(run_dir):
    def minimize(context, loss):
        optimizer = context.wrap_optimizer(sgd())
        with tf.control_dependencies([optimizer.minimize(loss, v1.train.get_global_step())]):
            return optimizer.minimize(tf.square(loss))

    with pytest.raises(eh.UsageError, match="waits for an update of 'table'"):
        accumulating(minimize, run_dir)


def test_a_hook_that_looks_at_gradients_changes_nothing(tmp_path):
    class Looking(Flexible):
        def model_fn(self, features, labels, mode):
            spec = super().model_fn(features, labels, mode)
            if spec.train_op is None:
                return spec
            norm = v1.get_default_graph().get_tensor_by_name("global_norm/global_norm:0")
            return spec._replace(training_hooks=[v1.train.LoggingTensorHook([norm], 1)])

    config = config_of({"optimizer": "clipped"}, accumulate_steps=3)
    runs = [
        eh.train(each, config, run_dir=tmp_path / each.__name__) for each in (Flexible, Looking)
    ]
    assert largest_difference(*runs) < 1e-6


def test_sparse_gradients_stay_sparse_in_a_subclass(run_dir):
    kinds = {}

    class Watching(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, grads_and_vars, *args, **kwargs):
            kinds.update({v.op.name: isinstance(g, tf.IndexedSlices) for g, v in grads_and_vars})
            return super().apply_gradients(grads_and_vars, *args, **kwargs)

    step = v1.train.get_global_step
    accumulating(
        lambda context, loss: context.wrap_optimizer(Watching(0.1)).minimize(loss, step()), run_dir
    )
    assert kinds == {"table": True, "hidden": False, "out": False}


def test_a_summed_loss_is_that_of_the_whole_batch(tmp_path):
    class Summed(Flexible):
        def build_estimator(self):
            return v1.estimator.LinearClassifier([tf.feature_column.numeric_column("x", 4)])

    whole = eh.train(Summed, config_of(), run_dir=tmp_path / "whole")
    pieces = eh.train(Summed, config_of(accumulate_steps=2), run_dir=tmp_path / "pieces")
    for name, value in weights(whole).items():
        assert weights(pieces)[name] == pytest.approx(value, rel=1e-5, abs=1e-6)


def test_a_global_batch_that_does_not_divide_is_refused(run_dir):
    with pytest.raises(eh.UsageError, match="does not divide by 5"):
        eh.train(FLEXIBLE, config_of(accumulate_steps=5), run_dir=run_dir)
