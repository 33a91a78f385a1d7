"""The collective of the `local` and `mpi` engines. Its ops call a transport from Python."""

import functools
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.cluster import devices, environment, signing
from estimator_harness.cluster.collective import Collective, values_of
from estimator_harness.cluster.engines import arrays, graph_ops
from estimator_harness.cluster.engines.graph_ops import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    KINDS,
)
from estimator_harness.cluster.engines.transport import Transport
from estimator_harness.compat.tf_types import SessionConfig

_OBJECTS_KEY = 1
_FIRST_OP_KEY = 2


class PythonWorkers(Collective):
    def __init__(
        self, engine: str, transport: Transport, secret: bytes | signing.SecretStore
    ) -> None:
        """Returns once all workers have called."""
        self.engine: str | None = engine
        self.rank, self.size = transport.rank, transport.size
        self._transport = transport
        all_gather = functools.partial(_all_gather_bytes, transport)
        if not isinstance(secret, bytes):
            secret = signing.agree_on_secret(secret, self.rank, all_gather)
        self._objects = signing.SignedObjects(secret, self.rank, all_gather)
        everyone = self.all_gather_object("hosts", (socket.gethostname(), environment.own_cores()))
        hosts = [host for host, _ in everyone]
        self.local_rank = hosts[: self.rank].count(hosts[self.rank])
        self.host_count = len(set(hosts))
        local_cores = [cores for host, cores in everyone if host == hosts[self.rank]]
        environment.share_cores(environment.ranks_sharing_cores(local_cores))
        devices.take_one_gpu(self.local_rank, len(local_cores))
        self._ops = graph_ops.GraphOps(self)
        # For each graph, the last op of each chain of ops, which may all be waiting at once.
        self._chain_ends: weakref.WeakKeyDictionary[tf.Graph, list[str]] = (
            weakref.WeakKeyDictionary()
        )

    def all_gather_object(self, tag: str, value: Any) -> list[Any]:
        return values_of(self._objects.all_gather((tag, value)))

    def reconnect(self) -> None:
        self._transport.reconnect()
        self._objects.start_anew()

    def close(self) -> None:
        self._transport.leave()

    def prepare_session(self, graph: tf.Graph, session_config: SessionConfig) -> None:
        """Gives the session a thread for each op that may be waiting at the same time.

        With fewer, two workers could wait in different ops for ever.
        """
        self._ops.order_iterations(graph)
        if (needed := len(self._chain_ends.get(graph, ()))) < 2:
            return
        usual = environment.inter_op_threads()
        for pool in session_config.session_inter_op_thread_pool:
            pool.num_threads = max(pool.num_threads or usual, needed)
            pool.ClearField("global_name")
        threads = session_config.inter_op_parallelism_threads or usual
        session_config.inter_op_parallelism_threads = max(threads, needed)
        session_config.use_per_session_threads = True

    def all_reduce(self, tensor: tf.Tensor) -> tf.Tensor:
        (total,) = self._op(ALL_REDUCE, arrays.all_reduce, [tensor])
        total.set_shape(tensor.shape)
        return total

    def all_gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if not tensors:
            return []
        joined = self._op(ALL_GATHER, arrays.all_gather, tensors)
        for result, tensor in zip(joined, tensors, strict=True):
            result.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
        return joined

    def broadcast(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        results: list[tf.Tensor] = []
        for tensor in tensors:  # One after another, which needs one thread and little memory.
            with tf.control_dependencies(results[-1:]):
                results += self._op(BROADCAST, arrays.broadcast, [tensor])
            results[-1].set_shape(tensor.shape)
        return results

    def all_to_all(self, values: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        counts = tf.cast(counts, tf.int32)
        received, received_counts = self._op(ALL_TO_ALL, arrays.all_to_all, [values, counts])
        received.set_shape([None])
        received_counts.set_shape([self.size])
        return received, received_counts

    def _op(
        self, kind: str, function: Callable[..., Any], tensors: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Returns tensors of the same types as `tensors`."""
        # NumPy has no bfloat16 of its own, and float32 holds it exactly.
        sent = [
            tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
            for tensor in tensors
        ]
        types = [tensor.dtype.base_dtype for tensor in sent]
        with self._ops.building(kind, "PyFunc") as (name, number):
            key = _FIRST_OP_KEY + number * len(KINDS) + KINDS.index(kind)
            call = functools.partial(_call, function, self._transport, key)
            results = tf.nest.flatten(tf.numpy_function(call, sent, types, name=name))
        if kind != BROADCAST:
            self._track_chain(results[0].op)
        pairs = zip(results, tensors, strict=True)
        return [tf.cast(result, tensor.dtype.base_dtype) for result, tensor in pairs]

    def _track_chain(self, op: tf.Operation) -> None:
        """Records the op as the end of its chain. The ops of one chain never wait at once."""
        ends = self._chain_ends.setdefault(graph_ops.outermost_graph(), [])
        before = [earlier.name for earlier in op.control_inputs if earlier.name in ends]
        if before and not op.graph.building_function:
            ends.remove(before[0])
        ends.append(op.name)


def _call(function: Callable[..., Any], transport: Transport, key: int, *values: Any) -> Any:
    # TensorFlow passes a scalar as a NumPy scalar, or as bytes.
    given = (np.asarray(value, object if isinstance(value, bytes) else None) for value in values)
    return function(transport, key, *given)


def _all_gather_bytes(transport: Transport, data: bytes) -> list[bytes]:
    parts = transport.all_gather(_OBJECTS_KEY, np.frombuffer(data, np.uint8))
    return [part.tobytes() for part in parts]
