"""Ops that race for a variable get an order."""

import contextlib
import functools
import itertools

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from models import X, adam, logits_of, records, spec_of, trial_of, v1
from parallel.threads import as_in_tensorflow_1
from support import largest_difference, weights

import estimator_harness as eh
from estimator_harness.graphs import ancestry, races


def test_a_kernel_is_updated_after_the_gradient_below_it_has_used_it():
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors([[1.0]])).get_next()
        lower, upper = (v1.Variable([[value]], use_resource=False) for value in (2.0, 3.0))
        gradients = tf.gradients(x @ lower @ upper, [lower, upper])
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        update = optimizer.apply_gradients(zip(gradients, [lower, upper], strict=True))
        with tf.control_dependencies([update]):
            after = 1 * upper.read_value()
        # A branch that is not taken would keep an update that waited for it from running.
        branch = tf.cond(x[0, 0] > 5, lambda: 2 * upper, lambda: x)
        ops = ancestry.ancestors([after, branch])
        (writer,) = ancestry.writers(ops)[upper.op]
        (user,) = {tensor.op for tensor in gradients[0].op.inputs} - {x.op}
        assert user not in ancestry.ancestors([writer])

        races.settle(ops, is_shared=True)
        assert user in ancestry.ancestors([writer])
        session.run(v1.global_variables_initializer())
        assert [session.run([after, branch])[0], session.run(lower)] == [1, -1]


# The variable, whether the op writes it, whether it needs the batch, and what it waits for.
ACCESS = st.tuples(st.integers(0, 2), st.booleans(), st.booleans(), st.sets(st.integers(0, 9)))


@given(st.lists(ACCESS, min_size=2, max_size=10), *[st.booleans()] * 3)
def test_any_two_uses_get_an_order(accesses, use_resource, in_loops, is_shared):
    with tf.Graph().as_default():
        batch = tf.queue.FIFOQueue(1, tf.float32).dequeue()
        variables = [v1.Variable(1.0, use_resource=use_resource) for _ in range(3)]
        made = []
        for number, writes, needs_batch, awaited in accesses:
            before = [op for n, op in enumerate(made) if n in awaited] + [batch] * needs_batch
            if in_loops:
                before = [after_a_loop(before)]
            with tf.control_dependencies(before):
                made.append(access(variables[number], writes))
        ops = ancestry.ancestors(made)
        free = [op for op in made if batch.op not in ancestry.ancestors([op])]
        alone = {op: ancestry.ancestors([op]) for op in made}
        left = races.settle(ops, is_shared=is_shared)

        above = {op: ancestry.ancestors([op]) for op in made}
        writers = {op for op, (_, writes, *_) in zip(made, accesses, strict=True) if writes}
        raced_for = set()
        for (a, one), (b, other) in itertools.combinations(zip(made, accesses, strict=True), 2):
            waits = (a in above[b]) + (b in above[a])
            assert waits <= 1
            if one[0] == other[0] and (one[1] or other[1]) and not waits:
                raced_for.add(variables[one[0]].op.name)
        assert left == sorted(raced_for) and (is_shared or not left)
        assert all(batch.op not in above[op] for op in free)
        for op in made if is_shared else ():
            assert (above[op] - alone[op]).isdisjoint({batch.op, *writers})


@pytest.mark.parametrize("use", ["slice", "result", "beside_a_cond"])
def test_a_write_waits_for_a_use_of_the_variables_own_memory(use):
    with tf.Graph().as_default(), as_in_tensorflow_1():
        batch, variable = tf.queue.FIFOQueue(1, tf.float32).dequeue(), v1.Variable(tf.ones([32]))
        if use == "beside_a_cond":
            user = variable * batch
            write = tf.cond(tf.constant(True), lambda: variable.assign(tf.zeros([32])).op, tf.no_op)
        else:
            view = variable[:16] if use == "slice" else variable.assign_add(tf.ones([32]))
            user = view * batch
            with tf.control_dependencies([view]):
                write = variable.assign(batch * tf.zeros([32]))
        assert not races.settle(ancestry.ancestors([user, write]), is_shared=False)
        assert user.op in ancestry.ancestors([write])


def access(variable, writes):
    if not writes:
        user = tf.negative(variable).op
        return user.inputs[0].op if variable.op.type == "VarHandleOp" else user
    return ancestry.op_of(variable.assign(2.0, read_value=False))


def after_a_loop(ops):
    """The loop's result needs `ops` only by way of the edge back to its start."""
    with tf.control_dependencies(ops):
        step = tf.constant(1)
    with as_in_tensorflow_1():
        return tf.while_loop(lambda n: n < 2, lambda n: n + step, [0])[0]


