"""The projective transforms of `tf.contrib.image`.

A transform is the first eight numbers of a 3 x 3 matrix whose ninth is 1. The matrix takes a point
of the output to the point of the input that is read for it.
"""

import functools
from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """`images` is HW, HWC or NHWC. Points outside the input are zero."""
    with v1.name_scope(name, "transform"):
        images = tf.convert_to_tensor(images)
        batch = _as_batch(images)
        if output_shape is None:
            output_shape = batch.shape[1:3]
            if not output_shape.is_fully_defined():
                output_shape = tf.shape(batch)[1:3]
        result = tf.raw_ops.ImageProjectiveTransformV2(
            images=batch,
            transforms=_rows(transforms, 8),
            output_shape=tf.convert_to_tensor(output_shape, tf.int32),
            interpolation=interpolation.upper(),
        )
        if images.shape.rank == 2:
            return result[0, :, :, 0]
        return result[0] if images.shape.rank == 3 else result


def rotate(
    images: Any, angles: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    """Turns counterclockwise about the centre, by angles in radians."""
    with v1.name_scope(name, "rotate"):
        size = tf.cast(tf.shape(_as_batch(tf.convert_to_tensor(images))), tf.float32)
        turns = angles_to_projective_transforms(angles, size[1], size[2])
        return transform(images, turns, interpolation)


def translate(
    images: Any, translations: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    with v1.name_scope(name, "translate"):
        return transform(images, translations_to_projective_transforms(translations), interpolation)


def angles_to_projective_transforms(
    angles: Any, image_height: Any, image_width: Any, name: str | None = None
) -> tf.Tensor:
    with v1.name_scope(name, "angles_to_projective_transforms"):
        angles = tf.convert_to_tensor(angles, tf.float32)
        if angles.shape.rank not in (0, 1):
            raise TypeError(f"`angles` must be a number or a vector, but is {angles.shape}.")
        angles = tf.reshape(angles, [-1])
        cos, sin, zero = tf.cos(angles), tf.sin(angles), tf.zeros_like(angles)
        right, bottom = image_width - 1, image_height - 1
        # The offsets keep the centre where it is.
        x = (right - (cos * right - sin * bottom)) / 2
        y = (bottom - (sin * right + cos * bottom)) / 2
        return tf.stack([cos, -sin, x, sin, cos, y, zero, zero], axis=1)


def translations_to_projective_transforms(translations: Any, name: str | None = None) -> tf.Tensor:
    with v1.name_scope(name, "translations_to_projective_transforms"):
        x, y = tf.unstack(_rows(translations, 2), 2, axis=1)
        one, zero = tf.ones_like(x), tf.zeros_like(x)
        return tf.stack([one, zero, -x, zero, one, -y, zero, zero], axis=1)


def compose_transforms(*transforms: Any) -> tf.Tensor:
    matrices = map(flat_transforms_to_matrices, transforms)
    return matrices_to_flat_transforms(functools.reduce(tf.matmul, matrices))


def flat_transforms_to_matrices(transforms: Any) -> tf.Tensor:
    rows = _rows(transforms, 8)
    return tf.reshape(tf.pad(rows, [[0, 0], [0, 1]], constant_values=1), [-1, 3, 3])


def matrices_to_flat_transforms(transform_matrices: Any) -> tf.Tensor:
    rows = tf.reshape(transform_matrices, [-1, 9])
    return rows[:, :8] / rows[:, 8:]


def _as_batch(images: tf.Tensor) -> tf.Tensor:
    if images.shape.rank not in (2, 3, 4):
        raise TypeError(f"Images must have 2, 3 or 4 axes, but have the shape {images.shape}.")
    if images.shape.rank == 2:
        return images[None, :, :, None]
    return images[None] if images.shape.rank == 3 else images


def _rows(values: Any, width: int) -> tf.Tensor:
    values = tf.convert_to_tensor(values, tf.float32)
    if values.shape.rank not in (1, 2) or not values.shape[-1:].is_compatible_with([width]):
        raise TypeError(
            f"Expected {width} numbers, or a row of them for each image: {values.shape}."
        )
    return values[None] if values.shape.rank == 1 else values
