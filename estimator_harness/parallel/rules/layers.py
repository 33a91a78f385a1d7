"""Rules for the ops of neural layers. `n` labels the batch."""

from estimator_harness.parallel import batch_norm
from estimator_harness.parallel.facts import NoRule, OpView
from estimator_harness.parallel.rules.signature import Rule, Signature, axes

# The labels of a batch of images, and of a batch of volumes.
_IMAGES = "n..."
_VOLUMES = "n...."


def _fixed(equation: str, **fields: object) -> Rule:
    signature = Signature.of(equation, **fields)
    return lambda op: signature


def _channel(op: OpView, rank: int) -> int:
    return 1 if op.attribute("data_format").startswith(b"NC") and rank > 2 else rank - 1


def _bias_add(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    return Signature({0: labels, 1: [_channel(op, len(labels))]}, [labels])


def _bias_gradient(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    return Signature({0: labels}, [[_channel(op, len(labels))]], reduction="Sum")


def _softmax(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    return Signature({0: labels}, [labels], uncut=labels[-1:])


def _pooling(rule: Rule) -> Rule:
    def checked(op: OpView) -> Signature:
        if op.attribute("ksize")[0] != 1 or op.attribute("strides")[0] != 1:
            raise NoRule
        return rule(op)

    return checked


def _batch_norm(op: OpView) -> Signature:
    """In training, this rule cuts only by channels. `batch_norm` writes out the other case."""
    layout = op.attribute("data_format").decode()
    count = len(op.node.outputs)
    if not op.attribute("is_training"):
        if op.type in batch_norm.FORWARD:
            return Signature.of(f"{layout}->{layout}" + ",-" * (count - 1), uncut="C")
        return Signature.of(f"{layout},{layout}->{layout},C,C,-,-", uncut="C", reduction="Sum")
    others = layout.replace("C", "")
    if op.type in batch_norm.BACKWARD:
        return Signature.of(f"{layout},{layout},C,C,C->{layout},C,C,-,-", uncut=others)
    if op.attribute("exponential_avg_factor") != 1:
        raise NoRule
    return Signature.of(f"{layout},C,C->{layout},C,C,C,C" + ",-" * (count - 5), uncut=others)


def _block_lstm_gradient(op: OpView) -> Signature:
    inputs = ["-", "tnx", "nh", "nh", "-", "-", "-", "-", "-", *["tnh"] * 9]
    outputs = ["tnx", "nh", "nh", "..", ".", ".", ".", "."]
    equation = f"{','.join(inputs)}->{','.join(outputs)}"
    return Signature.of(equation, uncut="txh", reduction="Sum")


def _lstm_cell_gradient(op: OpView) -> Signature:
    inputs = ["nx", "nh", "nh", "-", "-", "-", "-", "-", *["nh"] * 8]
    return Signature.of(f"{','.join(inputs)}->nh,n.,.,.,.", uncut="xh", reduction="Sum")


RULES: dict[str, Rule] = {
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_gradient,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "SoftmaxCrossEntropyWithLogits": _fixed("nk,nk->n,nk", uncut="k", broadcasts=True),
    "SparseSoftmaxCrossEntropyWithLogits": _fixed("nk,n->n,nk", uncut="k"),
    "InTopKV2": _fixed("n.,n->n"),
    **dict.fromkeys((*batch_norm.FORWARD, *batch_norm.BACKWARD), _batch_norm),
    **dict.fromkeys(
        (
            *("Conv2D", "DepthwiseConv2dNative", "LRN", "DepthToSpace", "SpaceToDepth"),
            *("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ExtractImagePatches"),
            "ResizeNearestNeighborGrad",
        ),
        _fixed(f"{_IMAGES}->{_IMAGES}"),
    ),
    **dict.fromkeys(
        ("ResizeBilinearGrad", "ResizeBicubicGrad"), _fixed(f"{_IMAGES},{_IMAGES}->{_IMAGES}")
    ),
    "LRNGrad": _fixed(f"{_IMAGES},{_IMAGES},{_IMAGES}->{_IMAGES}"),
    **dict.fromkeys(
        ("Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput"),
        _fixed(f"-,-,{_IMAGES}->{_IMAGES}", shapes={0: ["n", None, None, None]}),
    ),
    **dict.fromkeys(
        ("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter"),
        _fixed(f"{_IMAGES},-,{_IMAGES}->....", reduction="Sum"),
    ),
    "Conv3D": _fixed(f"{_VOLUMES}->{_VOLUMES}"),
    "Conv3DBackpropInputV2": _fixed(f"-,-,{_VOLUMES}->{_VOLUMES}", shapes={0: ["n", *[None] * 4]}),
    "Conv3DBackpropFilterV2": _fixed(f"{_VOLUMES},-,{_VOLUMES}->.....", reduction="Sum"),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pooling(_fixed(f"{_IMAGES}->{_IMAGES}"))),
    **dict.fromkeys(("MaxPool3D", "AvgPool3D"), _pooling(_fixed(f"{_VOLUMES}->{_VOLUMES}"))),
    "MaxPoolGrad": _pooling(_fixed(f"{_IMAGES},{_IMAGES},{_IMAGES}->{_IMAGES}")),
    "MaxPool3DGrad": _pooling(_fixed(f"{_VOLUMES},{_VOLUMES},{_VOLUMES}->{_VOLUMES}")),
    "AvgPoolGrad": _pooling(_fixed(f"-,{_IMAGES}->{_IMAGES}", shapes={0: ["n", None, None, None]})),
    "AvgPool3DGrad": _pooling(_fixed(f"-,{_VOLUMES}->{_VOLUMES}", shapes={0: ["n", *[None] * 4]})),
    "LSTMBlockCell": _fixed("nx,nh,nh->" + ",".join(["nh"] * 7), uncut="xh"),
    "LSTMBlockCellGrad": _lstm_cell_gradient,
    **dict.fromkeys(
        ("BlockLSTM", "BlockLSTMV2"), _fixed("-,tnx,nh,nh->" + ",".join(["tnh"] * 7), uncut="txh")
    ),
    **dict.fromkeys(("BlockLSTMGrad", "BlockLSTMGradV2"), _block_lstm_gradient),
    "GRUBlockCell": _fixed("nx,nh->nh,nh,nh,nh", uncut="xh"),
    "GRUBlockCellGrad": _fixed("nx,nh,-,-,-,-,nh,nh,nh,nh->nx,nh,nh,n.", uncut="xh"),
}
