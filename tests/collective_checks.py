"""A trial whose construction checks its workers' collective ops against NumPy."""

import contextlib
import functools
import time

import numpy as np
import tensorflow as tf
from models import Flexible, v1


def values_of(rank, shape, dtype=np.float32):
    return np.random.default_rng([rank, *shape]).normal(0, 9, shape).astype(dtype)


@contextlib.contextmanager
def new_graph(workers):
    """Yields a function that runs fetches, on a session that is configured with one thread."""

    def run(*all_fetches):
        config = v1.ConfigProto(inter_op_parallelism_threads=1)
        workers.prepare_session(graph, config)
        with v1.Session(config=config) as session:
            return [session.run(fetches) for fetches in all_fetches]

    with tf.Graph().as_default() as graph:
        yield run


def check_sums(workers):
    dtypes = (np.float32, np.float64, np.int32, np.int16)
    cases = [(shape, dtype) for dtype in dtypes for shape in ((), (0,), (3, 5), (50_001,))]
    with new_graph(workers) as run:
        sums = [workers.all_reduce(tf.constant(values_of(workers.rank, *case))) for case in cases]
        totals, again = run(sums, sums)
    tolerance = 1e-4 if workers.engine == "horovod" else 0  # It adds in an order of its own.
    for case, total in zip(cases, totals, strict=True):
        expected = functools.reduce(np.add, [values_of(r, *case) for r in range(workers.size)])
        np.testing.assert_allclose(total, expected, rtol=0, atol=tolerance)
    bits = [[total.tobytes() for total in results] for results in (totals, again)]
    assert workers.all_gather_object("bits", bits[0]) == [bits[1]] * workers.size


def check_concat(workers):
    def own(rank):
        numbers = values_of(rank, (rank, 2))  # Rank 0 has no rows.
        words = np.array([b"", b"a\0", b"\xff" * rank] * rank, object).reshape(rank, 3)
        dtypes = (np.float16, np.float32, np.int8, np.int64, np.uint64, np.complex64)
        return [words, numbers > 0, numbers[:0], *(abs(numbers).astype(d) for d in dtypes)]

    with new_graph(workers) as run:
        tensors = [tf.constant(array.tolist(), tf.as_dtype(array.dtype), array.shape)
                   for array in own(workers.rank)]  # fmt: skip
        # A worker without rows may not know their width.
        ragged = v1.placeholder_with_default(tf.ones([workers.rank, 2 * bool(workers.rank)]), None)
        first = workers.broadcast(
            [tf.constant(workers.rank == 0), tf.constant([workers.rank + 1], tf.bfloat16)]
        )
        joined, (ones,), first = run(
            workers.all_gather(tensors), workers.all_gather([ragged]), first
        )
    for index, array in enumerate(joined):
        expected = np.concatenate([own(rank)[index] for rank in range(workers.size)])
        np.testing.assert_array_equal(array, expected, strict=True)
    assert ones.shape == (sum(range(workers.size)), 2)
    assert [float(np.sum(value)) for value in first] == [1, 1]


def check_gradients(workers):
    first = sum(range(workers.rank + 1))
    expected = workers.size * (np.arange(first, first + workers.rank + 1) + 1)
    with new_graph(workers) as run:
        gradients = []
        for shape in ([None, 1], [None, None]):
            own = v1.placeholder_with_default(tf.ones([workers.rank + 1, 1]), shape)
            (joined,) = workers.all_gather([own])
            weights = tf.range(tf.size(joined), dtype=tf.float32)[:, None]
            loss = tf.reduce_sum(joined * weights) + workers.all_reduce(tf.reduce_sum(own))
            gradients += tf.gradients(loss, own)
        assert [each[:, 0].tolist() for each in run(gradients)[0]] == [expected.tolist()] * 2


def check_any_subset_in_any_order(workers):
    count = 20 if workers.engine == "horovod" else 200  # Its ops are slow, and hold no thread.
    with new_graph(workers) as run:
        ready, inputs = tf.constant(1.0), {}
        for index in np.random.default_rng(workers.rank).permutation(count):
            ready = tf.numpy_function(lambda x: x, [ready], tf.float32)
            inputs[index] = tf.reshape(ready, []) * index
        sums = [workers.all_reduce(inputs[index]) for index in range(count)]
        expected = [workers.size * index for index in range(count)]
        assert run(sums, sums[::7], sums[3]) == [expected, expected[::7], expected[3]]


def check_branches_and_loops(workers):
    """No iteration needs the sum of an earlier one, and rank 0 is late with every other one."""

    def own_term(step):
        time.sleep(0.01 * (workers.rank == 0 and step % 2 == 0))
        return np.float32(step + 1)

    def body(step, total):
        term = tf.reshape(tf.numpy_function(own_term, [step], tf.float32), []) * weight
        chosen = tf.cond(step < 3, lambda: workers.all_reduce(term), lambda: term)
        return step + 1, total + chosen * tf.cast(step, tf.float32)

    def loop(total):
        return tf.while_loop(lambda step, _: step < 4, body, [0, total])[1]

    terms = [step * (step + 1) * (workers.size if step < 3 else 1) for step in range(4)]
    was_v2 = v1.control_flow_v2_enabled()
    try:
        for switch in (v1.disable_control_flow_v2, v1.enable_control_flow_v2):
            switch()
            with new_graph(workers) as run:
                weight = v1.placeholder_with_default(1.0, [])
                twice = tf.while_loop(lambda n, _: n < 2, lambda n, t: (n + 1, loop(t)), [0, 0.0])
                total = loop(twice[1])
                (results,) = run([total, *tf.gradients(total, weight)])
            assert results == [3 * sum(terms)] * 2, (switch, results)
    finally:
        (v1.enable_control_flow_v2 if was_v2 else v1.disable_control_flow_v2)()


class Checked(Flexible):
    def build_estimator(self):
        workers = self.context._setup.collective
        check_sums(workers)
        check_concat(workers)
        check_gradients(workers)
        check_any_subset_in_any_order(workers)
        check_branches_and_loops(workers)
        print("hosts:", self.context.distributed.get_num_agents())
        return super().build_estimator()
