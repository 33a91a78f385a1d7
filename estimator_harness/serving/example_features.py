"""The ops with which a graph parses `tf.Example`s, and the features that they read."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import op_facts

_PASSING_ON = ("Identity", "EnsureShape", "Reshape", "ExpandDims", "Squeeze")
_PARSING = re.compile("Parse(Single)?(Sequence)?Example|DecodeProto")


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["dense", "sparse", "ragged"]
    # The parser's outputs: the values alone, with indices and shape, or with row splits.
    tensors: tuple[tf.Tensor, ...]
    # The shape of one row's values, or None if a row may have any number.
    shape: tuple[int, ...] | None = None
    default: tf.Tensor | None = None

    @property
    def values(self) -> tf.Tensor:
        return self.tensors[1 if self.kind == "sparse" else 0]

    @property
    def is_required(self) -> bool:
        if self.shape is None or self.default is None:
            return False
        return self.default.shape.num_elements() == 0


def parses(op: tf.Operation) -> bool:
    """Whether it parses records of any kind, itself or in a branch or a loop."""
    op_types = (op.type, *(node.op for node in op_facts.nodes_in_functions(op)))
    return any(map(_PARSING.match, op_types))


def parsers_of(records: tf.Tensor, ops: Collection[tf.Operation]) -> list[tf.Operation]:
    """Those of `ops` that parse known features from the records as they are."""
    found = []
    for op in sorted(records.consumers(), key=lambda op: op.name):
        if op not in ops or op.inputs[0] is not records:
            continue
        if op.type in _PASSING_ON:
            found += parsers_of(op.outputs[0], ops)
        elif op.type in ("ParseExample", "ParseExampleV2") and of_parser(op):
            found.append(op)
    return found


def of_parser(op: tf.Operation) -> list[Feature]:
    """The features of a ParseExample or ParseExampleV2. Empty if their names are computed."""
    if op.type == "ParseExampleV2":
        keys = [tf.get_static_value(tensor) for tensor in op.inputs[2:5]]
    else:
        sparse_count, dense_count = op.get_attr("Nsparse"), op.get_attr("Ndense")
        scalars = list(map(tf.get_static_value, op.inputs[2 : 2 + sparse_count + dense_count]))
        keys = [scalars[:sparse_count], scalars[sparse_count:], []]
    if any(group is None or any(key is None for key in group) for group in keys):
        return []
    sparse, dense, ragged = ([_text(key) for key in group] for group in keys)

    outputs = iter(op.outputs)
    indices, values, shapes, dense_values, ragged_values, splits = (
        [next(outputs) for _ in names] for names in (sparse, sparse, sparse, dense, ragged, ragged)
    )
    defaults = op.inputs[len(op.inputs) - len(dense) :]
    features = []
    for index, name in enumerate(dense):
        static = tf.TensorShape(op.get_attr("dense_shapes")[index])
        shape = tuple(static.as_list()) if static.is_fully_defined() else None
        features.append(Feature(name, "dense", (dense_values[index],), shape, defaults[index]))
    for index, name in enumerate(sparse):
        features.append(Feature(name, "sparse", (indices[index], values[index], shapes[index])))
    for index, name in enumerate(ragged):
        features.append(Feature(name, "ragged", (ragged_values[index], splits[index])))
    return features


def _text(key: Any) -> str:
    return np.asarray(key, object).item().decode()
