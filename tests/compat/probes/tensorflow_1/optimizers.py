"""`tf.contrib.opt`, and `clip_gradients_by_norm`."""

import numpy as np
import tensorflow as tf
from probing import Current, after, cases, error_of, new_session
from tensorflow.contrib import estimator, opt

BATCHES = [[0, 1], [2, 0, 0], [2]]


class DecayingDescent(opt.DecoupledWeightDecayExtension, tf.train.GradientDescentOptimizer):
    pass


def gradients(dtype, resource):
    """A dense and a sparse gradient. They don't read the weights, whose decay would race."""
    ids = tf.placeholder(tf.int32, [None])
    slope = tf.cast(tf.stack([ids, 1 - 2 * ids], axis=1), dtype) + 0.5
    dense, table, bias = (
        tf.get_variable(name, shape, dtype, tf.ones_initializer(), use_resource=resource)
        for name, shape in (("dense", [2]), ("table", [4, 2]), ("bias", [2]))
    )
    pairs = [
        (tf.reduce_sum(slope, 0), dense),
        (tf.IndexedSlices(slope, ids, tf.constant([4, 2])), table),
        (tf.reduce_mean(slope, 0), bias),
    ]
    return pairs, lambda step: {ids: BATCHES[step]}


@cases(
    lazy_adam=lambda: opt.LazyAdamOptimizer(0.1),
    nadam=lambda: opt.NadamOptimizer(0.1),
    adamax=lambda: opt.AdaMaxOptimizer(0.1),
    adam_w=lambda: opt.AdamWOptimizer(0.05, 0.1),
    momentum_w=lambda: opt.MomentumWOptimizer(0.05, 0.1, 0.9, use_nesterov=True),
    extended=lambda: opt.extend_with_decoupled_weight_decay(tf.train.AdagradOptimizer)(
        0.05, learning_rate=0.1
    ),
    extension=lambda: DecayingDescent(0.05, learning_rate=0.1),
    averaged=lambda: opt.MovingAverageOptimizer(tf.train.MomentumOptimizer(0.1, 0.9), 0.7),
    clipped=lambda: estimator.clip_gradients_by_norm(tf.train.AdamOptimizer(0.1), 1.0),
)
def probe_steps(make):
    """With reference variables of float32, and resource variables of float64."""
    found = []
    for dtype, resource in ((tf.float32, False), (tf.float64, True)):
        with tf.Graph().as_default():
            pairs, feeds = gradients(dtype, resource)
            step = make().apply_gradients(pairs, tf.train.get_or_create_global_step())
            found.append(after(3, step, feeds))
    return found


@cases(reference=(False, {"skip_list": ["bias"]}), resource=(True, {"use_nesterov": True}))
def probe_lars(case):
    """Its rate changes, which tells whether it is applied before or after the momentum."""
    (pairs, feeds), step = gradients(tf.float32, case[0]), tf.train.get_or_create_global_step()
    rate = tf.placeholder(tf.float32, [])
    optimizer = opt.LARSOptimizer(rate, 0.8, weight_decay=0.1, eeta=0.5, epsilon=0.01, **case[1])
    update = optimizer.apply_gradients(pairs[::2], step)
    return after(3, update, lambda number: {**feeds(number), rate: 0.3 / (1 + number)})


@cases(whole=None, partitioned=tf.fixed_size_partitioner(2))
def probe_swapping_saver(partitioner):
    weight = tf.get_variable("weight", [4], None, tf.ones_initializer(), partitioner=partitioner)
    tf.get_variable("unused", [])
    step = tf.train.get_or_create_global_step()
    optimizer = opt.MovingAverageOptimizer(tf.train.AdagradOptimizer(0.5), 0.6, num_updates=1)
    early = error_of(optimizer.swapping_saver)
    update = optimizer.minimize(tf.nn.l2_loss(weight), step)
    saver = optimizer.swapping_saver()
    with new_session() as session:
        for _ in range(3):
            session.run(update)
        reader = tf.train.load_checkpoint(saver.save(session, str(Current.folder / "saved")))
    saved = {name: np.array(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map()}
    return saved, early, error_of(optimizer.swapping_saver, tf.trainable_variables())
