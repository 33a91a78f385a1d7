"""`tf.contrib.image`."""

import numpy as np
import tensorflow as tf
from probing import cases, error_of, given, unsized
from tensorflow.contrib import image

WARPS = [[1.1, 0.2, -0.6, -0.1, 0.9, 0.3, 0.01, 0.02], [0.8, 0.0, 0.45, 0.3, 1.0, -1.2, 0.0, 0.0]]


@cases(nearest="NEAREST", bilinear="bilinear")
def probe_transforms(interpolation):
    batch = given("images", 2, 4, 5, 2)
    bytes_ = tf.constant(np.arange(60, dtype="uint8").reshape(4, 5, 3) * 4)
    return [
        image.transform(batch, WARPS, interpolation),
        image.transform(tf.stop_gradient(batch[0]), WARPS[0], interpolation, output_shape=[3, 6]),
        image.rotate(unsized(batch, axes=3), [0.4, -1.0], interpolation),
        image.rotate(bytes_, 0.3, interpolation),
        image.translate(batch[0, :, :, 0], [1.3, -0.6], interpolation),
    ]


def probe_matrices():
    turns = image.angles_to_projective_transforms([0.3, 2.0], 4.0, 7.0)
    shifts = image.translations_to_projective_transforms([[1, 2], [-3, 0.5]])
    matrices = image.flat_transforms_to_matrices(WARPS)
    return [
        *(turns, shifts, matrices),
        image.compose_transforms(turns, shifts, WARPS),
        image.matrices_to_flat_transforms(2 * matrices[0]),
        error_of(image.rotate, tf.zeros([3]), 1.0),
    ]
