"""The patterns of the kernels that apply an optimizer's sparse update.

Each matches the ops for resource variables, and those for TensorFlow 1's reference variables.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from estimator_harness.kernels.fusion import Fusion, Input, Match, Patterns, require

_UNUSED = np.zeros((), np.float32)


def _both(*names: str) -> tuple[str, ...]:
    return tuple(f"{prefix}{name}" for name in names for prefix in ("Resource", ""))


_ADDITIONS = ("AddV2", "Add")
# In the order of the kernel's option.
_SCATTERS = ("ScatterAdd", "ScatterSub", "ScatterUpdate")


def _update(
    match: Match,
    kernel: str,
    variables: Sequence[tf.Tensor],
    rows: tuple[tf.Tensor, tf.Tensor],
    settings: Sequence[Input] = (),
    option: int = 0,
) -> Fusion:
    """`rows` are the gradient and its ids."""
    (gradient, ids), shapes = rows, [match.variable_shape(handle) for handle in variables]
    require(len({handle.op for handle in variables}) == len(variables))
    require(all(shape == shapes[0] for shape in shapes))
    # Anything else would broadcast.
    require(ids.shape.rank == 1 and gradient.shape.rank == len(shapes[0]))
    require(all(tf.TensorShape(setting.shape).rank == 0 for setting in settings))
    if variables[0].dtype != tf.resource:
        kernel = f"Ref{kernel}"
    return match.fusion(kernel, variables, [gradient, ids, *settings], option=option)


def _flag(op: tf.Operation, name: str) -> bool:
    attributes = op.node_def.attr
    return name in attributes and attributes[name].b


def _scatter(match: Match) -> Fusion:
    variable, ids, updates = match.root.inputs
    option = _SCATTERS.index(match.root.type.removeprefix("Resource"))
    return _update(match, "Scatter", [variable], (updates, ids), option=option)


def _momentum(match: Match) -> Fusion:
    variable, slot, rate, gradient, ids, momentum = match.root.inputs
    option = _flag(match.root, "use_nesterov") + 2 * ("Keras" in match.root.type)
    return _update(match, "Momentum", [variable, slot], (gradient, ids), [rate, momentum], option)


def _adagrad(match: Match) -> Fusion:
    variable, slot, rate, *epsilon, gradient, ids = match.root.inputs
    require(_flag(match.root, "update_slots"))
    settings = [rate, *(epsilon or [_UNUSED])]
    return _update(match, "Adagrad", [variable, slot], (gradient, ids), settings, len(epsilon))


def _ftrl(match: Match) -> Fusion:
    variable, squares, linear, gradient, ids, rate, l1, l2, *shrinkage, power = match.root.inputs
    require(not _flag(match.root, "multiply_linear_by_lr"))
    # For wider rows, TensorFlow estimates any other power, and its error is then amplified.
    require(math.prod(match.variable_shape(variable)[1:]) == 1 or _first_value(power) == -0.5)
    variables, settings = [variable, squares, linear], [rate, l1, l2, power, *shrinkage, _UNUSED]
    return _update(match, "Ftrl", variables, (gradient, ids), settings[:5], len(shrinkage))


def _first_value(setting: tf.Tensor) -> object:
    """The value of a constant, or the one that a Keras optimizer's variable starts with."""
    while setting.op.type in ("Identity", "ReadVariableOp"):
        setting = setting.op.inputs[0]
    if setting.dtype == tf.resource:
        writes = (op for op in setting.consumers() if op.type == "AssignVariableOp")
        setting = next((op.inputs[1] for op in writes if op.inputs[1].op.type == "Const"), setting)
    return tf.get_static_value(setting) if setting.op.type == "Const" else None


