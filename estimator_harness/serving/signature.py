"""One signature of a SavedModel, loaded once: the columns that it takes, and a way to call it."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.errors import UsageError, suggest
from estimator_harness.serving.columns import Column

# One row: an array, or None where a tf.Example may leave it out, for each column's name.
Values = dict[str, Any]

_PREFERRED = ("serving_default", "predict")
_PASSING_ON = ("Identity", "Reshape", "ExpandDims", "Squeeze")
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
    # Of its first dimension.
    fixed_length: int | None


class Signature:
    def __init__(self, folder: Path, name: str | None) -> None:
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            found = tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
        signatures = {key: each for key, each in found.signature_def.items() if key[:2] != "__"}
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
        self.outputs = {key: _describe(tensor, fed) for key, tensor in self._outputs.items()}
        first, *others = self._inputs.values()
        self._parser = None if others else _example_parser(first)
        if self._parser is None:
            self.columns = [_raw_column(key, tensor) for key, tensor in self._inputs.items()]
        else:
            self.columns = _example_columns(self._parser)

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

    def can_batch(self, first: Values, other: Values) -> bool:
        """Raw rows of different lengths go apart: padding could change a prediction."""
        return self._parser is not None or all(first[k].shape == other[k].shape for k in first)

    def __call__(self, rows: Sequence[Values]) -> dict[str, np.ndarray[Any, Any]]:
        """The outputs of one batch. The last row fills up a batch of a fixed size."""
        padded = [*rows, *[rows[-1]] * ((self.fixed_batch_size or 0) - len(rows))]
        if self._parser is None:
            batches = {key: np.stack([row[key] for row in padded]) for key in self._inputs}
        else:
            batches = dict.fromkeys(self._inputs, np.array(list(map(_example, padded)), object))
        feed = {
            tensor: batches[key][0] if tensor.shape.rank == 0 else batches[key]
            for key, tensor in self._inputs.items()
        }
        found = self._session.run(self._outputs, feed)
        return {key: np.asarray(value) for key, value in found.items()}

    def close(self) -> None:
        self._session.close()


def _is_fixed(shape: tf.TensorShape) -> bool:
    return shape.rank == 0 or (shape.rank is not None and shape[0] is not None)


def _describe(tensor: tf.Tensor, inputs: set[tf.Operation]) -> Output:
    ops, pending = {tensor.op}, [tensor.op]
    while pending:
        op = pending.pop()
        parents = {each.op for each in op.inputs}.union(op.control_inputs) - ops
        ops |= parents
        pending += parents
    types = {
        name for op in ops for name in (op.type, *(n.op for n in internals.nodes_in_functions(op)))
    }
    return Output(
        reads_input=bool(ops & inputs),
        is_random=any(_RANDOM.search(name) and internals.is_stateful(name) for name in types),
        changes_state=any(map(_WRITING.match, types)),
        fixed_length=tensor.shape[0] if tensor.shape.rank else None,
    )


def _raw_column(name: str, tensor: tf.Tensor) -> Column:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list()[1:])
    return Column(name, np.dtype(tensor.dtype.as_numpy_dtype), shape)


def _example_parser(tensor: tf.Tensor) -> tf.Operation | None:
    for op in tensor.consumers() if tensor.dtype == tf.string else ():
        if op.type == "ParseExampleV2" and op.inputs[0] is tensor:
            return op
        if op.type in _PASSING_ON and (parser := _example_parser(op.outputs[0])):
            return parser
    return None


def _example_columns(parser: tf.Operation) -> list[Column]:
    _, _, *inputs = parser.inputs
    sparse, dense, ragged = ([k.decode() for k in tf.get_static_value(t)] for t in inputs[:3])
    columns = []
    for name, dtype, shape, default in zip(
        dense, parser.get_attr("Tdense"), parser.get_attr("dense_shapes"), inputs[3:], strict=True
    ):
        sizes = tf.TensorShape(shape)
        is_required = default.shape.num_elements() == 0 and sizes.is_fully_defined()
        row_shape = tuple(sizes.as_list()) if sizes.is_fully_defined() else None
        columns.append(Column(name, np.dtype(dtype.as_numpy_dtype), row_shape, is_required))
    types = [*parser.get_attr("sparse_types"), *parser.get_attr("ragged_value_types")]
    for name, dtype in zip([*sparse, *ragged], types, strict=True):
        columns.append(Column(name, np.dtype(dtype.as_numpy_dtype), None, is_required=False))
    return columns


def _example(row: Values) -> bytes:
    example = tf.train.Example()
    for name, array in row.items():
        if array is not None:
            kind = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}[array.dtype.kind]
            getattr(example.features.feature[name], kind).value.extend(array.ravel().tolist())
    return example.SerializeToString()
