"""Streams an input's rows through a signature, in their order."""

import contextlib
from collections.abc import Generator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from estimator_harness.compat.errors import gist
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger
from estimator_harness.serving import batching, columns, formats
from estimator_harness.serving.readers import names
from estimator_harness.serving.readers.chunk import Cells, Chunk, Wanted
from estimator_harness.serving.readers.files import Input
from estimator_harness.serving.rows import Rows
from estimator_harness.serving.signature import Signature
from estimator_harness.serving.spelling import SpellingCheck
from estimator_harness.serving.writers import Part


def predictions(
    signature: Signature, source: Input, keep: Sequence[str] = ()
) -> Generator[Part, None, None]:
    for name in set(keep) & set(signature.output_names):
        raise UsageError(f"The model has an output called '{name}'. Take it out of --keep.")
    size = signature.fixed_batch_size or batching.BATCH_ROWS
    wanted = Wanted(
        features=[column.name for column in signature.columns],
        kept=keep,
        max_rows=size * max(1, batching.BATCH_ROWS * batching.BATCHES_PER_SAMPLE // size),
    )
    batcher, features, kept = batching.Batcher(signature), _Features(signature), _Kept(keep)
    for chunk in source.chunks(wanted):
        rows, cells, start = features.rows_of(chunk), kept.cells_of(chunk), 0
        while start < len(rows):
            stop = rows.end_of_alike(start, start + batcher.rows_at_once)
            for first, last, outputs in _predict(batcher, chunk, rows, start, stop):
                yield Part(last - first, {k: v[first:last] for k, v in cells.items()}, outputs)
            start = stop
    features.finish()


def _predict(
    batcher: batching.Batcher, chunk: Chunk, rows: Rows, start: int, stop: int
) -> list[tuple[int, int, batching.Outputs]]:
    try:
        return [(start, stop, batcher.predict(rows.part(start, stop)))]
    except tf.errors.InvalidArgumentError as error:
        if stop - start == 1:
            raise chunk.error(start, f": the model refuses it: {gist(error)}.") from None
    half = (start + stop) // 2  # Halved until the row is found.
    return _predict(batcher, chunk, rows, start, half) + _predict(batcher, chunk, rows, half, stop)


class _Features:
    """Reads the model's columns, and watches for those that never reach it as it knows them."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        vocabularies = signature.vocabularies()
        self._checks = {
            column.name: SpellingCheck(column.name, vocabularies.get(column.name))
            for column in signature.columns
        }
        self._unseen = set(self._checks)
        self._names: list[str] | None = None

    def rows_of(self, chunk: Chunk) -> Rows:
        takes_records = self._signature.takes_records_of(chunk)
        if takes_records and not self._signature.parses_examples:
            return Rows(len(chunk), {}, chunk.records)
        self._names = self._names or list(chunk.names)
        found, has_header = {}, chunk.format not in (formats.JSON_LINES, formats.TFRECORDS)
        for column in self._signature.columns:
            name, check = column.name, self._checks[column.name]
            if takes_records and name not in self._unseen and not check.may_all_miss:
                continue
            values = columns.read(column, chunk)
            found[name] = check.checked(values, is_typed_text=chunk.format in formats.TEXT)
            if has_header or values.flat.size:
                self._unseen.discard(name)
        return Rows(len(chunk), {}, chunk.records) if takes_records else Rows(len(chunk), found)

    def finish(self) -> None:
        for name in sorted(self._unseen) if self._names is not None else ():
            others = set(self._names or ()) - self._checks.keys()
            logger.warning(
                "No row has '%s', which the model reads.%s", name, names.hint(name, others)
            )
        for check in self._checks.values():
            check.finish()


class _Kept:
    def __init__(self, keep: Sequence[str]) -> None:
        self._keep = keep
        # Whether each is a single value. In a tf.Example, that is a list of one.
        self._is_single: dict[str, bool] = {}

    def cells_of(self, chunk: Chunk) -> dict[str, Cells]:
        found = {}
        for name in self._keep:
            cells = chunk.cells(name)
            if cells is None and name not in self._is_single:
                raise names.missing_kept(chunk.source, name, chunk.names)
            if cells is not None and chunk.format == formats.TFRECORDS:
                cells = self._feature(name, cells, chunk)
            self._is_single.setdefault(name, True)
            found[name] = [None] * len(chunk) if cells is None else cells
        return found

    def _feature(self, name: str, lists: pa.Array, chunk: Chunk) -> pa.Array:
        if lists.type.value_type == pa.binary():
            with contextlib.suppress(pa.ArrowInvalid):  # A tf.Example has no type for text.
                lists = lists.cast(pa.list_(pa.string()))
        lengths = pc.list_value_length(lists).to_numpy()
        if not self._is_single.setdefault(name, lengths.max() <= 1):
            return lists
        if lengths.max() > 1:
            raise chunk.error(
                lengths.argmax(),
                f": '{name}' has {lengths.max()} values, after many records with one. --keep can't "
                "make one column of both.",
            )
        return lists.values.take(pa.array(lists.offsets.to_numpy()[:-1], mask=lengths == 0))
