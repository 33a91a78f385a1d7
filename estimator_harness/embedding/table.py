"""One worker's shard of a table, in one graph."""

import math
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, savers
from estimator_harness.compat.private.errors import OWN_CHECK
from estimator_harness.embedding import initial
from estimator_harness.embedding.spec import TableSpec

# The name scope of the ops that add a row. They change a table, but are no training.
INSERTION = "harness_insertion"
_FEWEST_ROWS = 1024


class EmbeddingVariable(savers.ResourceVariable):
    """This worker's rows of a table. It is never averaged or broadcast."""

    is_shard = True
    # Whether it holds fewer rows than its shape says.
    grows = False


def owners_of(keys: tf.Tensor, workers: int) -> tf.Tensor:
    if keys.dtype == tf.string:
        return tf.cast(tf.strings.to_hash_bucket_fast(keys, workers), tf.int32)
    return tf.cast(keys % workers, tf.int32)


class Shard:
    """A shard of a table with a vocabulary.

    Row `id` of the table is row `id // workers` of worker `id % workers`.
    """

    key_dtype: Any = tf.int64

    def __init__(
        self, spec: TableSpec, workers: int, *, shape: Any = None, first: Any = None
    ) -> None:
        self.spec = spec
        self.workers = workers
        # The size is the same on all workers, so that their graphs are too. A last row may be
        # spare.
        self.size = math.ceil(spec.rows / workers)
        full = [self.size, int(spec.dimension)]
        # The name is in the variable scope, by which some models choose what an optimizer trains.
        name = f"{tf.compat.v1.get_variable_scope().name}/{spec.name}".lstrip("/")
        try:
            tf.compat.v1.get_default_graph().get_operation_by_name(name)
        except KeyError:
            name += "/"  # Exactly this name, though the layer's name scope has it too.
        with tf.init_scope(), tf.compat.v1.get_default_graph().name_scope(None):
            self.variable = EmbeddingVariable(
                lambda: (first or tf.zeros)(full, dtype=tf.float32),
                trainable=spec.trainable,
                name=name,
                shape=shape,
            )
        # The optimizer's state for each row, each with the value that a new row starts with.
        self.slots: dict[tf.Variable, float | None] = {}

    def find_slots(self) -> None:
        for variable in tf.compat.v1.global_variables():
            is_named = f"/{self.variable.op.name}/" in f"/{variable.op.name}/"
            if (
                is_named
                and variable.shape == self.variable.shape
                and not isinstance(variable, EmbeddingVariable)
            ):
                self.slots[variable] = initial.constant_of(variable.initializer.inputs[1])

    def finish(self) -> None:
        """Completes the lookups, once the slots are known."""

    def rows_of(self, keys: tf.Tensor, *, insert: bool) -> tf.Tensor:
        return keys // self.workers if self.workers > 1 else keys

    def gather(self, keys: tf.Tensor, *, insert: bool) -> tf.Tensor:
        return self.variable.sparse_read(self.rows_of(keys, insert=insert))

    def reset_op(self, rows: tf.Tensor) -> tf.Operation:
        """Gives the variable, and the slots that start from a constant, their memory."""
        constants = {self.variable: 0.0, **self.slots}
        return tf.group(
            [
                _assign(variable, self._filled(rows, value))
                for variable, value in constants.items()
                if value is not None
            ]
        )

    @property
    def first_size(self) -> int:
        return self.size

    def _filled(self, rows: Any, value: float | None) -> tf.Tensor:
        return tf.fill(tf.stack([rows, int(self.spec.dimension)]), value)