def _adam_step(match: Match, step: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Takes `rate * first / (sqrt(second) + epsilon)` apart."""
    numerator, denominator = match.operands(step, "RealDiv")
    rate, first = match.operands(numerator, "Mul")
    root, epsilon = match.operands(denominator, *_ADDITIONS)
    (second,) = match.operands(root, "Sqrt")
    return rate, epsilon, first, second


def _adam(match: Match) -> Fusion:
    """Adam has no sparse op. It decays each moment, adds the rows, and moves the whole table."""
    variable, step = match.root.inputs
    rate, epsilon, first, second = _adam_step(match, step)
    m, beta1, ids, scaled = _moment(match, first)
    v, beta2, same_ids, scaled_square = _moment(match, second)
    gradient, gain1 = match.operands(scaled, "Mul")
    square, gain2 = match.operands(scaled_square, "Mul")
    require(ids is same_ids and all(x is gradient for x in match.operands(square, "Mul")))
    settings = [rate, epsilon, beta1, beta2, gain1, gain2]
    return _update(match, "Adam", [variable, m, v], (gradient, ids), settings)


def _moment(match: Match, value: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns a moment's variable, its decay, and the ids and the rows that are added to it."""
    add = match.take(value, "ReadVariableOp", "ScatterAdd")
    if add.type == "ReadVariableOp":
        add = _awaited(match, add, "ResourceScatterAdd")
    slot, ids, rows = add.inputs
    assign = _awaited(match, add, "AssignVariableOp", "Assign")
    old, decay = match.operands(assign.inputs[1], "Mul")
    require(match.operands(old, "ReadVariableOp", "Identity")[0] is slot)
    return slot, decay, ids, rows


def _awaited(match: Match, op: tf.Operation, *types: str) -> tf.Operation:
    """The write to its own variable that an op waits for."""
    handle = op.inputs[0]
    before = [first for first in op.control_inputs if first.inputs and first.inputs[0] is handle]
    return match.cover(before, *types)


def _lazy_adam(match: Match) -> Fusion:
    variable, ids, step = match.root.inputs
    source = ids
    while source.op.type in ("Identity", "Reshape"):
        source = source.op.inputs[0]
    require(source.op.type == "Unique" and source.value_index == 0)
    rate, epsilon, first, second = _adam_step(match, step)
    m, beta1, gain1, gradient = _lazy_moment(match, first, ids)
    v, beta2, gain2, square = _lazy_moment(match, second, ids)
    require(match.operands(square, "Square")[0] is gradient)
    settings = [rate, epsilon, beta1, beta2, gain1, gain2]
    return _update(match, "LazyAdam", [variable, m, v], (gradient, ids), settings)


def _lazy_moment(match: Match, value: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Takes `slot[ids] = decay * slot[ids] + gain * new` apart."""
    slot, written_ids, _ = match.cover(value.consumers(), *_both("ScatterUpdate")).inputs
    kept, added = match.operands(value, *_ADDITIONS)
    decay, old = match.operands(kept, "Mul")
    gather = match.take(old, "ResourceGather", "GatherV2")
    table, read_ids, *axis = gather.inputs
    if axis:
        require(match.constant(axis[0]) == 0)
        (table,) = match.operands(table, "Identity")
    require(table is slot and read_ids is ids and written_ids is ids)
    require(gather.get_attr("batch_dims") == 0)
    return slot, decay, *match.operands(added, "Mul")


# By the type of the last op of each.
PATTERNS: Patterns = {
    **dict.fromkeys(_both("ScatterAdd", "ScatterUpdate"), _scatter),
    **dict.fromkeys(
        _both("ScatterSub"),
        lambda match: match.optional(lambda: _lazy_adam(match)) or _scatter(match),
    ),
    **dict.fromkeys(_both("SparseApplyMomentum", "SparseApplyKerasMomentum"), _momentum),
    **dict.fromkeys(_both("SparseApplyAdagrad", "SparseApplyAdagradV2"), _adagrad),
    **dict.fromkeys(_both("SparseApplyFtrl", "SparseApplyFtrlV2"), _ftrl),
    **dict.fromkeys(("AssignSubVariableOp", "AssignSub"), _adam),
}
