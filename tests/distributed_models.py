"""A model and its data for the tests of strategies and clusters."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
ROWS = 60
_RANDOM = np.random.RandomState(0)
X, IDS = _RANDOM.randn(ROWS, 3).astype("f"), _RANDOM.randint(0, 7, ROWS)
Y = (X.sum(1) + IDS / 3).astype("f")


def batches(shards=1, shard=0, *, size=4, rows=ROWS):
    features = {"x": X[:rows], "id": IDS[:rows], "row": np.arange(rows)}
    dataset = tf.data.Dataset.from_tensor_slices((features, Y[:rows]))
    return dataset.shard(shards, shard).batch(size)


def model_fn(features, labels, mode, params, config):
    """It has an embedding, batch norm, a schedule, and a trace of the rows that it has seen."""
    is_training = mode == tf.estimator.ModeKeys.TRAIN
    first = v1.constant_initializer(0.1)
    slices = config.num_ps_replicas or params.get("slices")
    partitioner = v1.fixed_size_partitioner(1 + slices) if slices else None
    table = v1.get_variable("table", [7, 2], initializer=first, partitioner=partitioner)
    hidden = tf.concat([features["x"], tf.nn.embedding_lookup(table, features["id"])], 1)
    seeded_by_the_graph = v1.glorot_uniform_initializer()
    hidden = v1.layers.dense(hidden, 4, tf.tanh, kernel_initializer=seeded_by_the_graph)
    hidden = v1.layers.batch_normalization(hidden, momentum=0.8, training=is_training)
    if is_training and params.get("dropout"):
        hidden = tf.nn.dropout(hidden, 0.3)
    # As canned Estimators do. Its count is summed over the workers inside a branch.
    v1.summary.scalar("zeros", tf.nn.zero_fraction(hidden))
    if params.get("gather"):
        everyone = (
            tf.distribute.get_replica_context().all_gather(hidden, 0) if is_training else hidden
        )
        hidden += tf.reduce_max(everyone, 0)
    guess = v1.layers.dense(hidden, 1, kernel_initializer=first)[:, 0]
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, guess)
    reduction = params.get("reduction", v1.losses.Reduction.SUM_OVER_BATCH_SIZE)
    loss = v1.losses.mean_squared_error(labels, guess, reduction=reduction)
    if not is_training:
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    trace = v1.get_variable("trace", [ROWS], initializer=v1.zeros_initializer())
    traced = loss - 0.01 * tf.reduce_sum(tf.gather(trace, features["row"]))
    step = v1.train.get_global_step()
    optimizer = v1.train.MomentumOptimizer(v1.train.exponential_decay(0.02, step, 5, 0.5), 0.9)
    with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
        train_op = optimizer.minimize(traced, step)
    if "parts" in features:  # For a reference: the batch stands for that many tasks' batches.
        with tf.control_dependencies([train_op]):
            train_op = step.assign_add(features["parts"] - 1, read_value=False)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def estimator(folder, strategy=None, *, params=None, model=model_fn, seed=3, **settings):
    config = tf.estimator.RunConfig(
        tf_random_seed=seed,
        train_distribute=strategy,
        session_config=v1.ConfigProto(device_count={"CPU": 3}, allow_soft_placement=True),
        **settings,
    )
    return tf.estimator.Estimator(model, folder and str(folder), config, params)


def cpus(count):
    # Only sessions have these devices, and a strategy also makes eager tensors on them.
    tf.config.set_soft_device_placement(True)
    return [f"/cpu:{number}" for number in range(count)]


def joined(inputs):
    """What one worker would read for tasks with these inputs, which may end at different steps."""
    with tf.Graph().as_default(), v1.Session() as session:
        read = []
        for make in inputs:
            batch, own = v1.data.make_one_shot_iterator(make()).get_next(), []
            while True:
                try:
                    own.append(session.run(batch))
                except tf.errors.OutOfRangeError:
                    break
            read.append(own)
    steps = []
    for step in range(max(map(len, read))):
        parts = [own[step] for own in read if step < len(own)]
        features, labels = tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
        steps.append(({**features, "parts": np.int64(len(parts))}, labels))
    spec = tf.nest.map_structure(
        lambda array: tf.TensorSpec([None, *array.shape[1:]][: array.ndim], array.dtype), steps[0]
    )
    return lambda: tf.data.Dataset.from_generator(lambda: iter(steps), output_signature=spec)
