import itertools

import common
import numpy as np
import tensorflow as tf
from dltk.io.abstract_reader import Reader
from dltk.networks.segmentation.unet import residual_unet_3d

VOLUMES = common.draws(12, 4, 4, 4, 1)


def read(file_references, mode, params=None):
    # It must not end: the package lets StopIteration out of a generator, as Python 3.6 allowed.
    for volume in itertools.cycle(VOLUMES[file_references]):
        yield {"features": {"x": volume}, "labels": {"y": np.int32(volume[..., 0] > 0.5)}}


def model_fn(features, labels, mode):
    sizes = {"filters": (2, 4), "strides": ((1, 1, 1), (2, 2, 2))}
    outputs = residual_unet_3d(features["x"], 2, mode=mode, **sizes)
    loss = tf.losses.sparse_softmax_cross_entropy(labels["y"], outputs["logits"])
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train_op = tf.train.AdamOptimizer().minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, outputs, loss, train_op)


reader = Reader(read, {"features": {"x": tf.float32}, "labels": {"y": tf.int32}})
shapes = {"features": {"x": [4, 4, 4, 1]}, "labels": {"y": [4, 4, 4]}}
input_fn, hook = reader.get_inputs(np.arange(12), "train", shapes, batch_size=2)
estimator = tf.estimator.Estimator(model_fn, "out")
estimator.train(input_fn, [hook], max_steps=common.STEPS)
estimator.evaluate(input_fn, steps=2, hooks=[hook])
