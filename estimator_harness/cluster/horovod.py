"""The collective on Horovod. Of Horovod's TensorFlow side, only its ops are used."""

import itertools
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.cluster import devices, environment, gloo
from estimator_harness.cluster.collective import values_of
from estimator_harness.compat.errors import gist
from estimator_harness.errors import RunError, WorkerLost
from estimator_harness.graphs.ancestry import BOOKKEEPING

_LENGTH_BYTES = 8


class HorovodWorkers:
    engine: str | None = "horovod"

    def __init__(self, variables: Mapping[str, str], on_arrival: Callable[[], None]) -> None:
        """Returns once all workers have called. Horovod reads `variables` whenever it starts."""
        self._on_arrival = on_arrival
        # Horovod fuses whatever happens to be ready, and so adds floats in an order that depends
        # on timing. The gradient path fuses for itself, always alike.
        self._variables = {**variables, "HOROVOD_FUSION_THRESHOLD": "0"}
        import horovod.tensorflow as hvd

        self._hvd, self._init = hvd, hvd.init
        on_arrival()
        self._start()
        self.rank: int = hvd.rank()
        self.size: int = hvd.size()
        self.local_rank: int = hvd.local_rank()
        environment.share_cores(hvd.local_size())
        devices.take_one_gpu(self.local_rank)
        self._counts: dict[str, Any] = {}
        with tf.Graph().as_default(), tf.device("/cpu:0"):
            self._outgoing = tf.compat.v1.placeholder(tf.uint8, [None])
            self._incoming = hvd.allgather(self._outgoing, name="harness_exchange")
            # With no GPU: TensorFlow keeps the options of the first session that uses one.
            self._session = tf.compat.v1.Session(
                config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})
            )
        # Horovod's own `cross_size` counts only the hosts that have a worker of this local rank.
        self.host_count = self.exchange("local rank", self.local_rank).count(0)

    def _start(self) -> None:
        with environment.using(self._variables):
            self._init()

    def exchange(self, tag: str, value: Any) -> list[Any]:
        self._on_arrival()
        data = pickle.dumps((tag, value))
        message = np.frombuffer(len(data).to_bytes(_LENGTH_BYTES, "little") + data, np.uint8)
        try:
            received = self._session.run(self._incoming, {self._outgoing: message}).data
        except tf.errors.OpError as error:
            raise WorkerLost(gist(error)) from None
        messages = []
        while received:
            end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")
            messages.append(pickle.loads(received[_LENGTH_BYTES:end]))
            received = received[end:]
        return values_of(messages)

    def reconnect(self) -> None:
        # With its cycle time fixed as well as its fusion threshold, a second start crashes.
        if not self._hvd.gloo_enabled() or "HOROVOD_CYCLE_TIME" in os.environ:
            raise RunError("Horovod can't start again on MPI, or with HOROVOD_CYCLE_TIME.")
        self._on_arrival()
        self._hvd.shutdown()
        self._variables = gloo.for_reconnecting(self._variables)
        self._start()

    def prepare_session(self, graph: tf.Graph, session_config: Any) -> None:
        """Horovod's ops wait without holding a thread."""

    def sum(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._op(self._hvd.allreduce, tensor, op=self._hvd.Sum)

    def concat(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [self._op(self._hvd.allgather, each) for each in tensors]

    def broadcast(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [self._op(self._hvd.broadcast, each, root_rank=0) for each in tensors]

    def all_to_all(self, values: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        received, received_counts = self._op(self._hvd.alltoall, values, splits=counts)
        return tf.ensure_shape(received, [None]), tf.reshape(received_counts, [self.size])

    def _op(self, function: Any, tensor: tf.Tensor, **arguments: Any) -> Any:
        # Horovod pairs ops by name, which must not depend on what else a worker has built.
        # A copy of the op in another scope pairs with it too.
        count = self._counts.setdefault(function.__name__, itertools.count())
        # Horovod has no bfloat16, and float32 holds it exactly.
        sent = tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
        with tf.compat.v1.get_default_graph().name_scope(None):
            name = f"harness_{function.__name__}_{next(count)}"
            result = function(self._arriving(sent), name=name, ignore_name_scope=True, **arguments)
        return result if sent is tensor else tf.cast(result, tensor.dtype)

    def _arriving(self, tensor: tf.Tensor) -> tf.Tensor:
        """The same tensor, once this worker has noted that it is about to wait for the others.

        Its value depends on that note. Horovod's ops claim to have no effects, so TensorFlow
        would run one on a constant while it optimises the graph, and on this worker alone.
        """

        def note() -> np.int32:
            self._on_arrival()
            return np.int32(0)

        with tf.control_dependencies([tensor]):
            zero = tf.numpy_function(note, [], tf.int32, name=BOOKKEEPING)
        same = tf.reshape(tensor, tf.shape(tensor) + zero)
        same.set_shape(tensor.shape)
        return same

    def close(self) -> None:
        self._session.close()
        self._hvd.shutdown()


def has_mpi() -> bool:
    import horovod.tensorflow as hvd

    return bool(hvd.mpi_built())
