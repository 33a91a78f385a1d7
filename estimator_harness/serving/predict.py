"""Streams an input's rows through a signature, in their order."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from estimator_harness.compat.private.errors import gist
from estimator_harness.errors import UsageError
from estimator_harness.serving import batching, formats
from estimator_harness.serving.features import FeatureReader
from estimator_harness.serving.readers import names
from estimator_harness.serving.readers.chunk import Cells, Chunk, Wanted
from estimator_harness.serving.readers.files import Input
from estimator_harness.serving.rows import Outputs, Rows
from estimator_harness.serving.signature import Signature
from estimator_harness.serving.writers import Part


def predictions(
    signature: Signature, source: Input, keep: Sequence[str] = ()
) -> Generator[Part, None, None]:
    if taken := set(keep) & set(signature.output_names):
        raise UsageError(f"The model has an output called '{min(taken)}'. Take it out of --keep.")
    predictor, flags = Predictor(signature), dict.fromkeys(keep, "--keep")
    kept = KeptColumns(flags)
    for chunk in source.chunks(wanted_by([predictor], flags)):
        parts = predictor.parts_of(chunk)
        cells = kept.cells_of(chunk)
        for first, last, outputs in parts:
            kept_cells = {name: column[first:last] for name, column in cells.items()}
            yield Part(last - first, kept_cells, outputs)
    predictor.finish()


class Predictor:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.output_names = signature, signature.output_names
        self._batcher, self._features = batching.Batcher(signature), FeatureReader(signature)

    def parts_of(self, chunk: Chunk) -> Iterator[tuple[int, int, Outputs]]:
        """Reads the features at once, and predicts stretches of rows as they are asked for."""
        return self._parts(chunk, self._features.rows_of(chunk))

    def _parts(self, chunk: Chunk, rows: Rows) -> Iterator[tuple[int, int, Outputs]]:
        start = 0
        while start < len(rows):
            stop = min(start + self._batcher.rows_at_once, len(rows))
            yield from _predict(self._batcher, chunk, rows, start, stop)
            start = stop

    def outputs_of(self, chunk: Chunk) -> Outputs:
        parts = [outputs for _, _, outputs in self.parts_of(chunk)]
        return {name: [a for part in parts for a in part[name]] for name in self.output_names}

    def finish(self) -> None:
        self._features.finish()


def wanted_by(predictors: Sequence[Predictor], kept: Mapping[str, str]) -> Wanted:
    """What a reader must give for all of the models."""
    signatures = [predictor.signature for predictor in predictors]
    columns = [column for signature in signatures for column in signature.columns]
    size = signatures[0].fixed_batch_size or batching.BATCH_ROWS
    return Wanted(
        features=list({column.name: None for column in columns}),
        kept=kept,
        records=signatures[0].records_input,
        takes_empty_rows=all(column.takes_empty_cell for column in columns),
        max_rows=size * max(1, batching.BATCH_ROWS * batching.BATCHES_AT_ONCE // size),
    )


def _predict(
    batcher: batching.Batcher, chunk: Chunk, rows: Rows, start: int, stop: int
) -> list[tuple[int, int, Outputs]]:
    try:
        return [(start, stop, batcher.predict(rows.part(start, stop)))]
    except tf.errors.InvalidArgumentError as error:
        if stop - start == 1:
            raise chunk.error(start, f": the model refuses it: {gist(error)}.") from None
    half = (start + stop) // 2  # Halving finds the row that the model refuses.
    return _predict(batcher, chunk, rows, start, half) + _predict(batcher, chunk, rows, half, stop)


class KeptColumns:
    def __init__(self, keep: Mapping[str, str]) -> None:
        """`keep` has the flag that names each column."""
        self._keep = keep
        # Whether each is a single value. In a tf.Example, that is a list of one.
        self._is_single: dict[str, bool] = {}

    def cells_of(self, chunk: Chunk) -> dict[str, Cells]:
        found = {}
        for name in self._keep:
            cells = chunk.cells(name)
            if cells is None and name not in self._is_single:
                raise names.missing_kept(chunk.source, name, self._keep[name], chunk.names)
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
                f": '{name}' has {lengths.max()} values, after many records with one. "
                f"{self._keep[name]} can't make one column of both.",
            )
        return lists.values.take(pa.array(lists.offsets.to_numpy()[:-1], mask=lengths == 0))
