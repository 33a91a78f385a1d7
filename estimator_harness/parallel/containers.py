"""TensorArrays, stacks, lists and optionals, in which loops and branches keep their tensors.

All elements of one container have one layout, which each write is brought to.
"""

import dataclasses

import tensorflow as tf

from estimator_harness.parallel import joining_facts
from estimator_harness.parallel.facts import Decision, Fact, OpView, static_dims
from estimator_harness.parallel.flat_graph import Node
from estimator_harness.parallel.layouts import Rows, ShapeOfSlice, Wanted


@dataclasses.dataclass
class _Contents:
    name: str
    members: list["Container"]
    written: dict[Node, Fact] = dataclasses.field(default_factory=dict)
    is_whole: bool = False


class Container:
    """The containers that may be one and the same in a step share their contents."""

    def __init__(self, name: str) -> None:
        self.contents = _Contents(name, [self])

    def unite(self, other: "Container | None") -> None:
        """Merges the contents.

        None stands for a container from an op without a rule. The elements of such a container are
        whole.
        """
        if other is None:
            self.keep_whole()
        elif other.contents is not self.contents:
            own, theirs = self.contents, other.contents
            own.members += theirs.members
            own.written.update(theirs.written)
            own.is_whole |= theirs.is_whole
            for member in theirs.members:
                member.contents = own

    def keep_whole(self) -> None:
        self.contents.is_whole = True

    def write(self, node: Node, fact: Fact) -> None:
        self.contents.written[node] = fact

    @property
    def element(self) -> Fact:
        contents = self.contents
        if not contents.written:
            return Fact(None)
        element = joining_facts.join(list(contents.written.values()), contents.name)
        if contents.is_whole and element.container:
            element.container.keep_whole()
        if contents.is_whole or not isinstance(element.layout, Rows):
            return dataclasses.replace(element, layout=None, is_light=True)
        return element


@dataclasses.dataclass(frozen=True)
class _Use:
    """What an op does with a container, by the numbers of its inputs and outputs."""

    # Whether it makes a container. Otherwise its first input is one.
    is_new: bool = False
    # Whether its first output is the container.
    returns_it: bool = False
    writes: int | None = None
    reads: int | None = None
    # Whether what it writes or reads has a first axis that numbers the elements.
    is_stacked: bool = False
    element_shape: int | None = None


_USES = {
    "TensorArrayV3": _Use(is_new=True, returns_it=True),
    "TensorArrayGradV3": _Use(returns_it=True),
    "TensorArrayWriteV3": _Use(writes=2),
    "TensorArrayReadV3": _Use(reads=0),
    "TensorArrayScatterV3": _Use(writes=2, is_stacked=True),
    "TensorArrayGatherV3": _Use(reads=0, is_stacked=True),
    "StackV2": _Use(is_new=True, returns_it=True),
    "StackPushV2": _Use(writes=1, reads=0),
    "StackPopV2": _Use(reads=0),
    "EmptyTensorList": _Use(is_new=True, returns_it=True, element_shape=0),
    "TensorListReserve": _Use(is_new=True, returns_it=True, element_shape=0),
    "TensorListFromTensor": _Use(
        is_new=True, returns_it=True, writes=0, is_stacked=True, element_shape=1
    ),
    "TensorListScatterV2": _Use(
        is_new=True, returns_it=True, writes=0, is_stacked=True, element_shape=2
    ),
    "TensorListScatterIntoExistingList": _Use(returns_it=True, writes=1, is_stacked=True),
    "TensorListPushBack": _Use(returns_it=True, writes=1),
    "TensorListPopBack": _Use(returns_it=True, reads=1, element_shape=1),
    "TensorListSetItem": _Use(returns_it=True, writes=2),
    "TensorListGetItem": _Use(reads=0, element_shape=2),
    "TensorListStack": _Use(reads=0, is_stacked=True, element_shape=1),
    "TensorListGather": _Use(reads=0, is_stacked=True, element_shape=2),
    "TensorListResize": _Use(returns_it=True),
    "OptionalNone": _Use(is_new=True, returns_it=True),
    "OptionalFromValue": _Use(is_new=True, returns_it=True, writes=0),
    "OptionalGetValue": _Use(reads=0),
    **dict.fromkeys(("TensorArraySizeV3", "TensorArrayCloseV3", "StackCloseV2"), _Use()),
    **dict.fromkeys(("TensorListLength", "TensorListElementShape", "OptionalHasValue"), _Use()),
}
# A gradient adds lists up, and starts from a list of zeros.
_ON_LISTS = ("AddN", "ZerosLike")


def is_container_op(node: Node) -> bool:
    if node.type in _ON_LISTS:
        return node.outputs[0].tensor.dtype == tf.variant
    has_many_parts = node.type.startswith("Optional") and len(node.inputs + node.outputs) > 2
    return node.type in _USES and not has_many_parts


class Containers:
    def __init__(self) -> None:
        self._made: dict[Node, Container] = {}

    def decide(self, op: OpView) -> Decision | None:
        """Decides how the op runs. None if its container comes from an op without a rule."""
        node = op.node
        use = _USES.get(op.type, _Use(returns_it=True))
        container = op.inputs[0].container if op.inputs else None
        if use.is_new:
            container = self._made.setdefault(node, Container(f"held {node.number}"))
        if container is None:
            return None
        if op.type in _ON_LISTS:
            for other in op.inputs[1:]:
                container.unite(other.container)
        if use.writes is not None:
            written = op.inputs[use.writes]
            container.write(node, _unstacked(written) if use.is_stacked else written)
        element = container.element
        rows = element.layout if isinstance(element.layout, Rows) else None
        layout = rows.on_axis(rows.axis + 1) if rows and use.is_stacked else rows

        wanted: list[Wanted] = [None] * len(node.inputs)
        outputs = [Fact(static_dims(tensor)) for tensor in node.outputs]
        if use.returns_it:
            outputs[0] = dataclasses.replace(outputs[0], container=container)
        if use.writes is not None:
            wanted[use.writes] = layout
        if use.element_shape is not None and rows:
            wanted[use.element_shape] = ShapeOfSlice(rows, len(element.dims or ()))
        if use.reads is not None:
            dims = element.dims
            derived = [None, *dims] if use.is_stacked and dims is not None else dims
            outputs[use.reads] = dataclasses.replace(
                element,
                dims=static_dims(node.outputs[use.reads], derived),
                layout=layout,
                elements=None if use.is_stacked else element.elements,
            )
        if rows is None:
            return Decision(tuple(wanted), tuple(outputs))
        is_shape = op.type == "TensorListElementShape"
        return Decision(
            tuple(wanted),
            tuple(outputs),
            is_sliced=True,
            attributes=_without_shapes(node),
            gives_shape_of=ShapeOfSlice(rows, len(element.dims or ())) if is_shape else None,
        )


def _unstacked(fact: Fact) -> Fact:
    rows = fact.layout
    layout = rows.on_axis(rows.axis - 1) if isinstance(rows, Rows) and rows.axis else None
    return Fact(fact.dims and fact.dims[1:], layout, is_light=fact.is_light)


def _without_shapes(node: Node) -> dict[str, tf.compat.v1.AttrValue]:
    unknown = tf.TensorShape(None).as_proto()
    if node.type in ("TensorArrayV3", "TensorArrayGatherV3"):
        return {"element_shape": tf.compat.v1.AttrValue(shape=unknown)}
    if node.type == "OptionalGetValue":
        shapes = tf.compat.v1.AttrValue.ListValue(shape=[unknown])
        return {"output_shapes": tf.compat.v1.AttrValue(list=shapes)}
    return {}
