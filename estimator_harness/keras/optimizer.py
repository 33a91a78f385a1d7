"""Finishes a model's `compile`: each training graph gets a wrapped copy of its optimizer.

Gradients are taken by the user's own object, while the model is traced. The copy applies them.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.api import keras_compile
from estimator_harness.compat.patches import eager, patching
from estimator_harness.compat.private import op_facts
from estimator_harness.compat.private import optimizers as stock
from estimator_harness.compat.tf_types import Optimizer
from estimator_harness.errors import UsageError
from estimator_harness.gradients import optimizers, shards
from estimator_harness.gradients.gradient_path import Pairs
from estimator_harness.keras import copying
from estimator_harness.keras.tracing import GraphVariables, eagerly
from estimator_harness.logs import logger
from estimator_harness.precision import policy

_Keys = tf.compat.v1.GraphKeys


class CompiledOptimizer:
    def __init__(self, model: Any, *, user_has_wrapped_one: bool) -> None:
        given, optimizer = keras_compile.given_optimizer(model), model.optimizer
        keras_compile.check_optimizer(getattr(optimizer, "optimizer", optimizer))
        layers = [optimizer]
        self._is_inner = stock.is_loss_scale_optimizer(optimizer)
        if self._is_inner:
            _check_scaler(optimizer)
            # Under float16, `compile` adds a default one, which gives way to the policy's scale.
            setting = stock.scale_setting(optimizer)
            is_users = given is optimizer or setting != stock.ScaleSetting()
            if is_users or policy.scale_setting() is None:
                policy.keep_optimizer_scale(setting)
            layers.append(optimizer := optimizer.inner_optimizer)
        if user_has_wrapped_one and not any(map(optimizers.is_wrapped, layers)):
            logger.warning(
                "wrap_optimizer was called, but compile got another, unwrapped optimizer (%s). "
                "That one is wrapped and used; pass the one that you wrapped if you meant it.",
                type(optimizer).__name__,
            )
        _check(optimizer)
        stock.ensure_rate_variable(optimizer)
        self._optimizer = optimizer

    def graph_variables(self, model: Any) -> GraphVariables:
        """The graph's variables for the model, which may also read its optimizer's step or rate."""
        hypers = set(map(id, stock.hyper_variables(self._optimizer)))
        variables = [x for x in _own_variables(self._optimizer) if id(x) not in hypers]
        return GraphVariables(model, step=self._optimizer.iterations, of_optimizer=variables)

    @tf.autograph.experimental.do_not_convert
    def gradients(self, loss: tf.Tensor, sources: list[Any], tape: tf.GradientTape) -> list[Any]:
        """Returns what `minimize` would apply, since a subclass may take gradients its own way."""
        optimizer, graph = self._optimizer, tf.compat.v1.get_default_graph()
        calls = []

        def record(pairs: Any, *args: Any, **kwargs: Any) -> None:
            gradients = {variable.ref(): gradient for gradient, variable in pairs}
            calls.append((gradients, graph.version))

        # A loss-scale optimizer passes over the `minimize` of the one inside it.
        kind = _family(optimizer) if self._is_inner else _unwrapped_class(optimizer)
        with patching.overriding(optimizer, apply_gradients=record):
            kind.minimize(optimizer, loss, sources, tape=tape)
        if [version for _, version in calls] != [graph.version]:
            raise UsageError(
                f"{kind.__name__}.minimize must end with its one call of apply_gradients, since "
                "gradients are taken before that call. Move the rest into apply_gradients."
            )
        gradients, _ = calls[0]
        return [gradients.get(source.ref()) for source in sources]

    def apply(
        self, pairs: Pairs, graph_variables: GraphVariables, *, after: Any, has_tables: bool
    ) -> tf.Operation:
        source = self._optimizer
        if has_tables and _is_plain_sgd(source, pairs):
            source = eagerly(lambda: _legacy_sgd(self._optimizer))
        variables = _GraphVariables(source, graph_variables)
        message = (
            f"{type(source).__name__} uses a tensor or a variable that can't be carried into "
            "Estimator's graph. Keep it in an attribute of the optimizer or of its schedule."
        )
        with (
            copying.graph_copy(source, is_own=_is_keras, convert=variables.of) as optimizer,
            graph_variables.named_as_in_model(),
            eager.elementwise_equality(),
            eager.explaining_captures(message),
        ):
            for member in filter(_is_keras, copying.owned_by(optimizer, _is_keras)):
                stock.reset(member)
            optimizer.iterations = tf.compat.v1.train.get_global_step()
            stock.skip_first_trace(optimizer, source, [variable for _, variable in pairs])
            if _runs_users_updates(optimizer):
                _order_updates(optimizer)
            with tf.control_dependencies([after]):
                train_op = tf.group(optimizers.wrap(optimizer).apply_gradients(pairs))
        variables.save_those_that_change()
        return train_op


class _GraphVariables:
    """What stands in the graph for each eager variable that an optimizer can reach."""

    def __init__(self, optimizer: Optimizer, graph_variables: GraphVariables) -> None:
        self._graph_variables = graph_variables
        family = list(filter(_is_keras, copying.owned_by(optimizer, _is_keras)))
        self._own = set(map(id, _own_variables(optimizer)))
        self._slots = {id(slot) for member in family for slot in stock.slots(member)}
        self._hypers = {id(x) for member in family for x in stock.hyper_variables(member)}
        self._borrowed: list[tf.Variable] = []

    def of(self, variable: tf.Variable) -> Any:
        if variable in self._graph_variables:
            return self._graph_variables.of(variable)
        if id(variable) in self._hypers:
            return eagerly(variable.numpy)  # The copy makes a variable of its own from this.
        if id(variable) in self._slots:
            return copying.DROPPED
        if id(variable) in self._own:
            self._graph_variables.add([variable])
            return self._graph_variables.of(variable)
        copy = tf.compat.v1.Variable(
            eagerly(variable.numpy),
            name="optimizer_state",
            dtype=variable.dtype,
            trainable=False,
            collections=[],
            use_resource=True,
        )
        self._borrowed.append(copy)
        return copy

    def save_those_that_change(self) -> None:
        for variable in self._borrowed:
            users = (op for op in variable.handle.consumers() if op is not variable.initializer)
            written = (tensor for op in users for tensor in op_facts.written_inputs(op))
            is_written = any(tensor is variable.handle for tensor in written)
            key = _Keys.GLOBAL_VARIABLES if is_written else _Keys.LOCAL_VARIABLES
            tf.compat.v1.add_to_collection(key, variable)


def _is_keras(value: object) -> bool:
    return isinstance(value, optimizers.families()[1:])


def _family(optimizer: Optimizer) -> Any:
    return next(kind for kind in optimizers.families() if isinstance(optimizer, kind))


def _unwrapped_class(optimizer: Optimizer) -> Any:
    return type(optimizer).__base__ if optimizers.is_wrapped(optimizer) else type(optimizer)


def _own_variables(optimizer: Optimizer) -> Sequence[tf.Variable]:
    return [x for x in copying.owned_by(optimizer, _is_keras) if isinstance(x, tf.Variable)]


def _overridden(optimizer: Optimizer) -> list[str]:
    """The methods that were set on the object itself."""
    return [name for name in vars(optimizer) if callable(getattr(type(optimizer), name, None))]


def _runs_users_updates(optimizer: Optimizer) -> bool:
    if not isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer):
        return False
    code = [type(optimizer), optimizer.gradient_aggregator, *optimizer.gradient_transformers]
    return bool(_overridden(optimizer)) or not all(map(copying.is_from_library, code))


def _order_updates(optimizer: Optimizer) -> None:
    """Makes all of a legacy optimizer's assignments run, and in order, as `fit` does."""
    base = _unwrapped_class(optimizer)

    def apply_gradients(self: Any, pairs: Pairs) -> tf.Tensor:
        def update() -> tf.Tensor:
            with shards.warning_of_sweeps(self, pairs):
                base.apply_gradients(self, pairs)
            return tf.identity(self.iterations)

        return tf.function(update, autograph=False)()

    kind = type(base)(base.__name__, (base,), {"apply_gradients": apply_gradients})
    patching.override(optimizer, __class__=kind)


