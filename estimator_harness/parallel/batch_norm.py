"""A fused batch norm in training, as simpler ops, so that its moments can be of the whole batch."""

from collections.abc import Callable, Sequence

import tensorflow as tf

FORWARD = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
BACKWARD = ("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")


def formula_for(op: tf.Operation) -> Callable[..., Sequence[tf.Tensor]] | None:
    if op.type not in (*FORWARD, *BACKWARD) or not op.get_attr("is_training"):
        return None
    # Keras's layer normalization is such an op on one image, with a channel for each row.
    shape = op.inputs[0 if op.type in FORWARD else 1].shape
    if shape.rank and shape[0] == 1:
        return None
    return _forward if op.type in FORWARD else _backward


class _Channels:
    def __init__(self, op: tf.Operation, images: tf.Tensor) -> None:
        layout = op.get_attr("data_format").decode()
        self._rank = len(layout)
        self._axis = layout.index("C")
        self._others = [axis for axis in range(self._rank) if axis != self._axis]
        self.count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(images), self._others)), tf.float32)

    def total(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values, self._others)

    def spread(self, per_channel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(per_channel, [-1] + [1] * (self._rank - 1 - self._axis))


def _forward(
    op: tf.Operation,
    images: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    old_mean: tf.Tensor,
    old_variance: tf.Tensor,
) -> list[tf.Tensor]:
    channels = _Channels(op, images)
    values = tf.cast(images, tf.float32)
    mean = channels.total(values) / channels.count
    centered = values - channels.spread(mean)
    variance = channels.total(tf.square(centered)) / channels.count
    factor = scale * tf.math.rsqrt(variance + op.get_attr("epsilon"))
    normalized = centered * channels.spread(factor) + channels.spread(offset)
    averages = [mean, variance * channels.count / tf.maximum(channels.count - 1, 1)]
    if (weight := op.get_attr("exponential_avg_factor")) != 1:
        olds = old_mean, old_variance
        averages = [
            (1 - weight) * old + weight * new for old, new in zip(olds, averages, strict=True)
        ]
    # The last ones are what the gradient's op gets.
    outputs = [tf.cast(normalized, images.dtype), *averages, mean, variance, tf.zeros([])]
    return [tf.identity(output) for output in outputs[: len(op.outputs)]]


def _backward(
    op: tf.Operation,
    gradient: tf.Tensor,
    images: tf.Tensor,
    scale: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    *_: tf.Tensor,
) -> list[tf.Tensor]:
    channels = _Channels(op, images)
    gradient = tf.cast(gradient, tf.float32)
    centered = tf.cast(images, tf.float32) - channels.spread(mean)
    inverse = tf.math.rsqrt(variance + op.get_attr("epsilon"))
    of_offset = channels.total(gradient)
    of_scale = channels.total(gradient * centered) * inverse
    gradient -= channels.spread(of_offset / channels.count)
    gradient -= centered * channels.spread(of_scale * inverse / channels.count)
    of_images = tf.cast(gradient * channels.spread(scale * inverse), images.dtype)
    return [of_images, of_scale, of_offset, tf.zeros([0]), tf.zeros([0])]