class DynamicShard(Shard):
    """A shard of a table with no vocabulary, whose hash table gives new keys the next rows.

    Optimizers need a variable of a known shape, so it claims that of a full shard. What it really
    holds is the next power of two above its count of keys.
    """

    def __init__(self, spec: TableSpec, workers: int, seed: int, *, shape: Any = None) -> None:
        super().__init__(spec, workers, shape=shape)
        self.variable.grows = True
        self.key_dtype = None
        self._seed = seed
        self._new_vectors: initial.VectorsByKey | None = None
        self._last_insertion: list[tf.Operation] = []
        self._waiting_for_room: list[tuple[tf.Operation, tf.Tensor, tf.Tensor]] = []

    def use_keys(self, dtype: tf.DType) -> None:
        if self.key_dtype is None:
            self.key_dtype = dtype
            with tf.init_scope(), tf.compat.v1.get_default_graph().name_scope(None):
                name = f"{self.spec.name}_index"
                self.index = tf.lookup.experimental.MutableHashTable(dtype, tf.int64, -1, name)
            saveables = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
            self.index_saveable = saveables[-1]
        if dtype != self.key_dtype:
            raise self.spec.error("is looked up by both text and numbers. Use one kind of key")

    def rows_of(self, keys: tf.Tensor, *, insert: bool) -> tf.Tensor:
        """Returns the row of each key, or -1 for one that is unknown."""
        self.use_keys(keys.dtype)
        if insert:
            # One after another, since each takes the next free rows.
            with tf.control_dependencies(self._last_insertion), tf.name_scope(INSERTION):
                self._last_insertion = [self._insert(tf.unique(keys).y)]
        with tf.control_dependencies(self._last_insertion if insert else []):
            return tf.reshape(self.index.lookup(keys), [-1])

    def gather(self, keys: tf.Tensor, *, insert: bool) -> tf.Tensor:
        rows = self.rows_of(keys, insert=insert)
        if insert:
            return self.variable.sparse_read(rows)
        return tf.where(rows[:, None] < 0, 0.0, self.variable.sparse_read(tf.maximum(rows, 0)))

    def _insert(self, keys: tf.Tensor) -> tf.Operation:
        if self._new_vectors is None:
            with tf.init_scope():
                self._new_vectors = initial.VectorsByKey(self.spec, self._seed)
        new = tf.gather(keys, tf.where(tf.reshape(self.index.lookup(keys), [-1]) < 0)[:, 0])
        count = self.index.size()
        needed = count + tf.size(new, tf.int64)
        full = (
            f"The table '{self.spec.name}' is full: a worker has more than its {self.size} keys of "
            f"the capacity of {self.spec.rows}. Raise the capacity, and run the same command."
        )
        fits = tf.raw_ops.Assert(
            condition=needed <= self.size, data=[tf.constant(full)], name=OWN_CHECK
        )
        with tf.control_dependencies([fits]):
            has_room = tf.no_op()
        self._waiting_for_room.append((has_room, count, needed))
        with tf.control_dependencies([has_room]):
            rows = tf.range(count, needed)
            return tf.group(
                self.index.insert(new, rows), scatter(self.variable, rows, self._new_vectors(new))
            )

    def finish(self) -> None:
        for variable, value in self.slots.items():
            if value is None:
                raise self.spec.error(
                    f"can't fill new rows of '{variable.op.name}', which starts from no constant"
                )
        self._last_insertion = []
        while self._waiting_for_room:
            has_room, count, needed = self._waiting_for_room.pop()
            with tf.name_scope(INSERTION):
                more = _allocated(needed) - _allocated(count)
                grown = tf.cond(
                    more > 0, lambda more=more: self._grow(more), lambda: tf.constant(False)
                )
            graph_edits.add_control_input(has_room, grown.op)

    def _grow(self, more: tf.Tensor) -> tf.Tensor:
        grown = [
            _assign(variable, tf.concat([variable, self._filled(more, value)], 0))
            for variable, value in {self.variable: 0.0, **self.slots}.items()
        ]
        with tf.control_dependencies(grown):
            return tf.constant(True)

    @property
    def first_size(self) -> int:
        return _FEWEST_ROWS


def _allocated(count: tf.Tensor) -> tf.Tensor:
    powers = tf.constant([_FEWEST_ROWS << shift for shift in range(40)], tf.int64)
    return tf.reduce_min(tf.where(powers >= count, powers, powers[-1]))


def _assign(variable: tf.Variable, value: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def scatter(variable: tf.Variable, rows: tf.Tensor, vectors: tf.Tensor) -> tf.Operation:
    # The variable's method would also return a read, which would copy the whole shard.
    return tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=vectors)
