"""What the collective ops of all engines share: their numbers, their gradients and their loops."""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import loops
from estimator_harness.graphs.names import is_collective_op

ALL_REDUCE = "allreduce"
ALL_GATHER = "allgather"
BROADCAST = "broadcast"
ALL_TO_ALL = "alltoall"
KINDS = (ALL_REDUCE, ALL_GATHER, BROADCAST, ALL_TO_ALL)

_instances = itertools.count()


class GraphOps:
    def __init__(self, collective: Collective) -> None:
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        # TensorFlow keeps a gradient function for good, and it must not keep the workers too.
        workers = weakref.proxy(collective)
        instance = next(_instances)
        self._gradients = {kind: f"Harness_{kind}_{instance}" for kind in (ALL_REDUCE, ALL_GATHER)}
        tf.RegisterGradient(self._gradients[ALL_REDUCE])(
            lambda op, gradient: workers.all_reduce(tf.convert_to_tensor(gradient))
        )
        tf.RegisterGradient(self._gradients[ALL_GATHER])(
            lambda op, *gradients: _all_gather_gradients(workers, op.inputs, gradients)
        )
        # Graphs that have such an op in a loop, or in a function that a loop may call.
        self._with_loops: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    @contextlib.contextmanager
    def building(self, kind: str, op_type: str) -> Iterator[tuple[str, int]]:
        """Yields the name and the number for a new op, and gives that op its gradient.

        Ops pair up by them, so they must not depend on what else a worker has built. A copy of the
        op in another scope pairs with it too.
        """
        graph = tf.compat.v1.get_default_graph()
        number = next(self._numbers[kind])
        if loops.may_be_in_loop(graph):
            self._with_loops.add(outermost_graph())
            loops.order_loops_in_functions(graph)
        overrides = {op_type: self._gradients[kind]} if kind in self._gradients else {}
        with graph.name_scope(None), graph.gradient_override_map(overrides):
            yield f"harness_{kind}_{number}", number

    def order_iterations(self, graph: tf.Graph) -> None:
        """Runs loop iterations one at a time, because an op's runs pair up by their order."""
        if graph in self._with_loops:
            loops.run_iterations_in_order(graph, around=is_collective_op)


def outermost_graph() -> tf.Graph:
    with tf.init_scope():
        return tf.compat.v1.get_default_graph()


def _all_gather_gradients(
    workers: Collective,
    inputs: Sequence[tf.Tensor],
    gradients: Sequence[tf.Tensor | tf.IndexedSlices | None],
) -> list[tf.Tensor | None]:
    results: list[tf.Tensor | None] = []
    for own, gradient in itertools.zip_longest(inputs, gradients):
        if gradient is None or not (own.dtype.is_floating or own.dtype.is_complex):
            results.append(None)
            continue
        (lengths,) = workers.all_gather([tf.shape(own)[:1]])
        total = workers.all_reduce(tf.convert_to_tensor(gradient))
        rows = tf.split(total, lengths, num=workers.size)[workers.rank]
        results.append(tf.reshape(rows, tf.shape(own)))
    return results
