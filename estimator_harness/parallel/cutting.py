"""Chooses the axis along which an op with a rule is cut, and works out what it then gives."""

from collections.abc import Hashable

import tensorflow as tf

from estimator_harness.parallel import shape_values
from estimator_harness.parallel.facts import Decision, Fact, NoRule, OpView, static_dims
from estimator_harness.parallel.layouts import Layout, Partial, Rows, ShapeOfSlice, Wanted
from estimator_harness.parallel.rules.signature import UNIT, Signature
from estimator_harness.parallel.sizes import ONE, Dims, Size, product

# A slice's mean is weighted by its share of the rows.
_COMBINED_BY = {"Mean": "Sum", "Sum": "Sum", "Max": "Max", "Min": "Min", "All": "All", "Any": "Any"}


def by_signature(op: OpView, signature: Signature) -> Decision:
    for index, labels in signature.inputs.items():
        dims = op.inputs[index].dims
        if (dims is None and signature.broadcasts) or (dims and len(dims) != len(labels)):
            raise NoRule
    label, rows = _cut(op, signature)
    lengths = _lengths(op, signature, label, rows)
    if rows is None and "keep_dims" in signature.attributes:  # The plain op has another rank.
        raise NoRule
    outputs = []
    for value, own in zip(op.node.outputs, signature.outputs, strict=True):
        derived = None if own is None else [lengths.get(own_label) for own_label in own]
        shape = tf.TensorShape(None) if "keep_dims" in signature.attributes else None
        dims = static_dims(value, shape_values.result_dims(op) or derived, shape=shape)
        layout: Layout = None
        if rows and own is not None and label in own:
            layout = rows.on_axis(own.index(label))
        elif rows and own is not None:
            layout = Partial(rows.partition, _COMBINED_BY[signature.reduction or ""])
        outputs.append(Fact(dims, layout))
    wanted: list[Wanted] = [None] * len(op.inputs)
    if rows is None:
        return Decision(tuple(wanted), tuple(outputs))
    for index, labels in signature.inputs.items():
        if label in labels:
            axis = labels.index(label)
            dims = op.inputs[index].dims
            is_broadcast = signature.broadcasts and dims is not None and dims[axis] == ONE
            wanted[index] = None if is_broadcast else rows.on_axis(axis)
    for index, labels in signature.shapes.items():
        if label in labels:
            wanted[index] = ShapeOfSlice(rows.on_axis(labels.index(label)), len(labels))
    return Decision(tuple(wanted), tuple(outputs), is_sliced=True, attributes=signature.attributes)


def _cut(op: OpView, signature: Signature) -> tuple[Hashable, Rows | None]:
    """Chooses the label to cut along, and how, so as not to gather the costly inputs."""
    outputs = [labels for labels in signature.outputs if labels is not None]
    options = []
    for index, labels in signature.inputs.items():
        rows = op.rows(index)
        if rows is None or (label := labels[rows.axis]) is None or label in signature.uncut:
            continue
        leaves_partial = any(label not in output for output in outputs)
        if signature.reduction or not leaves_partial:
            options.append((op.inputs[index].is_light, leaves_partial, index, label, rows))
    if not options:
        return None, None
    *_, label, rows = min(options, key=lambda option: option[:3])
    # Another partition may turn out to have one row, and to be broadcast against the batch's.
    alike = (layout for *_, other, layout in options if other == label and layout.matches(rows))
    return label, next((layout for layout in alike if layout.partition.source is None), rows)


def _lengths(
    op: OpView, signature: Signature, cut: Hashable, rows: Rows | None
) -> dict[Hashable, Size]:
    """The length of each label's axes, as far as the inputs tell."""
    seen: dict[Hashable, list[Size]] = {}
    for index, labels in signature.inputs.items():
        for label, size in zip(labels, op.inputs[index].dims or (), strict=False):
            seen.setdefault(label, []).append(size)
    lengths: dict[Hashable, Size] = {UNIT: ONE}
    for label, sizes in seen.items():
        if signature.broadcasts:
            sizes = [size for size in sizes if size != ONE] or [ONE]
        if numbers := [size for size in sizes if not size.unknowns]:
            lengths[label] = numbers[0]
        elif rows and label == cut:
            multiples = (size for size in sizes if size.divided_by(rows.partition.rows))
            lengths[label] = next(multiples, sizes[0])
        elif len(set(sizes)) == 1 or not signature.broadcasts:
            lengths[label] = sizes[0]
    lengths.pop(None, None)
    return lengths


def reshape(op: OpView) -> Decision:
    """Keeps rows apart if the axes before them in memory, and those behind, stay on their sides."""
    rows = op.rows(0)
    value = op.node.outputs[0]
    dims = static_dims(value, shape_values.result_dims(op))
    if rows is None or dims is None:
        raise NoRule
    old = op.dims(0)
    before = product(old[: rows.axis]) * rows.outer
    behind = rows.inner * product(old[rows.axis + 1 :])
    counts = [rows.partition.rows, old[rows.axis].divided_by(rows.outer * rows.inner)]
    for axis, length in enumerate(dims):
        outer = before.divided_by(product(dims[:axis]))
        inner = behind.divided_by(product(dims[axis + 1 :]))
        # The tensor's size stays the same, so two of the three factors settle the third.
        for count in filter(None, counts):
            if outer and not inner:
                inner = length.divided_by(outer * count)
            elif inner and not outer:
                outer = length.divided_by(inner * count)
        if outer and inner and outer.factor * inner.factor and _has_a_number(outer, inner):
            result = Rows(axis, rows.partition, outer, inner)
            if length.unknowns and not length.divided_by(rows.partition.rows):
                dims = _with_length(dims, result)
            wanted = rows, ShapeOfSlice(result, len(dims))
            return Decision(wanted, (Fact(dims, result),), is_sliced=True)
    raise NoRule


def _has_a_number(*sizes: Size) -> bool:
    return any(size.number for size in sizes)


def _with_length(dims: Dims, rows: Rows) -> Dims:
    return (*dims[: rows.axis], rows.length, *dims[rows.axis + 1 :])
