"""The functions that models with their own decoders use too."""

from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


def tile_batch(t: Any, multiplier: Any, name: str | None = None) -> Any:
    """Repeats each row of each tensor in `t`."""

    def tiled(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        rows, times = tf.compat.dimension_value(tensor.shape[0]), tf.get_static_value(multiplier)
        result = tf.gather(tensor, tf.range(tf.shape(tensor)[0] * multiplier) // multiplier)
        result.set_shape([None if None in (rows, times) else rows * times, *tensor.shape[1:]])
        return result

    with tf.name_scope(name or "tile_batch"):
        return tf.nest.map_structure(tiled, t)


def gather_tree(
    step_ids: Any, parent_ids: Any, max_sequence_lengths: Any, end_token: Any, name: Any = None
) -> tf.Tensor:
    """Follows each beam back through its parents. The tensors are [time, batch, beam]."""

    def back(following: Any, step: Any) -> tuple[tf.Tensor, tf.Tensor]:
        (_, beams), (time, ids, parents) = following, step
        is_inside = tf.less(time, max_sequence_lengths)[:, None]
        ids = tf.where(is_inside, tf.gather(ids, beams, batch_dims=1), end_token)
        parents = tf.where(is_inside, tf.gather(parents, beams, batch_dims=1), beams)
        return tf.ensure_shape(ids, beams.shape), tf.ensure_shape(parents, beams.shape)

    with tf.name_scope(name or "GatherTree"):
        step_ids, parent_ids = tf.convert_to_tensor(step_ids), tf.convert_to_tensor(parent_ids)
        times, _, width = tf.unstack(tf.shape(step_ids), 3)
        beams = tf.zeros_like(step_ids[0]) + tf.range(width)
        steps = (tf.range(times), step_ids, parent_ids)
        ids, _ = tf.scan(back, steps, (beams, beams), reverse=True)
        has_ended = tf.cumsum(tf.cast(tf.equal(ids, end_token), tf.int32)) > 0
        return tf.where(has_ended, end_token, ids)


def sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """An average divides by the sum of the weights, and a sum by the count of those not zero."""
    averaged = [
        axis for axis, on in enumerate((average_across_batch, average_across_timesteps)) if on
    ]
    summed = [axis for axis, on in enumerate((sum_over_batch, sum_over_timesteps)) if on]
    if averaged and summed:
        raise ValueError("sequence_loss takes average_across_* or sum_over_*, but not both.")
    with tf.name_scope(name or "sequence_loss"):
        loss_of = softmax_loss_function or v1.nn.sparse_softmax_cross_entropy_with_logits
        rows = tf.reshape(logits, [-1, tf.shape(logits)[2]])
        losses = loss_of(labels=tf.reshape(targets, [-1]), logits=rows)
        losses = tf.reshape(losses, tf.shape(targets)) * weights
        if not (axes := averaged or summed):
            return losses
        counted = weights if averaged else tf.cast(tf.not_equal(weights, 0), losses.dtype)
        return tf.math.divide_no_nan(tf.reduce_sum(losses, axes), tf.reduce_sum(counted, axes))
