"""Ops that race for a variable get an order."""

import itertools

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from models import logits_of, records, spec_of, trial_of, v1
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

        races.settle(ops)
        assert user in ancestry.ancestors([writer])
        session.run(v1.global_variables_initializer())
        assert [session.run([after, branch])[0], session.run(lower)] == [1, -1]


# The variable, whether the op writes it, whether it needs the batch, and what it waits for.
ACCESS = st.tuples(st.integers(0, 2), st.booleans(), st.booleans(), st.sets(st.integers(0, 9)))


@given(st.lists(ACCESS, min_size=2, max_size=10), st.booleans(), st.booleans())
def test_any_two_uses_get_an_order(accesses, use_resource, in_loops):
    with tf.Graph().as_default() as graph:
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
        gates = {gate.op for gate in races.settle(ops)}

        above = {op: ancestry.ancestors([op]) for op in made}
        writers = {op for op, (_, writes, *_) in zip(made, accesses, strict=True) if writes}
        for (a, one), (b, other) in itertools.combinations(zip(made, accesses, strict=True), 2):
            is_conflict = one[0] == other[0] and (one[1] or other[1])
            assert is_conflict <= (a in above[b]) + (b in above[a]) <= 1
        assert all(batch.op not in above[op] for op in free)
        for op in made:
            gained = ancestry.ancestors([op], stop_at=gates) - alone[op]
            assert gained.isdisjoint({batch.op, *writers})
        count = len(graph.get_operations())
        assert not races.settle(ancestry.ancestors(made)) and len(graph.get_operations()) == count


def access(variable, writes):
    if not writes:
        value = tf.convert_to_tensor(variable)
        return value.op if value.op.type == "ReadVariableOp" else tf.negative(value).op
    return ancestry.op_of(variable.assign(2.0, read_value=False))


def after_a_loop(ops):
    """The loop's result needs `ops` only by way of the edge back to its start."""
    with tf.control_dependencies(ops):
        step = tf.constant(1)
    was_on = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        return tf.while_loop(lambda n: n < 2, lambda n: n + step, [0])[0]
    finally:
        if was_on:
            v1.enable_control_flow_v2()


def model_of(use_resource, is_ordered):
    """Averages the weights, decays the table and writes a total twice, with an order or without."""

    def after(*ops):
        return tf.control_dependencies(ops if is_ordered else [])

    def model_fn(features, labels, mode):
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


def test_a_hook_that_runs_one_of_two_racing_writes_runs_only_that(run_dir):
    ops = []

    def model_fn(features, labels, mode):
        count = v1.get_variable("count", initializer=0, trainable=False)
        if mode == "train":
            ops[:] = count.assign_add(1), count.assign_add(100)
        step = v1.train.get_global_step().assign_add(1)
        return spec_of(logits_of(features), labels, mode, lambda _: tf.group(step, *ops))

    class Again(v1.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            run_context.session.run(ops[1])

    run = eh.train(trial_of(model_fn, hooks=[Again()]), {"max_steps": 3}, run_dir=run_dir)
    assert weights(run)["count"] == 3 + 2 * 300
