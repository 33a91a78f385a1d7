"""Makes a model's random ops a function of the batch's number, so that they can resume.

A stateful random op keeps its position inside its kernel, where no checkpoint reaches it.
Its stateless twin draws from the same distribution, given a key.
"""

import hashlib
import re
from collections.abc import Callable, Iterable

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.graphs import ancestry

_RANDOM = re.compile(
    r"Random(?!.*(Queue|Dataset|SeedGenerator))|Multinomial|TruncatedNormal|CandidateSampler"
    r"|SampleDistortedBoundingBox"
)

_Twin = Callable[[tf.Operation, tf.Tensor], list[tf.Tensor]]


def _twin(name: str, *inputs: str, dtype: str | None = "dtype") -> _Twin:
    def build(op: tf.Operation, key: tf.Tensor) -> list[tf.Tensor]:
        arguments = dict(zip(inputs, op.inputs, strict=True))
        if dtype:
            arguments[dtype] = op.outputs[0].dtype
        return [getattr(tf.raw_ops, name)(seed=key, **arguments)]

    return build


def _shuffle(op: tf.Operation, key: tf.Tensor) -> list[tf.Tensor]:
    return [tf.raw_ops.StatelessShuffle(value=op.inputs[0], key=_u64(key[:1]), **_counter(key))]


def _u64(tensor: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tensor, tf.uint64)


def _counter(key: tf.Tensor) -> dict[str, tf.Tensor | int]:
    # The batch's number is the high half, so that the streams of two batches never overlap.
    return {"counter": _u64(tf.stack([0, key[1]])), "alg": tf.random.Algorithm.PHILOX.value}


def _per_parameter(op: tf.Operation) -> tf.Tensor:
    """The stateful gamma and Poisson ops append their parameter's shape; the twins don't."""
    shape, parameter = op.inputs
    return tf.concat([shape, tf.shape(parameter, out_type=shape.dtype)], 0)


def _gamma(op: tf.Operation, key: tf.Tensor) -> list[tf.Tensor]:
    shape, alpha = _per_parameter(op), op.inputs[1]
    return [tf.raw_ops.StatelessRandomGammaV2(shape=shape, seed=key, alpha=alpha)]


def _poisson(op: tf.Operation, key: tf.Tensor) -> list[tf.Tensor]:
    shape, rate, dtype = _per_parameter(op), op.inputs[1], op.outputs[0].dtype
    return [tf.raw_ops.StatelessRandomPoisson(shape=shape, seed=key, lam=rate, dtype=dtype)]


_TWINS: dict[str, _Twin] = {
    "RandomUniform": _twin("StatelessRandomUniform", "shape"),
    "RandomStandardNormal": _twin("StatelessRandomNormal", "shape"),
    "TruncatedNormal": _twin("StatelessTruncatedNormal", "shape"),
    "RandomUniformInt": _twin("StatelessRandomUniformInt", "shape", "minval", "maxval", dtype=None),
    "Multinomial": _twin("StatelessMultinomial", "logits", "num_samples", dtype="output_dtype"),
    "RandomShuffle": _shuffle,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
}


def is_random(op_type: str) -> bool:
    return bool(_RANDOM.search(op_type)) and internals.is_stateful(op_type)


def key_on_batch(ops: Iterable[tf.Operation], batch: tf.Tensor, rank: int) -> list[str]:
    """Replaces the random ops among `ops`, and returns the types of those that it can't reach."""
    ops = set(ops)
    variables = tf.compat.v1.global_variables() + tf.compat.v1.local_variables()
    # An initialiser runs before there is a batch, and may be an ancestor through its variable.
    initializers = ancestry.ancestors(variable.initializer for variable in variables)
    ops -= initializers
    for op in ancestry.in_order(each for each in ops if each.type in _TWINS):
        if not internals.is_in_v1_loop(op):  # There, each turn would draw the same numbers.
            _replace(op, batch, rank)
            ops.remove(op)
    return sorted(filter(is_random, ancestry.op_types(ops)))


def _replace(op: tf.Operation, batch: tf.Tensor, rank: int) -> None:
    # From the op's seeds, not its name: ops that were given one seed still draw alike.
    identity = repr((op.get_attr("seed"), op.get_attr("seed2"), rank)).encode()
    stream = int.from_bytes(hashlib.sha256(identity).digest()[:8], "little", signed=True)
    with internals.beside(op), tf.control_dependencies(op.control_inputs):
        twins = _TWINS[op.type](op, tf.stack([tf.constant(stream, tf.int64), batch]))
    for old, new in zip(op.outputs, twins, strict=True):
        for consumer in old.consumers():
            for index, tensor in enumerate(list(consumer.inputs)):
                if tensor is old:
                    internals.replace_input(consumer, index, new)
