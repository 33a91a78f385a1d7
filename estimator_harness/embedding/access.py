"""Moves a shard's rows between a session and Python, a piece at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private.errors import gist
from estimator_harness.compat.tf_types import Session
from estimator_harness.embedding import initial
from estimator_harness.embedding.table import DynamicShard, Shard, owners_of, scatter
from estimator_harness.errors import UsageError
from estimator_harness.storage import table_files
from estimator_harness.storage.table_files import VECTORS, Array, Piece

# Runs on the calling thread. A validation calls from inside an op, which may hold the pool's only
# thread.
_INLINE = tf.compat.v1.RunOptions(inter_op_thread_pool=-1)


class ShardAccess:
    def __init__(self, shard: Shard, rank: int) -> None:
        self._shard = shard
        self._spec = shard.spec
        self._rank = rank
        self.columns = {VECTORS: shard.variable, **{slot.op.name: slot for slot in shard.slots}}
        placeholder = tf.compat.v1.placeholder
        self._keys = placeholder(shard.key_dtype, [None])
        self._rows = placeholder(tf.int64, [None])
        self._values = placeholder(tf.float32, [None, self._spec.dimension])
        self._peek = shard.gather(self._keys, insert=False)
        self._own = tf.where(tf.equal(owners_of(self._keys, shard.workers), rank))[:, 0]
        shard.finish()
        self._own_rows = shard.rows_of(tf.gather(self._keys, self._own), insert=True)
        shard.finish()
        self._reads = {name: var.sparse_read(self._rows) for name, var in self.columns.items()}
        self._writes = {
            name: scatter(column, self._rows, self._values) for name, column in self.columns.items()
        }
        # The size is fed. Otherwise TensorFlow would fold the result into a constant, a second
        # copy.
        size = placeholder(tf.int64, [])
        self._reset = shard.reset_op(size), {size: shard.first_size}
        self._index = shard.index.export() if isinstance(shard, DynamicShard) else None

    def peek(self, session: Session, keys: Array) -> Array:
        return session.run(self._peek, {self._keys: keys}, _INLINE)

    def start(self, session: Session, seed: int) -> None:
        """Gives the shard the values of a new run."""
        spec = self._spec
        session.run(*self._reset)
        if not spec.is_dynamic:
            blocks = initial.blocks(spec, seed, spec.rows)
            self.put(
                session,
                (
                    (np.arange(start, start + len(block)), {VECTORS: block})
                    for start, block in blocks
                ),
            )
        if spec.initial_rows is not None:
            self.put_vectors(session, *spec.initial_rows)
        session.run(
            [slot.initializer for slot, value in self._shard.slots.items() if value is None]
        )

    def put_vectors(self, session: Session, keys: Any, vectors: Any) -> None:
        step = table_files.piece_rows(self._spec.dimension)
        is_text = self._shard.key_dtype == tf.string
        if len(keys) and isinstance(keys[0], str | bytes) != is_text:
            raise self._spec.error(
                "has initial_rows with another kind of key than it is looked up by"
            )
        keys = np.asarray(keys, object if is_text else np.int64)
        vectors = np.asarray(vectors)
        starts = range(0, len(keys), step)
        self.put(
            session,
            (
                (keys[start : start + step], {VECTORS: vectors[start : start + step]})
                for start in starts
            ),
        )

    def put(self, session: Session, pieces: Iterable[Piece]) -> None:
        """Writes those of the rows that this worker owns."""
        for keys, columns in pieces:
            try:
                own, rows = session.run([self._own, self._own_rows], {self._keys: keys})
            except tf.errors.InvalidArgumentError as error:
                raise UsageError(gist(error)) from None
            for name, values in columns.items():
                session.run(self._writes[name], {self._rows: rows, self._values: values[own]})

    def fits(self, saved: table_files.SavedTable) -> bool:
        header = saved.header
        same_keys = header.key_type == self._key_type and (
            self._spec.is_dynamic or saved.rows == self._spec.rows
        )
        return same_keys and header.dimension == self._spec.dimension

    def load(self, session: Session, saved: table_files.SavedTable) -> None:
        """Takes the columns that were saved, by any number of workers."""
        is_same_split = saved.header.workers == self._shard.workers
        columns = [name for name in saved.header.columns if name in self.columns]
        self.put(session, saved.pieces(columns, self._rank if is_same_split else None))

    def load_rows(self, session: Session, saved: table_files.SavedTable, rows: Any) -> None:
        """`rows` has the saved row of each of the table's, or -1."""
        targets = np.full(saved.rows, -1)
        targets[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        for keys, columns in saved.pieces([c for c in saved.header.columns if c in self.columns]):
            kept = targets[keys] >= 0
            own = {name: values[kept] for name, values in columns.items()}
            self.put(session, [(targets[keys][kept], own)])

    def restore(self, session: Session, checkpoint: Path) -> None:
        saved = table_files.SavedTable(table_files.table_folder(checkpoint, self._spec.name))
        if not self.fits(saved):
            raise self._spec.error(f"has other keys or another size than the one in {checkpoint}")
        session.run(*self._reset)
        session.run(
            [slot.initializer for slot, value in self._shard.slots.items() if value is None]
        )
        self.load(session, saved)

    def save(self, session: Session, checkpoint: Path) -> None:
        keys = None
        count = len(range(self._rank, self._spec.rows, self._shard.workers))
        if self._index is not None:
            unordered, rows = session.run(self._index)
            keys = unordered[np.argsort(rows)]
            count = len(rows)
        header = table_files.ShardHeader(
            self._shard.workers,
            count,
            int(self._spec.dimension),
            self._key_type,
            list(self.columns),
        )
        table_files.write_shard(
            table_files.table_folder(checkpoint, self._spec.name) / str(self._rank),
            header,
            keys,
            lambda column, rows: session.run(self._reads[column], {self._rows: rows}),
        )

    @property
    def _key_type(self) -> str | None:
        return self._shard.key_dtype.name if self._spec.is_dynamic else None