def _is_plain_sgd(optimizer: Optimizer, pairs: Pairs) -> bool:
    """Whether the legacy SGD equals this one. The current SGD would sweep a whole table."""
    if _unwrapped_class(optimizer) is not tf.keras.optimizers.SGD or _overridden(optimizer):
        return False
    settings = (optimizer.momentum, optimizer.weight_decay or 0)
    # The legacy one refuses a constraint on a variable whose gradient is sparse.
    return all(isinstance(value, int | float) and not value for value in settings) and not any(
        isinstance(gradient, tf.IndexedSlices) and variable.constraint
        for gradient, variable in pairs
    )


def _legacy_sgd(current: Any) -> Any:
    # Of several, the current one applies only the first.
    limits = {x: getattr(current, x) for x in ("clipnorm", "global_clipnorm", "clipvalue")}
    clipping = [(name, limit) for name, limit in limits.items() if limit and limit > 0][:1]
    schedule, step = stock.schedule_of(current), current.iterations
    # The legacy one would give a schedule the step as a float.
    rate = current.learning_rate.numpy() if schedule is None else lambda: schedule(step)
    return tf.keras.optimizers.legacy.SGD(rate, **dict(clipping))


def _check_scaler(scaler: Any) -> None:
    kinds = (kind for kind in type(scaler).__mro__ if not copying.is_from_library(kind))
    for kind in kinds:
        changed = [x for x, member in vars(kind).items() if callable(member) and "config" not in x]
        if names := sorted(set(changed) - {"__init__"}):
            raise UsageError(
                f"{kind.__name__} overrides {names[0]}, but the harness scales the loss in its "
                "place, so that all workers skip the same steps. Put that code in the inner "
                "optimizer."
            )


def _check(optimizer: Optimizer) -> None:
    if getattr(optimizer, "use_ema", False):
        raise UsageError(
            "use_ema has `fit` swap the weights at its end, which a run that can resume has not. "
            "Turn it off, or keep a tf.train.ExponentialMovingAverage in a model_fn."
        )
    if optimizer.iterations.numpy():
        logger.warning("The optimizer has been used before. Its state is not carried into the run.")
