"""The collective on MPI. Each of its ops is a Python function in the graph."""

import collections
import functools
import itertools
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.cluster import devices, environment, mpi_arrays
from estimator_harness.cluster.collective import values_of
from estimator_harness.cluster.mpi_transport import FIRST_TAG, Transport

_EXCHANGE_TAG = FIRST_TAG
_KINDS = ("allreduce", "allgather", "broadcast", "alltoall")
_GRADIENT = "HarnessCollective"

# The gradient function of each graph's ops, by their names.
_gradients: weakref.WeakKeyDictionary[tf.Graph, dict[str, Any]] = weakref.WeakKeyDictionary()


class MpiWorkers:
    engine: str | None = "mpi"

    def __init__(self, transport: Transport, *, is_supervised: bool) -> None:
        self._transport, self._is_supervised = transport, is_supervised
        self.rank, self.size = transport.rank, transport.size
        everyone = self.exchange("hosts", (socket.gethostname(), environment.own_cores()))
        hosts = [host for host, _ in everyone]
        self.local_rank = hosts[: self.rank].count(hosts[self.rank])
        self.host_count = len(set(hosts))
        local_cores = (cores for host, cores in everyone if host == hosts[self.rank])
        environment.share_cores(environment.rivals(local_cores))
        devices.take_one_gpu(self.local_rank)
        self._counts: dict[str, Any] = collections.defaultdict(itertools.count)
        # How many of each graph's ops may be waiting for other workers at the same time.
        self._waiting: weakref.WeakKeyDictionary[tf.Graph, int] = weakref.WeakKeyDictionary()

    def exchange(self, tag: str, value: Any) -> list[Any]:
        return values_of(mpi_arrays.gather(self._transport, _EXCHANGE_TAG, (tag, value)))

    def reconnect(self) -> None:
        self._transport.reconnect()

    def close(self) -> None:
        self._transport.leave()
        if self._is_supervised:  # An exit may drop what is still on its way.
            self._transport.have_all_left()

    def prepare_session(self, graph: tf.Graph, session_config: Any) -> None:
        """A waiting op holds a thread. With too few, two workers could wait in different ops."""
        if (needed := self._waiting.get(graph, 0)) < 2:
            return
        usual = environment.inter_op_threads()
        for pool in session_config.session_inter_op_thread_pool:
            pool.num_threads = max(pool.num_threads or usual, needed)
            pool.ClearField("global_name")
        threads = session_config.inter_op_parallelism_threads or usual
        session_config.inter_op_parallelism_threads = max(threads, needed)
        session_config.use_per_session_threads = True

    def sum(self, tensor: tf.Tensor) -> tf.Tensor:
        (total,) = self._op("allreduce", mpi_arrays.total, [tensor], self._sum_gradient)
        total.set_shape(tensor.shape)
        return total

    def concat(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if not tensors:
            return []
        joined = self._op("allgather", mpi_arrays.concat, tensors, self._concat_gradient)
        for result, tensor in zip(joined, tensors, strict=True):
            result.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
        return joined

    def broadcast(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        results: list[tf.Tensor] = []
        for tensor in tensors:  # One after another, which needs one thread and little memory.
            with tf.control_dependencies(results[-1:]):
                results += self._op("broadcast", mpi_arrays.broadcast, [tensor])
            results[-1].set_shape(tensor.shape)
        return results

    def all_to_all(self, values: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        counts = tf.cast(counts, tf.int32)
        received, received_counts = self._op("alltoall", mpi_arrays.all_to_all, [values, counts])
        received.set_shape([None])
        received_counts.set_shape([self.size])
        return received, received_counts

    def _op(
        self,
        kind: str,
        function: Callable[..., Any],
        tensors: Sequence[tf.Tensor],
        gradient: Callable[..., Any] | None = None,
    ) -> list[tf.Tensor]:
        """Returns tensors of the same types as `tensors`."""
        # Ops pair up by their tags, which must not depend on what else a worker has built.
        number = next(self._counts[kind])
        index = number * len(_KINDS) + _KINDS.index(kind)
        tag = _EXCHANGE_TAG + 1 + index % (self._transport.tag_count - 1)
        if kind != "broadcast":
            with tf.init_scope():
                outermost = tf.compat.v1.get_default_graph()
            self._waiting[outermost] = self._waiting.get(outermost, 0) + 1
        # NumPy has no bfloat16 of its own, and float32 holds it exactly.
        sent = [tf.cast(t, tf.float32) if t.dtype == tf.bfloat16 else t for t in tensors]
        call = functools.partial(function, self._transport, tag)
        graph = tf.compat.v1.get_default_graph()
        with graph.name_scope(None), graph.gradient_override_map({"PyFunc": _GRADIENT}):
            types = [each.dtype.base_dtype for each in sent]
            results = tf.numpy_function(call, sent, types, name=f"harness_{kind}_{number}")
        results = tf.nest.flatten(results)
        _gradients.setdefault(graph, {})[results[0].op.name] = gradient
        pairs = zip(results, tensors, strict=True)
        return [tf.cast(result, tensor.dtype.base_dtype) for result, tensor in pairs]

    def _sum_gradient(self, op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
        return self.sum(tf.convert_to_tensor(gradient))

    def _concat_gradient(self, op: tf.Operation, *gradients: Any) -> list[tf.Tensor | None]:
        found: list[tf.Tensor | None] = []
        for own, gradient in zip(op.inputs, gradients, strict=True):
            if gradient is None or not own.dtype.is_floating:
                found.append(None)
                continue
            (lengths,) = self.concat([tf.shape(own)[:1]])
            total = self.sum(tf.convert_to_tensor(gradient))
            found.append(tf.split(total, lengths, num=self.size)[self.rank])
        return found


@tf.RegisterGradient(_GRADIENT)
def _gradient(op: tf.Operation, *gradients: Any) -> Any:
    """A Python op's gradient would be dropped in silence, as in a loss with a gradient penalty."""
    return _gradients[op.graph][op.name](op, *gradients)
