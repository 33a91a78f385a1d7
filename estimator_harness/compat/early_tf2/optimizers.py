"""Makes a Keras optimizer the one that had its name until 2.10, where only that one can work.

The classes of `tf.keras.optimizers` were replaced in 2.11, and the former ones are now `legacy`.
Their variables and some of their formulas differ, and a script doesn't say which it means. But the
current ones have never worked in an Estimator's graph. So an optimizer becomes the former one if
it is made or used in such a graph, or gets an argument that only the former one takes. It changes
in place, since the script and its models may already hold it.

It stays the current one where the Estimator's checkpoint has a current one's variables.
"""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.early_tf2 import keras_modules
from estimator_harness.compat.patches import file_events, patching, table
from estimator_harness.compat.private import optimizers
from estimator_harness.compat.tf_types import Estimator, Optimizer
from estimator_harness.errors import UsageError

_NAMES = ("Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Nadam", "RMSprop", "SGD")
_FORMER_ARGUMENTS = {"decay", "lr"}
_COMMON_ARGUMENTS = {"clipnorm", "clipvalue", "global_clipnorm"}
# A subclass that defines one of these was written for the former base class.
_FORMER_HOOKS = {
    "_create_slots",
    "_prepare_local",
    "_resource_apply_dense",
    "_resource_apply_sparse",
}

_CurrentBase = keras_modules.load("optimizers.optimizer").Optimizer
_scalers = keras_modules.load("mixed_precision.loss_scale_optimizer")
_current, _legacy = tf.compat.v2.keras.optimizers, tf.compat.v2.keras.optimizers.legacy
_FORMER_CLASSES = {getattr(_current, name): getattr(_legacy, name) for name in _NAMES}
# The rate of a current optimizer, if it was given as a function. Keras keeps only its first value.
_rate_functions: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
_continues_current = contextvars.ContextVar("continues_current", default=False)


@contextlib.contextmanager
def following_their_use() -> Iterator[None]:
    wrappers: dict[str, patching.Wrapper] = {
        f"{cls.__name__}.__init__": functools.partial(_constructor, cls) for cls in _FORMER_CLASSES
    }
    wrappers["Optimizer.__init_subclass__"] = lambda _: classmethod(_choose_bases)
    wrappers["get_optimizer_instance_v2"] = _for_canned_estimators
    wrappers["Estimator._call_model_fn"] = patching.around(_following_the_checkpoint)
    for name in ("get_updates", "get_gradients"):
        wrappers[f"Optimizer.{name}"] = functools.partial(_former_method, name)
    for name in ("apply_gradients", "minimize"):
        wrappers[f"Optimizer.{name}"] = functools.partial(_shared_method, name)
    with patching.wrapping(table.EARLY_OPTIMIZERS, wrappers):
        yield


def _following_the_checkpoint(stock: Any, estimator: Estimator, args: Any, kwargs: Any) -> Any:
    is_training = args[2:3] == (tf.estimator.ModeKeys.TRAIN,)
    with file_events.uncounted():  # This is not the model_fn's doing.
        prefix = is_training and estimator.latest_checkpoint()
        saved = tf.train.list_variables(prefix) if prefix else []
    names = {name.rpartition("/")[2] for name, _ in saved}
    has_rate = not names.isdisjoint({"learning_rate", "current_learning_rate"})
    token = _continues_current.set("iteration" in names and has_rate)
    try:
        return stock(*args, **kwargs)
    finally:
        _continues_current.reset(token)


def _is_in_plain_graph() -> bool:
    return not (tf.executing_eagerly() or tf.inside_function())


