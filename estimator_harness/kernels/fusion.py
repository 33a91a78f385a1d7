"""A fusion is a set of ops that one native kernel can stand in for. A `Match` finds one."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

# An array stands for a constant.
Input: TypeAlias = tf.Tensor | np.ndarray
VARIABLES = ("VarHandleOp", "VariableV2")

_Result = TypeVar("_Result")


@dataclasses.dataclass(eq=False, frozen=True)
class Fusion:
    # The name that native/ops.cc registers, and the op's attribute `option`.
    kernel: str
    option: int
    # Together, these have an input for each of the op's lists.
    variables: Sequence[tf.Tensor]
    arguments: Sequence[Input]
    # The tensor that each output replaces, if there is one.
    outputs: Sequence[tf.Tensor | None]
    # The ops whose work it does.
    covered: Sequence[tf.Operation]
    # The one of them that an error is reported for.
    origin: tf.Operation

    @property
    def inputs(self) -> list[Input]:
        return [*self.variables, *self.arguments]

    @property
    def exclusive_ops(self) -> list[tf.Operation]:
        """The covered ops that use a variable. They must not run beside the kernel."""
        return [op for op in self.covered if any(map(_is_handle, op.inputs))]

    @property
    def control_inputs(self) -> list[tf.Operation]:
        awaited = {first: None for op in self.covered for first in op.control_inputs}
        return sorted(awaited.keys() - set(self.covered), key=lambda op: op.name)


class NoMatch(Exception):
    pass


def require(holds: object) -> None:
    if not holds:
        raise NoMatch


class Match:
    """Walks back from an op, and keeps the ops that it passes. Each method may raise NoMatch."""

    def __init__(
        self, root: tf.Operation, ops: Collection[tf.Operation], fed: Collection[str]
    ) -> None:
        """`ops` are all that the session runs, and `fed` are the names of the tensors it is fed."""
        self.root = root
        self._ops, self._fed = ops, fed
        self._covered = [root]

    def take(self, tensor: tf.Tensor, *types: str, output: int = 0) -> tf.Operation:
        """Covers the op that makes the tensor, and any op in between that only hands it on."""
        require(tensor.name not in self._fed)
        op = tensor.op
        self._covered.append(op)
        if op.type == "Identity" and not _is_handle(op.inputs[0]):
            return self.take(op.inputs[0], *types, output=output)
        require(op.type in types and tensor.value_index == output)
        return op

    def operands(self, tensor: tf.Tensor, *types: str) -> Sequence[tf.Tensor]:
        return list(self.take(tensor, *types).inputs)

    def cover(self, candidates: Collection[tf.Operation], *types: str) -> tf.Operation:
        """Covers the only op of these types among the candidates that the session runs."""
        found = {op for op in candidates if op.type in types and op in self._ops}
        require(len(found) == 1)
        self._covered += found
        return found.pop()

    def optional(self, step: Callable[[], _Result]) -> _Result | None:
        """Returns None, and covers nothing more, if the step does not match."""
        count = len(self._covered)
        try:
            return step()
        except NoMatch:
            del self._covered[count:]
            return None

    def constant(self, tensor: tf.Tensor) -> Any:
        require(tensor.op.type == "Const" and tensor.name not in self._fed)
        require(tensor.shape.num_elements() <= 2)
        return np.asarray(tf.get_static_value(tensor)).tolist()

    def variable_shape(self, handle: tf.Tensor) -> list[int]:
        """The shape of a float32 variable that has rows."""
        require(handle.op.type in VARIABLES and handle.name not in self._fed)
        shape = tf.TensorShape(handle.op.get_attr("shape"))
        require(handle.op.get_attr("dtype") == tf.float32)
        require(shape.is_fully_defined() and shape.rank)
        return list(shape.as_list())

    def fusion(
        self,
        kernel: str,
        variables: Sequence[tf.Tensor],
        arguments: Sequence[Input],
        outputs: Sequence[tf.Tensor | None] = (),
        *,
        option: int = 0,
        origin: tf.Operation | None = None,
    ) -> Fusion:
        require(not any(tensor.name in self._fed for op in self._covered for tensor in op.outputs))
        # A reference's Identity is shared by all that read the variable, and copies nothing.
        covered = [op for op in dict.fromkeys(self._covered) if not _is_view(op)]
        return Fusion(kernel, option, variables, arguments, outputs, covered, origin or self.root)


Patterns = Mapping[str, Callable[[Match], Fusion]]


def _is_handle(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype)


def _is_view(op: tf.Operation) -> bool:
    return op.type == "Identity" and op.inputs[0].op.type == "VariableV2"
