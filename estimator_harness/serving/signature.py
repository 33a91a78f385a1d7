"""One signature of a SavedModel, loaded once: the columns that it takes, and a way to call it."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import op_facts
from estimator_harness.compat.private.errors import gist
from estimator_harness.errors import UsageError, suggest
from estimator_harness.graphs import ancestry, inlining
from estimator_harness.kernels import session as native_kernels
from estimator_harness.serving import example_features, vocabularies
from estimator_harness.serving.cells import Column
from estimator_harness.serving.example_parser import ExampleParser, serialized
from estimator_harness.serving.layouts.analysis import analyze
from estimator_harness.serving.rows import Array, Rows
from estimator_harness.storage import stores

_PREFERRED = ("serving_default", "predict")
_RANDOM = re.compile("Random|Multinomial|TruncatedNormal|Sample")
_WRITING = re.compile(
    "Assign|(Resource)?(Scatter(Nd)?[A-MO-Z]|CountUpTo)|LookupTable(Insert|Remove)"
    "|(Resource)?(Sparse)?Apply|ResourceStridedSliceAssign"
)


@dataclasses.dataclass(frozen=True)
class Output:
    """What the graph shows of an output."""

    reads_input: bool
    is_random: bool
    # Of its first dimension.
    fixed_length: int | None


class Signature:
    def __init__(self, folder: Path, name: str | None) -> None:
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        found = self._load(folder)
        signatures = {
            key: signature for key, signature in found.signature_def.items() if key[:2] != "__"
        }
        if not signatures:
            raise UsageError(f"{stores.location(folder)} has no signature. Export it with one.")
        name = name or next(filter(signatures.__contains__, _PREFERRED), min(signatures))
        if name not in signatures:
            raise UsageError(
                f"The export has no signature '{name}'.{suggest(name, signatures)} "
                f"It has: {', '.join(sorted(signatures))}."
            )
        self._inputs = self._tensors(signatures[name].inputs)
        self._outputs = self._tensors(signatures[name].outputs)
        self.output_names = list(self._outputs)
        if not self._inputs:
            raise UsageError(f"The signature '{name}' has no input. Choose another.")
        with self._session.graph.as_default():  # In eager mode, a look at a function registers it.
            flat = inlining.inlined([*self._inputs.values(), *self._outputs.values()])
        native_kernels.use_if_worthwhile(self._session, ancestry.ancestors(self._outputs.values()))
        count = len(self._inputs)
        with flat[0].graph.as_default():
            self._inspect(
                dict(zip(self._inputs, flat[:count], strict=True)),
                dict(zip(self._outputs, flat[count:], strict=True)),
            )

    def _inspect(self, inputs: dict[str, tf.Tensor], outputs: dict[str, tf.Tensor]) -> None:
        """Takes the signature's tensors in a graph whose function calls are inlined."""
        fed = {tensor.op for tensor in inputs.values()}
        self._ops = ancestry.ancestors(outputs.values(), stop_at=fed)
        self.outputs = {key: _describe(tensor, fed) for key, tensor in outputs.items()}
        self.changes_state = any(map(_WRITING.match, ancestry.op_types(self._ops)))

        (key, first), *others = inputs.items()
        parsing = set(filter(example_features.parses, self._ops))
        takes_records = bool(parsing) and not others and first.dtype == tf.string
        # The name of the input, if it is the only one and takes serialized records.
        self.records_input = key if takes_records else None
        parsers = example_features.parsers_of(first, self._ops) if takes_records else []
        if set(parsers) != parsing:  # Examples that are made of columns could lack a feature.
            parsers = []
        self._parser = None
        if parsers:
            self._parser = ExampleParser(
                parsers, outputs.values(), self._inputs[key], self._session
            )
            self.columns, self.used_columns = self._parser.columns, self._parser.used
            self._column_names = {
                feature.values.name: feature.name for feature in self._parser.features
            }
        else:
            self.columns = [_raw_column(key, tensor) for key, tensor in self._inputs.items()]
            self.used_columns = set(inputs)
            self._column_names = {tensor.name: key for key, tensor in inputs.items()}
        self.analysis = analyze(
            inputs.values(), outputs, parsers=parsers, fixed_batch_size=self.fixed_batch_size
        )

    def _load(self, folder: Path) -> Any:
        try:
            with self._session.graph.as_default():
                return tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
        except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
            cause = gist(error) if isinstance(error, tf.errors.OpError) else str(error).rstrip(".")
            raise UsageError(f"Can't load {stores.location(folder)}: {cause}.") from None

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
        return vocabularies.by_column(self._session, self._ops, self._column_names)

    def batch_groups(self, rows: Rows) -> Array:
        """A number for each row. The layouts hold for a batch whose rows have the same number."""
        keys = []
        for values in rows.columns.values():
            if values.shapes:
                numbers = {shape: number for number, shape in enumerate(set(values.shapes))}
                keys.append(np.array([numbers[shape] for shape in values.shapes]))
        if parser := self._parser:
            conditions = self.analysis.conditions
            keys += [parser.lengths(rows, name) for name in conditions.same_length]
            for first, second in conditions.paired:  # A row in which they differ goes alone.
                differ = parser.lengths(rows, first) != parser.lengths(rows, second)
                keys.append(np.where(differ, np.arange(len(rows)), -1))
        if not keys:
            return np.zeros(len(rows), int)
        return np.unique(keys, axis=1, return_inverse=True)[1].ravel()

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
            return self._feed_records(rows.records)
        if self._parser and self._parser.can_bypass:
            return self._parser.results(rows)
        if self._parser:
            return self._feed_records(serialized(rows))
        feed = {}
        for column in self.columns:
            values = rows.columns[column.name]
            shape: Any = values.shapes[0] if values.shapes else column.shape
            feed[self._inputs[column.name]] = values.flat.reshape(len(rows), *shape)
        return feed

    def _feed_records(self, records: Array) -> dict[tf.Tensor, Array]:
        (tensor,) = self._inputs.values()
        further_axes = tuple(range(1, tensor.shape.rank or 1))  # As in the shape [None, 1].
        return {tensor: np.expand_dims(records, further_axes)}

    def close(self) -> None:
        self._session.close()


def _is_fixed(shape: tf.TensorShape) -> bool:
    return shape.rank == 0 or (shape.rank is not None and shape[0] is not None)


def _describe(tensor: tf.Tensor, inputs: set[tf.Operation]) -> Output:
    ops = ancestry.ancestors([tensor])
    types = ancestry.op_types(ops)
    return Output(
        reads_input=bool(ops & inputs),
        is_random=any(_RANDOM.search(name) and op_facts.is_stateful(name) for name in types),
        fixed_length=tensor.shape[0] if tensor.shape.rank else None,
    )


def _raw_column(name: str, tensor: tf.Tensor) -> Column:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list()[1:])
    return Column(name, np.dtype(tensor.dtype.as_numpy_dtype), shape)
