"""A trial whose construction checks its workers' collective ops against NumPy."""

from unittest import mock

import numpy as np
import tensorflow as tf
from models import Flexible, v1

from estimator_harness.cluster import mpi_transport


def values_of(rank, shape, dtype=np.float32):
    return np.random.default_rng([rank, *shape]).normal(0, 9, shape).astype(dtype)


def check_results(workers):
    ranks, rank = range(workers.size), workers.rank
    for dtype in (np.float32, np.float64, np.int32):
        for shape in ((), (0,), (3, 5), (50_001,)):  # The last is scattered among three workers.
            total = workers.sum(tf.constant(values_of(rank, shape, dtype))).eval()
            expected = sum(values_of(each, shape, dtype) for each in ranks)
            np.testing.assert_allclose(total, expected, atol=0 if workers.engine == "mpi" else 1e-4)
    (rows,) = workers.concat([tf.constant(values_of(rank, (rank, 2)))])
    assert rows.eval().tolist() == [r for n in ranks for r in values_of(n, (n, 2)).tolist()]
    first = workers.broadcast([tf.constant(rank == 0), tf.constant([rank + 1], tf.bfloat16)])
    assert [float(np.sum(each.eval())) for each in first] == [1, 1]


def check_gradients(workers):
    own = tf.ones([workers.rank + 1])
    (joined,) = workers.concat([own])
    weights = tf.range(tf.size(joined), dtype=tf.float32)
    loss = tf.reduce_sum(joined * weights) + workers.sum(tf.reduce_sum(own))
    first = sum(range(workers.rank + 1))
    expected = workers.size * (np.arange(first, first + workers.rank + 1) + 1)
    assert tf.gradients(loss, own)[0].eval().tolist() == expected.tolist()


def check_any_order(workers):
    """Each worker comes to another op first, and is configured with one thread."""
    with tf.Graph().as_default() as graph:
        ready, inputs = tf.constant(1.0), {}
        for index in np.roll(range(workers.size), workers.rank):
            ready = inputs[index] = tf.numpy_function(lambda x: x, [ready], tf.float32)
        sums = [workers.sum(tf.reshape(inputs[index], [])) for index in range(workers.size)]
        config = v1.ConfigProto(inter_op_parallelism_threads=-1)
        workers.prepare_session(graph, config)
        with v1.Session(config=config) as session:
            assert session.run(sums) == [workers.size] * workers.size


class Checked(Flexible):
    def build_estimator(self):
        workers = self.context._setup.collective
        config = v1.ConfigProto(inter_op_parallelism_threads=4, use_per_session_threads=True)
        with tf.Graph().as_default(), v1.Session(config=config):
            check_results(workers)
            if workers.engine == "mpi":  # Horovod's own gradient of a gather is a mean.
                check_gradients(workers)
        check_any_order(workers)
        with mock.patch.object(mpi_transport, "PIECE_BYTES", 64):
            for length in range(130):  # Some messages are exactly one or two pieces long.
                assert workers.exchange("bytes", b"x" * length) == [b"x" * length] * workers.size
        print("hosts:", self.context.distributed.get_num_agents())
        return super().build_estimator()
