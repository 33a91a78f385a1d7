"""Rules for elementwise ops, reductions and products."""

from collections.abc import Hashable

import tensorflow as tf

from estimator_harness.parallel.facts import NoRule, OpView
from estimator_harness.parallel.rules.signature import UNIT, Rule, Signature, axes, blanked, without
from estimator_harness.parallel.sizes import ONE

_ELEMENTWISE = """
    Identity Snapshot StopGradient PreventGradient DeepCopy CheckNumerics CheckNumericsV2 Cast
    ZerosLike Neg Abs Sign Square Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Floor Ceil Round
    Rint Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Erfinv Ndtri Lgamma
    Digamma Sigmoid Softplus Softsign Relu Relu6 LeakyRelu Elu Selu IsNan IsInf IsFinite
    LogicalNot Invert Bucketize Real Imag Conj ComplexAbs Angle
    SqrtGrad RsqrtGrad ReciprocalGrad InvGrad TanhGrad SigmoidGrad SoftplusGrad SoftsignGrad
    ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad AddN
    AsString StringToNumber StringToHashBucket StringToHashBucketFast StringToHashBucketStrong
    StringLength StringLower StringUpper StringStrip StaticRegexReplace StaticRegexFullMatch
""".split()  # noqa: SIM905
_BROADCASTING = """
    Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod TruncateDiv TruncateMod Mod
    Pow Maximum Minimum SquaredDifference Atan2 Xlogy Xlog1py Xdivy Igamma Igammac Polygamma
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr Complex
    BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift SelectV2 ClipByValue StringJoin
""".split()  # noqa: SIM905


def _elementwise(op: OpView) -> Signature:
    """The rule for an op whose inputs all have one shape."""
    rank = next((len(fact.dims) for fact in op.inputs if fact.dims is not None), None)
    if rank is None:
        raise NoRule
    return Signature(dict.fromkeys(range(len(op.inputs)), axes(rank)), [axes(rank)])


def _broadcasting(op: OpView) -> Signature:
    if op.type in ("Equal", "NotEqual") and not op.attribute("incompatible_shape_error"):
        # With two shapes that don't fit, these give one scalar.
        first, second = op.dims(0), op.dims(1)
        if first and second and first != second:
            raise NoRule
    ranks = [op.rank(index) for index in range(len(op.inputs))]
    labels = axes(max(ranks))
    inputs = {index: labels[len(labels) - rank :] for index, rank in enumerate(ranks)}
    return Signature(inputs, [labels], broadcasts=True)


def _with_shape_attribute(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    unknown = tf.TensorShape([None] * len(labels)).as_proto()
    attributes = {"shape": tf.compat.v1.AttrValue(shape=unknown)}
    return Signature({0: labels}, [labels], attributes=attributes)


def _select(op: OpView) -> Signature:
    """The rule for Select, whose condition may be a scalar, or have one value for each row."""
    labels = axes(op.rank(1 if op.inputs[1].dims is not None else 2))
    return Signature({0: labels[: op.rank(0)], 1: labels, 2: labels}, [labels])


def _table_lookup(op: OpView) -> Signature:
    table = op.node.inputs[0].node
    if table.type != "HashTableV2" or op.rank(2):  # Others may hold vectors, or change.
        raise NoRule
    return Signature({1: axes(op.rank(1))}, [axes(op.rank(1))])


def _reduction(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    if op.type == "Sum" and op.node.inputs[1].node.type == "BroadcastGradientArgs":
        return _gradient_of_broadcast(op)
    reduced = {axis % max(len(labels), 1) for axis in op.ints(1)}
    keeps_dims = op.attribute("keep_dims")
    output = blanked(labels, reduced, UNIT) if keeps_dims else without(labels, reduced)
    is_exact = op.type != "Mean" or op.node.outputs[0].tensor.dtype.is_floating
    combines = op.type not in ("Prod", "EuclideanNorm") and is_exact
    return Signature({0: labels}, [output], reduction=op.type if combines else None)


def _gradient_of_broadcast(op: OpView) -> Signature:
    """A sum over axes that only the step knows, which a Reshape then gives the operand's shape."""
    arguments, operand = op.source(1)
    consumers = op.node.outputs[0].tensor.consumers()
    if any(consumer.type != "Reshape" for consumer in consumers):
        raise NoRule
    dims, target = op.dims(0), arguments.sizes(operand)
    # A product of matrices broadcasts only the axes before theirs.
    rank = max(len(arguments.sizes(0)), len(arguments.sizes(1)))
    if rank > len(dims):
        raise NoRule
    target = (ONE,) * (rank - len(target)) + target + dims[rank:]
    kept = [
        size != ONE and (size == length or not size.unknowns or size in op.row_lengths)
        for size, length in zip(target, dims, strict=True)
    ]
    unsure = [axis for axis, size in enumerate(target) if size != ONE and not kept[axis]]
    summed = [axis for axis, size in enumerate(target) if size == ONE]
    labels = blanked(axes(len(dims)), unsure)
    return Signature(
        {0: labels},
        [blanked(labels, summed, UNIT)],
        reduction="Sum",
        attributes={"keep_dims": tf.compat.v1.AttrValue(b=True)},
    )


def _along_an_axis(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    return Signature({0: labels}, [labels], uncut=[op.axis(1, len(labels))])


def _arg_extreme(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    return Signature({0: labels}, [without(labels, [op.axis(1, len(labels))])])


def _top_k(op: OpView) -> Signature:
    labels = [*axes(op.rank(0) - 1), None]
    return Signature({0: labels}, [labels, labels])


def _matmul(op: OpView) -> Signature:
    left = "ki" if op.attribute("transpose_a") else "ik"
    right = "jk" if op.attribute("transpose_b") else "kj"
    return Signature.of(f"{left},{right}->ij", reduction="Sum")


def _batch_matmul(op: OpView) -> Signature:
    left = op.rank(0) - 2
    right = op.rank(1) - 2
    batch = axes(max(left, right))
    inputs = {
        0: [*batch[len(batch) - left :], *("ki" if op.attribute("adj_x") else "ik")],
        1: [*batch[len(batch) - right :], *("jk" if op.attribute("adj_y") else "kj")],
    }
    return Signature(inputs, [[*batch, "i", "j"]], reduction="Sum", broadcasts=True)


def _einsum(op: OpView) -> Signature:
    terms, output = op.attribute("equation").decode().split("->")
    widths = [
        op.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms.split(","))
    ]
    batch = axes(max(widths))

    def labels(term: str, width: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        found = [*before, *(batch[len(batch) - width :] if dots else ()), *after]
        if len(set(found)) < len(found):  # A diagonal.
            raise NoRule
        return found

    inputs = dict(enumerate(map(labels, terms.split(","), widths)))
    return Signature(inputs, [labels(output, len(batch))], reduction="Sum", broadcasts=True)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_BROADCASTING, _broadcasting),
    **dict.fromkeys(("EnsureShape", "PlaceholderWithDefault"), _with_shape_attribute),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "All", "Any"), _reduction),
    **dict.fromkeys(("Prod", "EuclideanNorm"), _reduction),
    **dict.fromkeys(("Cumsum", "Cumprod", "CumulativeLogsumexp"), _along_an_axis),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _batch_matmul),
    "L2Loss": lambda op: Signature({0: axes(op.rank(0))}, [[]], reduction="Sum"),
    "Select": _select,
    "LookupTableFindV2": _table_lookup,
    "TopKV2": _top_k,
    "MatMul": _matmul,
    "Einsum": _einsum,
}
