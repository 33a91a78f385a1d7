"""`tf.keras.mixed_precision.experimental`, and the loss scales."""

import tensorflow as tf
from probing import after, cases, given, no_gradients
from tensorflow.keras.mixed_precision import experimental as mixed_precision
from tensorflow.keras.mixed_precision.experimental import Policy

v1 = tf.compat.v1


def described(policy):
    scale = policy.loss_scale and policy.loss_scale.get_config()
    return (
        policy.name,
        policy.compute_dtype,
        policy.variable_dtype,
        policy.should_cast_variables,
        scale,
    )


def probe_policies():
    policies = [
        *map(Policy, ("float32", "float64", "mixed_float16", "mixed_bfloat16")),
        Policy("mixed_float16", loss_scale=128),
        Policy("mixed_float16", loss_scale=None),
    ]
    return [described(each) for each in (*policies, mixed_precision.global_policy())]


@no_gradients
def probe_layers_follow_the_global_policy():
    mixed_precision.set_policy("mixed_float16")
    try:
        outputs = tf.keras.layers.Dense(2)(given("x", 2, 3))
        return outputs, described(mixed_precision.global_policy())
    finally:
        mixed_precision.set_policy(None)


def probe_compile_takes_the_policys_scale():
    mixed_precision.set_policy(Policy("mixed_float16", loss_scale=128))
    try:
        model = tf.keras.Sequential([tf.keras.layers.Activation("relu", input_shape=[2])])
        model.compile("sgd", "mse")
        return model.optimizer.get_scaled_loss(tf.constant(1.0))
    finally:
        mixed_precision.set_policy(None)


@cases(
    fixed=lambda: 128,
    fixed_object=lambda: tf.train.experimental.FixedLossScale(4),
    dynamic=lambda: "dynamic",
    growing=lambda: tf.mixed_precision.experimental.DynamicLossScale(8, increment_period=2),
)
def probe_loss_scale_optimizer(make_scale):
    optimizer = mixed_precision.LossScaleOptimizer(tf.keras.optimizers.Adam(0.1), make_scale())
    optimizer.iterations = v1.train.get_or_create_global_step()
    step = optimizer.get_updates(tf.nn.l2_loss(given("w", 3)), v1.trainable_variables())
    scaled = [optimizer.loss_scale(), optimizer.get_unscaled_gradients([tf.constant(64.0)])]
    return after(3, step), scaled


def probe_the_graph_rewrite():
    names = tf.train.experimental
    optimizer = names.enable_mixed_precision_graph_rewrite(tf.keras.optimizers.SGD(0.1), 16)
    names.disable_mixed_precision_graph_rewrite()
    step = optimizer.get_updates(tf.nn.l2_loss(given("w", 3)), v1.trainable_variables())
    return after(2, step), optimizer.get_scaled_loss(tf.constant(1.0))
