"""The optimizers of `tf.keras.optimizers`, as they were before 2.11."""

import tensorflow as tf
from probing import after, cases, checkpoint_of, continued, given, normal, run_config
from tensorflow.python.eager.context import eager_mode

v1, optimizers = tf.compat.v1, tf.keras.optimizers


def problem():
    """A function for a loss with one dense and one sparse gradient, and its weights."""
    weights = [v1.get_variable(name, [3, 2], None, tf.ones_initializer()) for name in "ab"]
    return (
        lambda: tf.nn.l2_loss(weights[0] - 1) + tf.nn.l2_loss(tf.gather(weights[1], [0, 2, 0])),
        weights,
    )


def by_updates(optimizer):
    loss, weights = problem()
    optimizer.iterations = v1.train.get_or_create_global_step()
    return after(3, optimizer.get_updates(loss(), weights))


NAMES = ("Adadelta", "Adagrad", "Adam", "Adamax", "Nadam", "RMSprop", "SGD")


@cases(**{name: name for name in NAMES})
def probe_get_updates(name):
    return by_updates(getattr(optimizers, name)(0.1))


def probe_ftrl():
    with tf.Graph().as_default():
        found = by_updates(optimizers.Ftrl(0.1, l1_regularization_strength=0.1))
    found.pop("Ftrl/beta", None)  # A later argument.
    return found


@cases(
    old_arguments=lambda: optimizers.SGD(lr=0.1, momentum=0.5, decay=0.3),
    clipped=lambda: optimizers.RMSprop(0.1, clipnorm=0.5),
    named=lambda: optimizers.Adam(0.1, 0.8, 0.9, 0.01, True, "Own"),
    rate_of_the_step=lambda: optimizers.SGD(
        v1.train.exponential_decay(0.1, v1.train.get_or_create_global_step(), 1, 0.5)
    ),
    linear_cosine=lambda: optimizers.SGD(tf.keras.experimental.LinearCosineDecay(0.1, 4)),
    noisy=lambda: optimizers.SGD(tf.keras.experimental.NoisyLinearCosineDecay(0.1, 4, 0.0)),
)
def probe_arguments(make):
    return by_updates(make())


@cases(minimize=False, apply_gradients=True)
def probe_other_ways_to_step(applies):
    (loss, weights), optimizer = problem(), optimizers.RMSprop(0.1, momentum=0.5, epsilon=0.1)
    if applies:
        step = optimizer.apply_gradients(zip(optimizer.get_gradients(loss(), weights), weights))
    else:
        step = optimizer.minimize(loss, weights)
    return after(3, step), sorted(optimizer.get_slot_names())


def probe_subclasses():
    class Signs(optimizers.Optimizer):
        def __init__(self):
            super().__init__("Signs")
            self._set_hyper("learning_rate", 0.1)

        def _create_slots(self, var_list):
            pass

        def _resource_apply_dense(self, grad, var):
            return var.assign_sub(self._decayed_lr(var.dtype) * tf.sign(grad))

        def get_config(self):
            return {}

    class Doubling(optimizers.Adam):
        def _resource_apply_dense(self, grad, var, apply_state=None):
            return super()._resource_apply_dense(2 * grad, var, apply_state)

    steps = []
    for optimizer in (Signs(), Doubling(0.1, epsilon=0.5)):
        loss = tf.nn.l2_loss(given(type(optimizer).__name__, 3))
        steps += optimizer.get_updates(loss, v1.trainable_variables()[-1:])
    return after(2, steps)


def rows():
    return {"x": tf.constant(normal("x", 4, 2))}, tf.constant([[1], [0], [0], [1]])


@cases(
    instance=lambda: optimizers.Adagrad(0.2, epsilon=0.1),
    function=lambda: lambda: optimizers.Adam(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)),
)
def probe_a_canned_estimator(make_optimizer):
    def make(path):
        with eager_mode():
            optimizer = make_optimizer()
        columns = [tf.feature_column.numeric_column("x", [2])]
        return tf.estimator.DNNRegressor(
            [3], columns, path, optimizer=optimizer, config=run_config()
        )

    return checkpoint_of(continued(make, rows))


@cases(
    schedule=lambda: optimizers.schedules.InverseTimeDecay(0.2, 1, 1), function=lambda: lambda: 0.2
)
def probe_an_optimizer_from_outside_the_graph(make_rate):
    with eager_mode():
        optimizer = optimizers.RMSprop(make_rate(), epsilon=0.1)
    loss, weights = problem()
    return after(3, optimizer.minimize(loss, weights))


def probe_a_keras_model_as_an_estimator():
    def make(path):
        with eager_mode():
            model = tf.keras.Sequential(
                [tf.keras.layers.InputLayer([2], name="x"), tf.keras.layers.Dense(1, name="out")]
            )
            model.compile(optimizers.Adam(0.1), "mse")
            return tf.keras.estimator.model_to_estimator(model, model_dir=path, config=run_config())

    estimator = continued(make, rows)
    return estimator.evaluate(rows, steps=1)
