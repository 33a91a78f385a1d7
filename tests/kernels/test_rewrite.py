"""Which ops a session runs natively, and that nothing else can tell."""

import numpy as np
import pytest
import tensorflow as tf
from models import v1
from test_kernels import native_types

from estimator_harness.kernels import session as native_kernels


def both_ways(build):
    """Returns what `build(session)` does with stock's kernels and with ours, and our ops."""
    results = []
    for is_native in (False, True):
        with tf.Graph().as_default() as graph, v1.Session() as session:
            v1.set_random_seed(1)
            if is_native:
                native_kernels.use_in(session)
            results.append(tf.nest.flatten(build(session)))
    np.testing.assert_equal(results[1], results[0])
    return native_types(graph)


def table():
    return tf.Variable(np.arange(12, dtype="f").reshape(6, 2) / 10)


def minimize(loss):
    return v1.train.MomentumOptimizer(0.1, 0.5).minimize(loss)


def steps(session, fetches, feeds=None):
    session.run(v1.global_variables_initializer())
    return [session.run(fetches, feeds) for _ in range(3)], session.run(v1.global_variables())


@pytest.fixture
def old_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def test_a_lookup_whose_ids_come_from_another_waits_for_it():
    def build(session):
        first = tf.gather(table(), [1, 5, 5])
        second = tf.gather(table(), tf.cast(first[:, 0] * 4, tf.int32))
        return steps(session, [second, minimize(tf.reduce_sum(first * second))])

    assert "HarnessGather" in both_ways(build)


def test_a_table_may_be_used_many_times():
    def build(session):
        shared = table()
        rows = [tf.gather(shared, [number, 0]) for number in range(5)]
        return steps(session, minimize(tf.reduce_sum(tf.square(rows))))

    assert "HarnessGather" in both_ways(build)


def test_a_lookup_in_a_branch_runs_only_with_it(old_control_flow):
    def build(session):
        flag, weights, other = v1.placeholder(tf.bool, []), table(), table()
        inner = tf.cond(flag, lambda: tf.gather(other, [99]), lambda: tf.ones([1, 2]))
        loss = tf.reduce_sum(tf.square(tf.gather(weights, [1])) * tf.stop_gradient(inner))
        return steps(session, [loss, minimize(loss)], {flag: False})

    assert "HarnessMomentum" in both_ways(build)


def test_a_loop_after_a_lookup_is_copied(old_control_flow):
    def build(session):
        rows = tf.gather(table(), [1, 2])
        body = lambda count, x: (count + 1, tf.tanh(x * rows))  # noqa: E731
        _, last = tf.while_loop(lambda count, _: count < 3, body, (0, tf.ones([2, 2])))
        return steps(session, [last, minimize(tf.reduce_sum(last))])

    assert {"HarnessGather", "HarnessMomentum"} <= both_ways(build)


def test_a_random_op_with_a_state_of_its_own_is_never_copied():
    def build(session):
        rows = tf.gather(table(), v1.placeholder_with_default([1, 2], [None]))
        loss = tf.reduce_sum(rows * tf.random.uniform(tf.shape(rows)))
        update = minimize(loss)
        return steps(session, update), steps(session, [loss, update])

    assert not both_ways(build)


@pytest.mark.parametrize("use", ["fetched", "fed"])
def test_a_tensor_inside_a_fusion_can_be_fetched_and_fed(use):
    def build(session):
        ids = tf.SparseTensor([[0, 0], [0, 1], [1, 0]], tf.constant([1, 2, 1]), [2, 2])
        loss = tf.reduce_sum(tf.square(tf.nn.embedding_lookup_sparse(table(), ids, None)))
        update = v1.train.AdamOptimizer(0.1).minimize(loss)
        ops = v1.get_default_graph().get_operations()
        last = {op.type: op for op in ops}
        if use == "fetched":
            return steps(session, [last["ResourceGather"].outputs, last["Sqrt"].outputs, update])
        fed = last["ResourceGather"].outputs[0], last["ResourceScatterAdd"].inputs[2]
        return steps(session, update, dict.fromkeys(fed, np.ones((2, 2))))

    assert "HarnessScatter" in both_ways(build)


def test_a_run_takes_only_the_inputs_that_its_fetches_need():
    def build(session):
        batches = v1.data.make_one_shot_iterator(tf.data.Dataset.range(6).batch(1))
        given = v1.placeholder(tf.int64, [None])
        own, other = tf.gather(table(), batches.get_next()), tf.gather(table(), given)
        trained = steps(session, minimize(tf.reduce_sum(own * other)), {given: [2]})
        return trained, session.run(other, {given: [3]}), session.run(own)

    assert "HarnessGather" in both_ways(build)


def test_the_graph_shows_no_native_op():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        update = minimize(tf.reduce_sum(tf.gather(table(), [1])))
        start, saver = v1.global_variables_initializer(), v1.train.Saver()
        graph.finalize()
        before = graph.get_operations(), graph.as_graph_def()
        native_kernels.use_in(session)
        session.run(start)
        session.run(update)
        assert native_types(graph) and graph.finalized
        assert (graph.get_operations(), session.graph_def) == before
        written = saver.export_meta_graph()
        assert "harness" not in str(written).lower()
