"""A copy in memory of what a Saver would write, so that training can go on during the write.

The copy's memory is kept from one checkpoint to the next, since getting new pages from the
operating system takes several times as long as filling them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, savers, sessions
from estimator_harness.compat.tf_types import Saver, Session
from estimator_harness.graphs import ancestry

# A smaller checkpoint is written in a few hundredths of a second, and training waits for that.
LARGE_BYTES = 2**24


class Snapshot:
    def __init__(self, session: Session, saves: list[tf.Operation]) -> None:
        """`saves` are a Saver's SaveV2 ops."""
        self._session, self._saves = session, saves
        self._tensors = _saved_tensors(saves)

    @classmethod
    def of(cls, session: Session, saver: Saver) -> "Snapshot | None":
        """None if the model is small, or if its Saver writes in a way of its own."""
        size = sum(
            (variable.shape.num_elements() or 0) * variable.dtype.base_dtype.size
            for variable in session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        )
        if size < LARGE_BYTES or not sessions.takes_new_ops(session):
            return None
        if not savers.is_stock_saver(saver):
            return None
        names = saver.saver_def.save_tensor_name, saver.saver_def.filename_tensor_name
        save, prefix = map(session.graph.as_graph_element, names)
        saves = ancestry.in_order(op for op in ancestry.ancestors([save]) if op.type == "SaveV2")
        needs_prefix = prefix.op in ancestry.ancestors(_saved_tensors(saves))
        return cls(session, saves) if saves and not needs_prefix else None

    @contextlib.contextmanager
    def _adding_ops(self) -> Iterator[None]:
        """Only once they are needed, which in many runs is never."""
        graph = self._session.graph
        with graph_edits.adding_ops(graph), graph.name_scope(f"{ancestry.BOOKKEEPING}_snapshot"):
            yield

    @functools.cached_property
    def _copies(self) -> "_Copies":
        with self._adding_ops(), tf.device("/CPU:0"):
            return _Copies(self._saves, self._tensors)

    @functools.cached_property
    def _in_place_ops(self) -> list[tf.Operation]:
        reads = [op for op in map(_source, self._tensors) if op.type == "ReadVariableOp"]
        with self._adding_ops():
            return [tf.raw_ops.DisableCopyOnRead(resource=op.inputs[0]) for op in reads]

    def allow_reads_in_place(self) -> None:
        """After a sparse update, each read of a variable makes a copy, and so does a Saver."""
        self._session.run(self._in_place_ops)

    def reserver(self) -> Callable[[], None]:
        """Returns a function that gets the copy's memory, and that any thread may call."""
        return functools.partial(
            self._session.run, self._copies.reserve, options=sessions.on_calling_thread()
        )

    def take(self) -> None:
        copies = self._copies
        self.allow_reads_in_place()
        self._session.run(copies.take)

    def write(self, prefix: str) -> None:
        """It takes none of the threads that run the steps."""
        copies = self._copies
        self._session.run(copies.write, {copies.prefix: prefix}, sessions.on_calling_thread())


class _Copies:
    def __init__(self, saves: list[tf.Operation], tensors: list[tf.Tensor]) -> None:
        # Unlike a resource variable, one of this kind is assigned to in the memory that it has.
        copies = [tf.raw_ops.VariableV2(shape=None, dtype=t.dtype.base_dtype) for t in tensors]
        pairs = list(zip(copies, tensors, strict=True))
        self.take = [_assign(copy, tensor) for copy, tensor in pairs]
        self.reserve = [
            _assign(copy, tf.raw_ops.Empty(shape=tensor.shape, dtype=tf.float32, init=True))
            for copy, tensor in pairs
            if tensor.dtype.base_dtype == tf.float32 and tensor.shape.is_fully_defined()
        ]
        self.prefix = tf.compat.v1.placeholder(tf.string, [])
        self.write = tf.raw_ops.SaveV2(
            prefix=self.prefix,
            tensor_names=tf.concat([op.inputs[1] for op in saves], 0),
            shape_and_slices=tf.concat([op.inputs[2] for op in saves], 0),
            tensors=copies,
        )


def _saved_tensors(saves: list[tf.Operation]) -> list[tf.Tensor]:
    return [tensor for op in saves for tensor in op.inputs[3:]]


def _assign(copy: tf.Tensor, value: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.Assign(ref=copy, value=value, validate_shape=False).op


def _source(tensor: tf.Tensor) -> tf.Operation:
    return _source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor.op