def _constructor(cls: type, construct: Any) -> Callable[..., None]:
    former = _FORMER_CLASSES[cls]
    accepted = _arguments_of(former)

    @functools.wraps(construct)
    def initialize(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        is_former = _FORMER_ARGUMENTS & kwargs.keys() or (
            _is_in_plain_graph() and kwargs.keys() <= accepted
        )
        if is_former and type(self) is cls and not _continues_current.get():
            _construct_as(former, self, *args, **kwargs)
            return
        construct(self, *args, **kwargs)
        rate = args[0] if args else kwargs.get("learning_rate")
        if callable(rate):
            _rate_functions[self] = rate

    return initialize


def _former_method(name: str, _: None) -> Any:
    return lambda self, *args, **kwargs: getattr(as_former(self), name)(*args, **kwargs)


def _shared_method(name: str, current: Any) -> Any:
    @functools.wraps(current)
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not _is_in_plain_graph():
            return current(self, *args, **kwargs)
        if not _obstacle(self):
            return getattr(as_former(self), name)(*args, **kwargs)
        given = inspect.signature(current).bind(self, *args, **kwargs).arguments
        if name == "minimize":  # Keras's own returns no op.
            pairs = self.compute_gradients(given["loss"], given["var_list"], given.get("tape"))
            return self.apply_gradients(pairs)
        pairs = list(given["grads_and_vars"])
        return optimizers.apply_in_order(self, functools.partial(current, self), pairs)

    return method


def _for_canned_estimators(get_instance: Any) -> Any:
    @functools.wraps(get_instance)
    def get_former_instance(opt: Any, learning_rate: Any = None) -> Optimizer:
        return get_instance(as_former(opt() if callable(opt) else opt), learning_rate)

    return get_former_instance


def _choose_bases(cls: Any) -> None:
    if _FORMER_HOOKS & vars(cls).keys() and "update_step" not in vars(cls):
        formers = {**_FORMER_CLASSES, _CurrentBase: _legacy.Optimizer}
        patching.override(cls, __bases__=tuple(formers.get(base, base) for base in cls.__bases__))


def as_former(optimizer: Optimizer) -> Optimizer:
    """Returns its argument, which is then not a current Keras optimizer."""
    if not isinstance(optimizer, _CurrentBase):
        return optimizer
    if obstacle := _obstacle(optimizer):
        raise UsageError(
            f"The script uses its {type(optimizer).__name__} like a Keras optimizer of TensorFlow "
            f"2.10 or earlier, but {obstacle}. Use a class of tf.keras.optimizers.legacy."
        )
    if isinstance(optimizer, _scalers.LossScaleOptimizerV3):
        scale = (optimizer.dynamic, optimizer.initial_scale, optimizer.dynamic_growth_steps)
        inner = as_former(optimizer.inner_optimizer)
        _construct_as(_scalers.LossScaleOptimizer, optimizer, inner, *scale)
        return optimizer
    own_counter, counter = optimizer._variables[0], optimizer.iterations
    with tf.__internal__.eager_context.eager_mode():
        settings = _settings(optimizer)
    _construct_as(_FORMER_CLASSES[_stock_class(optimizer)], optimizer, **settings)
    if counter is not own_counter:
        optimizer.iterations = counter
    return optimizer


def _obstacle(optimizer: Optimizer) -> str | None:
    """Why a current optimizer can't become the former one."""
    if isinstance(optimizer, _scalers.LossScaleOptimizerV3):
        return _obstacle(optimizer.inner_optimizer)
    if _stock_class(optimizer) not in _FORMER_CLASSES:
        return "there was no such class then"
    for name in ("weight_decay", "use_ema", "adaptive_epsilon"):
        if getattr(optimizer, name, None):
            return f"that had no `{name}`"
    if optimizer._variables[0]._in_graph_mode:
        return "it has an argument that only the current one takes"
    if getattr(optimizer, "_built", False):
        return "it has already made its variables as a current one"
    return None


def _stock_class(optimizer: Optimizer) -> type:
    """A managed script's optimizers are of subclasses that the harness has made."""
    cls = type(optimizer)
    return cls.__mro__[1] if "_is_wrapped_by_harness" in vars(cls) else cls


def _arguments_of(former: Any) -> set[str]:
    return {*inspect.signature(former.__init__).parameters, *_COMMON_ARGUMENTS}


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    accepted = _arguments_of(_FORMER_CLASSES[_stock_class(optimizer)])
    settings = {key: value for key, value in optimizer.get_config().items() if key in accepted}
    if isinstance(settings["learning_rate"], dict):
        return {**settings, "learning_rate": optimizer._learning_rate}
    rate = _rate_functions.get(optimizer, float(settings["learning_rate"]))
    return {**settings, "learning_rate": rate}


def _construct_as(cls: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    optimizer.__dict__.clear()
    patching.override(optimizer, __class__=cls)
    try:
        cls.__init__(optimizer, *args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"{cls.__name__} has got arguments of both the current Keras optimizer and that of "
            f"TensorFlow 2.10 ({error}). Replace `lr` and `decay` with `learning_rate`."
        ) from None
