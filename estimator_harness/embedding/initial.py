"""A table's first values, which depend on the seed, its name and the key, and on nothing else."""

import hashlib
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import graph_edits, keras_state
from estimator_harness.embedding.spec import TableSpec
from estimator_harness.graphs import ancestry, random_ops

# An initialiser is asked for this many values at a time, so no worker holds the whole table.
BLOCK_VALUES = 2**22
_POOL_ROWS = 1024


def _seed(spec: TableSpec, run_seed: int) -> int:
    digest = hashlib.sha256(f"{run_seed} {spec.name}".encode()).digest()
    return int.from_bytes(digest[:3], "little") + 1


def initializer_of(spec: TableSpec) -> Any:
    if spec.initializer is None:
        return tf.random_uniform_initializer(-0.05, 0.05)  # As Keras's Embedding has it.
    if isinstance(spec.initializer, np.ndarray):
        return tf.constant_initializer(spec.initializer)
    if callable(spec.initializer):
        return spec.initializer
    return tf.keras.initializers.get(spec.initializer)


def blocks(spec: TableSpec, run_seed: int, rows: int) -> Iterator[tuple[int, np.ndarray[Any, Any]]]:
    """Yields the first values of `rows` rows in blocks, each with the number of its first row."""
    block_rows = min(rows, max(1, BLOCK_VALUES // spec.dimension))
    initializer = initializer_of(spec)
    matrix = np.asarray(getattr(initializer, "value", 0))
    if matrix.ndim == 2:
        if spec.is_dynamic or matrix.shape != (rows, spec.dimension):
            raise spec.error(
                f"can't start from a matrix of the shape {matrix.shape}; see initial_rows"
            )
        for start in range(0, rows, block_rows):
            yield start, matrix[start : start + block_rows]
        return
    seed = _seed(spec, run_seed)
    with tf.Graph().as_default() as graph, keras_state.keras_seeds_from(random.Random(seed)):
        tf.compat.v1.set_random_seed(seed)
        number = tf.compat.v1.placeholder(tf.int64, [])
        block = tf.convert_to_tensor(initializer([block_rows, spec.dimension], dtype=tf.float32))
        block = tf.ensure_shape(block, [block_rows, spec.dimension])
        block *= _fan_correction(initializer, block_rows, rows, spec.dimension)
        _key_on(block, number)
    with tf.compat.v1.Session(graph=graph) as session:
        for index, start in enumerate(range(0, rows, block_rows)):
            yield start, session.run(block, {number: index})[: rows - start]


def _fan_correction(initializer: Any, block_rows: int, rows: int, dimension: int) -> float:
    """Rescales Glorot's initialiser and its like, which have seen a block's rows and not all."""
    more = {"fan_in": 0, "fan_avg": dimension}.get(getattr(initializer, "mode", ""))
    return 1.0 if more is None else math.sqrt((block_rows + more) / (rows + more))


def _key_on(block: tf.Tensor, number: tf.Tensor) -> None:
    """Makes each block draw its own numbers. A seeded initialiser would repeat one block."""
    ops = ancestry.ancestors([block.op])
    for op in ancestry.in_order(ops):
        if op.type == "StatelessRandomGetKeyCounter":
            seed = op.inputs[0]
            graph_edits.replace_input(op, 0, seed + tf.cast(tf.stack([0, number]), seed.dtype))
    random_ops.key_on_batch(dict.fromkeys(random_ops.replaceable(ops), 0), number, None)


class VectorsByKey:
    """First values for a table with no vocabulary: the key picks each from a pool of draws."""

    def __init__(self, spec: TableSpec, run_seed: int) -> None:
        pool = np.concatenate([block for _, block in blocks(spec, run_seed, _POOL_ROWS)])
        self._pool = tf.constant(pool.ravel(), tf.float32)
        self._dimension = spec.dimension
        draws = np.random.default_rng(_seed(spec, run_seed)).integers(2**62, size=spec.dimension)
        self._multipliers = 2 * draws + 1

    def __call__(self, keys: tf.Tensor) -> tf.Tensor:
        text = keys if keys.dtype == tf.string else tf.strings.as_string(keys)
        hashes = tf.strings.to_hash_bucket_fast(text, 2**63 - 1)
        rows = tf.bitwise.right_shift(hashes[:, None] * self._multipliers, 40) % _POOL_ROWS
        return tf.gather(self._pool, rows * self._dimension + np.arange(self._dimension))


def constant_of(tensor: tf.Tensor) -> float | None:
    """The one value that an optimizer's slot starts with, or None if it has no such value."""
    op = tensor.op
    if op.type == "ZerosLike":
        return 0.0
    if op.type in ("Identity", "Cast", "Fill"):
        return constant_of(op.inputs[-1])
    if op.type == "Mul":
        first, second = map(constant_of, op.inputs)
        return None if first is None or second is None else first * second
    if op.type != "Const":
        return None
    proto = op.get_attr("value")  # It stays a proto, since as an array it might take gigabytes.
    values = set(np.frombuffer(proto.tensor_content, np.float32)) | set(proto.float_val)
    return float(sum(values)) if len(values) < 2 else None
