"""The methods of layers, a cell, and the options of datasets."""

import tensorflow as tf
from probing import after, cases, given, normal
from tensorflow.python.eager.context import eager_mode

v1, layers = tf.compat.v1, tf.keras.layers


def probe_a_models_updates_and_losses():
    x = given("x", 4, 2)
    dense = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1", name="dense")
    norm = layers.BatchNormalization(name="norm")
    outputs = norm.apply(dense.apply(x), training=True)
    losses = dense.get_losses_for(None) + dense.get_losses_for(x)
    return outputs, losses, after(1, norm.get_updates_for(None) + norm.get_updates_for(x))


@cases(by_gate=1, fused=2)
def probe_peephole_cell(implementation):
    cell = tf.keras.experimental.PeepholeLSTMCell(3, implementation=implementation, name="cell")
    return cell(given("x", 2, 2), [given("h", 2, 3), given("c", 2, 3)])


@cases(binary=1, three=3)
def probe_predicted_classes(units):
    with eager_mode():
        model = tf.keras.Sequential([layers.Activation("sigmoid", input_shape=[units])])
        logits = normal("logits", 6, units)
        return model.predict_classes(logits), model.predict_proba(logits)


def probe_dataset_options():
    options = tf.data.Options()
    switches = options.experimental_optimization
    switches.autotune, switches.autotune_buffers, switches.autotune_cpu_budget = False, True, 1
    switches.hoist_random_uniform, switches.filter_with_random_uniform_fusion = True, False
    switches.map_vectorization.enabled = True
    dataset = tf.data.Dataset.range(5).with_options(options).map(tf.square).batch(4)
    return v1.data.make_one_shot_iterator(dataset).get_next(), switches.autotune
