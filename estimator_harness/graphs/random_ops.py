"""Makes a model's random ops a function of the batch's number, so that they can resume.

A stateful random op keeps its position inside its kernel, where no checkpoint reaches it.
Its stateless equivalent draws from the same distribution, given a key.
"""

import re
from collections.abc import Callable, Iterable

import tensorflow as tf

from estimator_harness.compat.patches import secret_seeds
from estimator_harness.compat.private import graph_edits, op_facts
from estimator_harness.graphs import ancestry
from estimator_harness.graphs.random_streams import derive_seed

_RANDOM = re.compile(
    r"Random(?!.*(Queue|Dataset|SeedGenerator))|Multinomial|TruncatedNormal|CandidateSampler"
    r"|SampleDistortedBoundingBox"
)
_CONTROL_FLOW = ("StatelessCase", "StatelessIf", "StatelessWhile")

_Builder = Callable[..., tf.Tensor]


def _stateless(name: str, *inputs: str, dtype: str | None = "dtype") -> _Builder:
    def build(op: tf.Operation, key: tf.Tensor) -> tf.Tensor:
        arguments = dict(zip(inputs, op.inputs, strict=True))
        if dtype:
            arguments[dtype] = op.outputs[0].dtype
        return getattr(tf.raw_ops, name)(seed=key, **arguments)

    return build


def _shuffle(op: tf.Operation, key: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessShuffle(value=op.inputs[0], key=_as_uint64(key[:1]), **_counter(key))


def _as_uint64(tensor: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tensor, tf.uint64)


def _counter(key: tf.Tensor) -> dict[str, tf.Tensor | int]:
    # The batch's number is the high half, so that the streams of two batches never overlap.
    return {"counter": _as_uint64(tf.stack([0, key[1]])), "alg": tf.random.Algorithm.PHILOX.value}


def _per_parameter(op: tf.Operation) -> tf.Tensor:
    """Appends the parameter's shape, as the stateful gamma and Poisson ops do by themselves."""
    shape, parameter = op.inputs
    return tf.concat([shape, tf.shape(parameter, out_type=shape.dtype)], 0)


def _gamma(op: tf.Operation, key: tf.Tensor) -> tf.Tensor:
    shape = _per_parameter(op)
    alpha = op.inputs[1]
    return tf.raw_ops.StatelessRandomGammaV2(shape=shape, seed=key, alpha=alpha)


def _poisson(op: tf.Operation, key: tf.Tensor) -> tf.Tensor:
    shape = _per_parameter(op)
    dtype = op.outputs[0].dtype
    return tf.raw_ops.StatelessRandomPoisson(shape=shape, seed=key, lam=op.inputs[1], dtype=dtype)


_EQUIVALENTS: dict[str, _Builder] = {
    "RandomUniform": _stateless("StatelessRandomUniform", "shape"),
    "RandomStandardNormal": _stateless("StatelessRandomNormal", "shape"),
    "TruncatedNormal": _stateless("StatelessTruncatedNormal", "shape"),
    "RandomUniformInt": _stateless(
        "StatelessRandomUniformInt", "shape", "minval", "maxval", dtype=None
    ),
    "Multinomial": _stateless(
        "StatelessMultinomial", "logits", "num_samples", dtype="output_dtype"
    ),
    "RandomShuffle": _shuffle,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
}


def is_random(op_type: str) -> bool:
    return bool(_RANDOM.search(op_type)) and op_facts.is_stateful(op_type)


def is_stateless(op_type: str) -> bool:
    """Whether it is a random op that takes its seed as an input."""
    return op_type.startswith("Stateless") and op_type not in _CONTROL_FLOW


def replaceable(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The random ops that have a stateless equivalent."""
    # In a loop, every iteration would draw the same numbers.
    return {op for op in ops if op.type in _EQUIVALENTS and not op_facts.is_in_v1_loop(op)}


def key_on_batch(ranks: dict[tf.Operation, int], batch: tf.Tensor, salt: tf.Tensor | None) -> None:
    """Replaces each op with a stateless one that is keyed on `batch` and the op's rank.

    Feeding `salt` gives other draws for the same batch.
    """

    def key(op: tf.Operation, rank: int) -> tf.Tensor:
        # From the op's seeds, not its name: ops that were given one seed still draw alike.
        identity = op.get_attr("seed"), op.get_attr("seed2"), rank
        # A secret seed goes into both halves of the key.
        if secret_seeds.is_secret(op.get_attr("seed")):
            stream = secret_seeds.constant(derive_seed(*identity))
            offset = secret_seeds.constant(derive_seed(*identity, "offset"))
            position = tf.bitwise.bitwise_xor(batch, offset)
        else:
            stream = tf.constant(derive_seed(*identity), tf.int64)
            position = batch
        if salt is not None:
            stream = tf.bitwise.bitwise_xor(stream, salt)
        return tf.stack([stream, position])

    aliases = {}
    for op in ancestry.in_order(ranks):
        with graph_edits.beside(op), tf.control_dependencies(op.control_inputs):
            new = _EQUIVALENTS[op.type](op, key(op, ranks[op]))
        (old,) = op.outputs
        aliases[old.name] = new
        graph_edits.replace_uses(old, new)
    if aliases:  # A hook that fetches the old tensor must see what the model has used.
        graph_edits.alias_tensors(batch.graph, aliases)
