"""One signature of a SavedModel, loaded once: the columns that it takes, and a way to call it."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.compat.errors import gist
from estimator_harness.errors import UsageError, suggest
from estimator_harness.graphs import ancestry, row_mixing
from estimator_harness.serving import example_parser, vocabularies
from estimator_harness.serving.cells import Column
from estimator_harness.serving.readers.chunk import Chunk
from estimator_harness.serving.rows import Array, Rows
from estimator_harness.storage.bucket import mirror

_PREFERRED = ("serving_default", "predict")
_PARSING = re.compile("Parse(Single)?(Sequence)?Example|DecodeProto")
_RANDOM = re.compile("Random|Multinomial|TruncatedNormal|Sample")
_WRITING = re.compile(
    "Assign|(Resource)?(Scatter(Nd)?[A-MO-Z]|CountUpTo)|LookupTable(Insert|Remove)"
)


@dataclasses.dataclass(frozen=True)
class Output:
    """What the graph shows of an output."""

    reads_input: bool
    is_random: bool
    changes_state: bool
    parses_records: bool
    # Of its first dimension.
    fixed_length: int | None


class Signature:
    def __init__(self, folder: Path, name: str | None) -> None:
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        found = self._load(folder)
        signatures = {key: each for key, each in found.signature_def.items() if key[:2] != "__"}
        if not signatures:
            raise UsageError(f"{mirror.location(folder)} has no signature. Export it with one.")
        name = name or next(filter(signatures.__contains__, _PREFERRED), min(signatures))
        if name not in signatures:
            raise UsageError(
                f"The export has no signature '{name}'.{suggest(name, signatures)} "
                f"It has: {', '.join(sorted(signatures))}."
            )
        self._inputs = self._tensors(signatures[name].inputs)
        self._outputs = self._tensors(signatures[name].outputs)
        self.output_names = list(self._outputs)
        fed = {tensor.op for tensor in self._inputs.values()}
        with self._session.graph.as_default():  # In eager mode, a look at a function registers it.
            self.outputs = {key: _describe(each, fed) for key, each in self._outputs.items()}
        if not self._inputs:
            raise UsageError(f"The signature '{name}' has no input. Choose another.")
        first, *others = self._inputs.values()
        self._takes_one_string = not others and first.dtype == tf.string
        self._parser = None
        if self._takes_one_string and (op := example_parser.find(first)):
            outputs = self._outputs.values()
            self._parser = example_parser.ExampleParser(op, first, outputs, self._session)
        raw = [_raw_column(key, tensor) for key, tensor in self._inputs.items()]
        self.columns = self._parser.columns if self._parser else raw

    def _load(self, folder: Path) -> Any:
        try:
            with self._session.graph.as_default():
                return tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
        except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
            cause = gist(error) if isinstance(error, tf.errors.OpError) else str(error).rstrip(".")
            raise UsageError(f"Can't load {mirror.location(folder)}: {cause}.") from None

    def _tensors(self, infos: Any) -> dict[str, tf.Tensor]:
        for key, info in infos.items():
            if not info.name:
                raise UsageError(
                    f"The signature's '{key}' is sparse or ragged, which predict can't pass. "
                    "Export a signature that takes tf.Examples and returns dense tensors."
                )
        graph = self._session.graph
        return {key: graph.get_tensor_by_name(infos[key].name) for key in sorted(infos)}

    @property
    def fixed_batch_size(self) -> int | None:
        shapes = (tensor.shape for tensor in self._inputs.values())
        return next((shape[0] if shape.rank else 1 for shape in shapes if _is_fixed(shape)), None)

    @property
    def parses_examples(self) -> bool:
        return self._parser is not None

    def vocabularies(self) -> dict[str, set[Any]]:
        """The keys of the tables in which the model looks a column up as it is."""
        tensors = self._parser.tensors if self._parser else self._inputs
        return vocabularies.by_column(self._session, tensors)

    def takes_records_of(self, chunk: Chunk) -> bool:
        """Whether the chunk has serialized records that go to the model unparsed."""
        if chunk.records is None or not self._takes_one_string:
            return False
        parses = any(each.parses_records for each in self.outputs.values())
        return self.parses_examples or (parses and self.columns[0].name not in chunk.names)

    def may_mix_rows(self) -> bool:
        """Whether the graph has an op that works across a batch, or one that it can't see into."""
        tensors = self._parser.tensors if self._parser else self._inputs
        sources = {tensor.op for tensor in tensors.values()}
        ops = ancestry.ancestors(self._outputs.values(), control=False, stop_at=sources)
        try:
            return any(row_mixing.check(ops, sources))
        except row_mixing.MixesRows:
            return True

    def __call__(self, rows: Rows) -> dict[str, Array]:
        """The outputs of one batch. The last row fills up a batch of a fixed size."""
        if (size := self.fixed_batch_size or 0) > len(rows):
            rows = rows.take([min(index, len(rows) - 1) for index in range(size)])
        feed = {
            t: batch[0] if t.shape.rank == 0 else batch for t, batch in self._feed(rows).items()
        }
        found = self._session.run(self._outputs, feed)
        return {
            key: np.asarray(value, object if isinstance(value, bytes) else None)
            for key, value in found.items()
        }

    def _feed(self, rows: Rows) -> dict[tf.Tensor, Array]:
        if rows.records is not None:
            return dict.fromkeys(self._inputs.values(), rows.records)
        if self._parser:
            return self._parser.feed(rows)
        feed = {}
        for column in self.columns:
            values = rows.columns[column.name]
            shape: Any = values.shapes[0] if values.shapes else column.shape
            feed[self._inputs[column.name]] = values.flat.reshape(len(rows), *shape)
        return feed

    def close(self) -> None:
        self._session.close()


def _is_fixed(shape: tf.TensorShape) -> bool:
    return shape.rank == 0 or (shape.rank is not None and shape[0] is not None)


def _describe(tensor: tf.Tensor, inputs: set[tf.Operation]) -> Output:
    ops = ancestry.ancestors([tensor])
    types = {
        name for op in ops for name in (op.type, *(n.op for n in internals.nodes_in_functions(op)))
    }
    return Output(
        reads_input=bool(ops & inputs),
        is_random=any(_RANDOM.search(name) and internals.is_stateful(name) for name in types),
        parses_records=any(map(_PARSING.match, types)),
        changes_state=any(map(_WRITING.match, types)),
        fixed_length=tensor.shape[0] if tensor.shape.rank else None,
    )


def _raw_column(name: str, tensor: tf.Tensor) -> Column:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list()[1:])
    return Column(name, np.dtype(tensor.dtype.as_numpy_dtype), shape)
