"""Crosses features as `tf.contrib.layers.crossed_column` did.

With a hash key, that is TensorFlow's cross of today. Without one, it used an older way to combine
hashes, whose op is gone. A checkpoint's rows are in the order of that hash, so it is computed here.
"""

from typing import Any

import tensorflow as tf

DEFAULT_HASH_KEY = 0xDECAFCAFFE
# Written as a signed integer of 64 bits.
_MIXER = 0x9E3779B97F4A7800 - 2**64


def cross(features: list[Any], buckets: int, hash_key: int | None) -> tf.SparseTensor:
    if hash_key:
        return tf.sparse.cross_hashed(features, buckets, hash_key)
    # The op took its sparse inputs before its dense ones.
    ordered = sorted(features, key=lambda tensor: not isinstance(tensor, tf.SparseTensor))
    parts = [_hashes(tensor) for tensor in ordered]
    size = parts[0].nrows()
    rows, hashes = tf.range(size), tf.fill([size], tf.constant(DEFAULT_HASH_KEY, tf.int64))
    for part in parts:
        # Each combination so far goes on with each of the values in its row.
        following = tf.gather(part, rows)
        origins = following.value_rowids()
        rows, hashes = tf.gather(rows, origins), tf.gather(hashes, origins)
        shifted = tf.bitwise.left_shift(hashes, 10) + tf.bitwise.right_shift(hashes, 4)
        hashes = tf.bitwise.bitwise_xor(hashes, following.values + _MIXER + shifted)
    # The remainder is that of the same bits as an unsigned number.
    ids = (hashes % buckets + tf.cast(hashes < 0, tf.int64) * (2**64 % buckets)) % buckets
    return tf.RaggedTensor.from_value_rowids(ids, rows, size, validate=False).to_sparse()


def _hashes(feature: Any) -> tf.RaggedTensor:
    """An integer is its own hash."""
    if isinstance(feature, tf.SparseTensor):
        rows, size = feature.indices[:, 0], feature.dense_shape[0]
        ragged = tf.RaggedTensor.from_value_rowids(feature.values, rows, size, validate=False)
    else:
        ragged = tf.RaggedTensor.from_tensor(feature)
    if ragged.dtype != tf.string:
        return tf.cast(ragged, tf.int64)
    return ragged.with_values(tf.bitcast(tf.fingerprint(ragged.values), tf.int64))
