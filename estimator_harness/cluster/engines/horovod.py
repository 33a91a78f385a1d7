"""The collective on Horovod. Of Horovod's TensorFlow side, only its ops are used."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.cluster import devices, environment, signing
from estimator_harness.cluster.collective import Collective, values_of
from estimator_harness.cluster.engines import arrays, gloo, graph_ops
from estimator_harness.cluster.engines.graph_ops import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
)
from estimator_harness.compat.private.errors import gist
from estimator_harness.compat.tf_types import SessionConfig
from estimator_harness.errors import RunError, WorkerLost
from estimator_harness.graphs.ancestry import BOOKKEEPING

_LENGTH_BYTES = 8
_NATIVE_TYPES = (tf.float32, tf.float64, tf.int32, tf.int64)


class HorovodWorkers(Collective):
    engine: str | None = "horovod"

    def __init__(
        self,
        variables: Mapping[str, str],
        secret: bytes | signing.SecretStore,
        on_arrival: Callable[[], None],
    ) -> None:
        """Returns once all workers have called. Horovod reads `variables` whenever it starts."""
        self._on_arrival = on_arrival
        # Horovod fuses whatever happens to be ready, and so adds floats in an order that depends
        # on timing. The harness fuses tensors itself, always in the same way.
        self._variables = {**variables, "HOROVOD_FUSION_THRESHOLD": "0"}
        import horovod.tensorflow as hvd

        self._hvd = hvd
        self._init = hvd.init
        on_arrival()
        self._start()
        self.rank: int = hvd.rank()
        self.size: int = hvd.size()
        self.local_rank: int = hvd.local_rank()
        environment.share_cores(hvd.local_size())
        devices.take_one_gpu(self.local_rank, hvd.local_size())
        self._ops = graph_ops.GraphOps(self)
        with tf.Graph().as_default(), tf.device("/cpu:0"):
            self._outgoing = tf.compat.v1.placeholder(tf.uint8, [None])
            self._incoming = hvd.allgather(self._outgoing, name="harness_exchange")
            # With no GPU: TensorFlow keeps the options of the first session that uses one.
            self._session = tf.compat.v1.Session(
                config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})
            )
        if not isinstance(secret, bytes):
            secret = signing.agree_on_secret(secret, self.rank, self._all_gather_bytes)
        self._objects = signing.SignedObjects(secret, self.rank, self._all_gather_bytes)
        # Horovod's own `cross_size` counts only the hosts that have a worker of this local rank.
        self.host_count = self.all_gather_object("local rank", self.local_rank).count(0)

    def _start(self) -> None:
        with environment.using(self._variables):
            self._init()

    def all_gather_object(self, tag: str, value: Any) -> list[Any]:
        return values_of(self._objects.all_gather((tag, value)))

    def _all_gather_bytes(self, data: bytes) -> list[bytes]:
        self._on_arrival()
        message = np.frombuffer(len(data).to_bytes(_LENGTH_BYTES, "little") + data, np.uint8)
        try:
            received = self._session.run(self._incoming, {self._outgoing: message}).data
        except tf.errors.OpError as error:
            raise WorkerLost(gist(error)) from None
        messages = []
        for _ in range(self.size):
            end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")
            messages.append(bytes(received[_LENGTH_BYTES:end]))
            received = received[end:]
        return messages

    def reconnect(self) -> None:
        # With its cycle time fixed as well as its fusion threshold, a second start crashes.
        if not self._hvd.gloo_enabled() or "HOROVOD_CYCLE_TIME" in os.environ:
            raise RunError("Horovod can't start again on MPI, or with HOROVOD_CYCLE_TIME.")
        self._on_arrival()
        self._hvd.shutdown()
        self._variables = gloo.for_reconnecting(self._variables)
        self._start()
        self._objects.start_anew()

    def prepare_session(self, graph: tf.Graph, session_config: SessionConfig) -> None:
        """Horovod's ops wait without holding a thread, so the config stays as it is."""
        self._ops.order_iterations(graph)

    def all_reduce(self, tensor: tf.Tensor) -> tf.Tensor:
        dtype = tensor.dtype.base_dtype
        if dtype.is_integer and dtype not in _NATIVE_TYPES:
            return tf.cast(self.all_reduce(tf.cast(tensor, tf.int64)), dtype)
        add = functools.partial(self._hvd.allreduce, op=self._hvd.Sum)
        return self._op(ALL_REDUCE, add, tensor)

    def all_gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [self._all_gather_tensor(tensor) for tensor in tensors]

    def _all_gather_tensor(self, tensor: tf.Tensor) -> tf.Tensor:
        dtype = tensor.dtype.base_dtype
        if dtype == tf.bfloat16:
            return tf.cast(self._all_gather_tensor(tf.cast(tensor, tf.float32)), dtype)
        if dtype in (*_NATIVE_TYPES, tf.float16) and tensor.shape[1:].is_fully_defined():
            return self._op(ALL_GATHER, self._hvd.allgather, tensor)
        # Horovod lacks the type, or would refuse a worker with no rows of another width.
        with self._ops.building(ALL_GATHER, "PyFunc") as (name, _):
            own = tf.numpy_function(arrays.encode, [tensor], tf.uint8, name=name)
        everyone = self._op(ALL_GATHER, self._hvd.allgather, tf.reshape(own, [-1]))
        with self._ops.building(ALL_GATHER, "PyFunc") as (name, _):
            joined = tf.numpy_function(_decode, [tensor, everyone], dtype, name=name)
        joined.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
        return joined

    def broadcast(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        from_rank_0 = functools.partial(self._hvd.broadcast, root_rank=0)
        return [self._op(BROADCAST, from_rank_0, tensor) for tensor in tensors]

    def all_to_all(self, values: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        send = functools.partial(self._hvd.alltoall, splits=counts)
        received, received_counts = self._op(ALL_TO_ALL, send, values)
        return tf.ensure_shape(received, [None]), tf.reshape(received_counts, [self.size])

    def _op(self, kind: str, function: Callable[..., Any], tensor: tf.Tensor) -> Any:
        # Horovod has no bfloat16, and float32 holds it exactly.
        sent = tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
        with self._ops.building(kind, f"Horovod{kind.capitalize()}") as (name, _):
            result = function(self._after_noting_arrival(sent), name=name, ignore_name_scope=True)
        result = _never_pruned(result)
        return result if sent is tensor else tf.cast(result, tensor.dtype)

    def _after_noting_arrival(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the same tensor, once this worker has noted that it will wait for the others.

        Its value depends on that note. Horovod's ops claim to have no effects, so TensorFlow
        would run one on a constant while it optimises the graph, and on this worker alone.
        """

        def note(_: arrays.Array) -> np.int32:
            self._on_arrival()
            return np.int32(0)

        # A control edge would keep Grappler from fusing the tensor's op, and so change its bits.
        zero = tf.numpy_function(note, [_sample(tensor)], tf.int32, name=BOOKKEEPING)
        same = tf.reshape(tensor, tf.shape(tensor) + zero)
        same.set_shape(tensor.shape)
        return same

    def close(self) -> None:
        self._session.close()
        self._hvd.shutdown()


def _sample(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1])[:1]


def _never_pruned(result: Any) -> Any:
    """Has an op with effects read a Horovod op's result, on every worker that waits for it.

    Otherwise TensorFlow drops the Horovod op on a worker that multiplies the result by zero.
    """
    sample = _sample(tf.nest.flatten(result)[0])
    reader = tf.raw_ops.Assert(condition=True, data=[sample], name=BOOKKEEPING)
    with tf.control_dependencies([reader]):
        return tf.nest.map_structure(tf.identity, result)


def _decode(own: arrays.Array, everyone: arrays.Array) -> arrays.Array:
    """Joins the workers' rows. `own` is an argument so that the op's gradient can flow to it."""
    return arrays.decode_concat([own.dtype], everyone)[0]


def has_mpi() -> bool:
    import horovod.tensorflow as hvd

    return bool(hvd.mpi_built())