def model_of(use_resource, is_ordered):
    """Averages the weights, decays the table and writes a total twice, with an order or without."""

    def after(*ops):
        return tf.control_dependencies(ops if is_ordered else [])

    def model_fn(features, labels, mode):
        with contextlib.nullcontext() if use_resource else as_in_tensorflow_1():
            return build(features, labels, mode)

    def build(features, labels, mode):
        with v1.variable_scope("model", use_resource=use_resource):
            scale = v1.get_variable("scale", [20], initializer=v1.ones_initializer())
            total = v1.get_variable("total", initializer=0.0, trainable=False)
            decay = scale.assign(0.9 * scale, read_value=False)
            with after(decay):
                factors = tf.gather(scale, features["id"])
            logits = logits_of(features) * factors
        if mode != "train":
            return spec_of(logits, labels, mode)

        def minimize(loss):
            averaged = [weight for weight in v1.trainable_variables() if weight is not scale]
            average = tf.train.ExponentialMovingAverage(0.5).apply(averaged)
            first = total.assign(loss)
            with after(first):
                second = total.assign_add(2 * loss)
            optimizer = v1.train.GradientDescentOptimizer(0.5)
            gradients = optimizer.compute_gradients(loss)
            with after(average):
                update = optimizer.apply_gradients(gradients, v1.train.get_global_step())
            return tf.group(update, average, decay, first, second)

        return spec_of(logits, labels, mode, minimize)

    return model_fn


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("use_resource", [True, False])
def test_a_model_that_races_ends_as_the_ordered_one_in_stock(use_resource, slices, tmp_path):
    config = tf.estimator.RunConfig(str(tmp_path / "stock"), tf_random_seed=0)
    stock = tf.estimator.Estimator(model_of(use_resource, True), config=config)
    stock.train(lambda: records(192).repeat().batch(16 * slices), max_steps=10)
    trial = trial_of(model_of(use_resource, False), lambda: records(192).batch(16))
    settings = {"max_steps": 10, "seed": 0, "accumulate_steps": slices}
    run = eh.train(trial, settings, run_dir=tmp_path / "run")
    assert largest_difference(run, stock.latest_checkpoint()) < 1e-5


def trained_with(build, run_dir, *, scaffold=None, **parts):
    """`build(features)` returns the features to use, and more ops for the step."""

    def model_fn(features, labels, mode):
        features, ops = build(features) if mode == "train" else (features, [])
        fields = {"scaffold": scaffold()} if scaffold and mode == "train" else {}
        return spec_of(
            logits_of(features), labels, mode, lambda loss: tf.group(adam(loss), *ops), **fields
        )

    config = tf.estimator.RunConfig(session_config=v1.ConfigProto(operation_timeout_in_ms=60_000))
    estimator = functools.partial(tf.estimator.Estimator, model_fn, config=config)
    return eh.train(trial_of(estimator=estimator, **parts), {"max_steps": 3}, run_dir=run_dir)


@pytest.mark.parametrize("runner", ["hook", "listener", "init_fn"])
def test_a_write_that_the_user_runs_takes_no_other_along(runner, run_dir):
    ops, runs = [], []

    def build(features):
        total = v1.get_variable("total", initializer=0.0, trainable=False)
        ops[:] = (total.assign_add(amount, use_locking=True) for amount in (1, 100))
        return features, ops

    def run_one(session):
        runs.append(session.run(ops[1]))

    class Hook(v1.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            run_one(run_context.session)

    class Listener(v1.train.CheckpointSaverListener):
        def before_save(self, session, global_step_value):
            run_one(session)

    parts = {
        "hook": {"hooks": [Hook()]},
        "listener": {"train_spec": {"saving_listeners": [Listener()]}},
        "init_fn": {"scaffold": lambda: v1.train.Scaffold(init_fn=lambda _, s: run_one(s))},
    }
    run = trained_with(build, run_dir, **parts[runner])
    assert runs and weights(run)["total"] == 303 + 100 * len(runs)
    assert not run.exact_resume


def test_an_order_by_way_of_a_queue_is_kept(run_dir):
    def build(features):
        mean = v1.get_variable("mean", initializer=[0.0] * 4, trainable=False, use_resource=False)
        queue = tf.queue.FIFOQueue(2, tf.float32)
        with tf.control_dependencies([mean.assign_add(tf.reduce_mean(features["x"], 0))]):
            put = queue.enqueue(features["x"])
        return {**features, "x": tf.ensure_shape(queue.dequeue(), [None, 4]) - mean}, [put]

    expected = X[:48].sum(0) / 16
    assert weights(trained_with(build, run_dir))["mean"] == pytest.approx(expected, abs=1e-5)


def test_an_imported_loop_may_write_a_variable(run_dir):
    with tf.Graph().as_default() as graph, as_in_tensorflow_1():
        inner = v1.Variable(0.0, name="inner", use_resource=True)

        def turn(n):
            with tf.control_dependencies([inner.assign_add(1)]):
                return n + 1

        tf.identity(tf.while_loop(lambda n: n < 3, turn, [0]), name="done")

    def build(features):
        total = v1.get_variable("total", initializer=0.0, trainable=False)
        done = tf.import_graph_def(graph.as_graph_def(), {"inner:0": total.handle}, ["done:0"])
        return features, [*done, total.assign_add(100)]

    assert weights(trained_with(build, run_dir))["total"] == 309
