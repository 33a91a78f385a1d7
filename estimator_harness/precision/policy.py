"""The precision in force: Keras's global policy, and the loss scale that goes with it."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private.optimizers import ScaleSetting
from estimator_harness.compat.tf_types import SessionConfig
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger

_KERAS_POLICIES = {"float32": "float32", "float16": "mixed_float16", "bfloat16": "mixed_bfloat16"}


@dataclasses.dataclass
class Precision:
    keras_policy: "tf.keras.mixed_precision.Policy | None" = None
    # The policy's loss scale, if the user chose it through us.
    policy_scale: ScaleSetting | None = None
    optimizer_scale: ScaleSetting | None = None
    graph_rewrite: bool = False
    is_in_run: bool = False


# Global, as Keras's own policy is. A run changes a copy.
_current = Precision()


def current() -> Precision:
    return _current


def compute_dtype() -> tf.DType:
    return tf.as_dtype(tf.keras.mixed_precision.global_policy().compute_dtype or tf.float32)


def set_mixed_precision_policy(
    dtype: tf.DType | str, loss_scale: str | float | None = None
) -> None:
    """Makes the Keras layers that are created from now on compute in `dtype`.

    Args:
        dtype: float16, bfloat16 or float32, or the name of one.
        loss_scale: For float16: "dynamic", which None means too, or a fixed number.
    """
    name = dtype.name if isinstance(dtype, tf.DType) else dtype
    if not isinstance(name, str) or name not in _KERAS_POLICIES:
        raise UsageError(f"The precision must be float16, bfloat16 or float32, not {dtype!r}.")
    setting = parse_scale("dynamic" if loss_scale is None else loss_scale)
    if name != "float32" and _current.graph_rewrite:
        raise rewrite_conflict()
    _set_keras_policy(tf.keras.mixed_precision.Policy(_KERAS_POLICIES[name]))
    _current.policy_scale = setting if name == "float16" else None


def parse_scale(loss_scale: Any) -> ScaleSetting:
    if loss_scale == "dynamic":
        return ScaleSetting()
    if isinstance(loss_scale, int | float) and loss_scale is not True and 0 < loss_scale < math.inf:
        return ScaleSetting(is_dynamic=False, initial=float(loss_scale))
    raise UsageError(f"loss_scale must be 'dynamic' or a number above 0, not {loss_scale!r}.")


def rewrite_conflict() -> UsageError:
    return UsageError(
        "The graph rewrite needs a float32 model, but half precision is asked for too. Choose one."
    )


def keep_optimizer_scale(setting: ScaleSetting) -> None:
    policy = _policy_scale()
    if policy not in (None, setting) and _current.optimizer_scale != setting:
        logger.warning("The optimizer keeps its own loss scale (%s), not %s.", setting, policy)
    _current.optimizer_scale = setting


def scale_setting() -> ScaleSetting | None:
    """The loss scale that a wrapped optimizer gets."""
    return None if compute_dtype() == tf.bfloat16 else _current.optimizer_scale or _policy_scale()


def _policy_scale() -> ScaleSetting | None:
    if _current.graph_rewrite:
        return _current.policy_scale
    is_mixed = tf.keras.mixed_precision.global_policy().name == _KERAS_POLICIES["float16"]
    return (_current.policy_scale or ScaleSetting()) if is_mixed else None


def requires_scaling() -> bool:
    """Whether the user has asked us for a loss scale. Keras's own policy alone does not."""
    return bool(scale_setting() and (_current.policy_scale or _current.optimizer_scale))


@contextlib.contextmanager
def applied(precision: Precision) -> Iterator[None]:
    """Puts `precision` in force, lets it take up any changes, and then restores the former."""
    global _current
    mixed = tf.keras.mixed_precision
    former = _current
    former_policy = mixed.global_policy()
    _current = precision
    _set_keras_policy(precision.keras_policy or former_policy)
    try:
        yield
    finally:
        precision.keras_policy = mixed.global_policy()
        _current = former
        _set_keras_policy(former_policy, may_follow_floatx=True)


def _set_keras_policy(policy: Any, *, may_follow_floatx: bool = False) -> None:
    mixed = tf.keras.mixed_precision
    # With TensorFlow 2's behaviour off, Keras has this policy, and refuses to set any.
    if mixed.global_policy().name == "_infer" and policy.name in ("_infer", "float32"):
        return
    is_default = policy.name in ("_infer", tf.keras.backend.floatx())
    mixed.set_global_policy(None if may_follow_floatx and is_default else policy)


@contextlib.contextmanager
def for_run(config: Config) -> Iterator[Precision]:
    precision = dataclasses.replace(_current, keras_policy=None, is_in_run=True)
    with applied(precision):
        if config.precision != "float32":  # The default leaves the model's own choice alone.
            set_mixed_precision_policy(config.precision, config.loss_scale)
        if config.graph_rewrite:
            if compute_dtype() != tf.float32:
                raise rewrite_conflict()
            precision.graph_rewrite = True
            precision.policy_scale = parse_scale(config.loss_scale)
        yield precision


def configure_session(session_config: SessionConfig) -> None:
    if _current.graph_rewrite:
        options = session_config.graph_options.rewrite_options
        options.auto_mixed_precision = options.ON


def warn_if_idle(ops: set[tf.Operation]) -> None:
    """Warns if the precision that was asked for does nothing to the ops that give the loss."""
    if _current.graph_rewrite:
        warn_if_no_gpu()
    dtype = compute_dtype()
    if dtype.size == 2 and not any(output.dtype == dtype for op in ops for output in op.outputs):
        logger.warning(
            "The precision is %s, but no op of the model computes in it. Only tf.keras layers that "
            "are made after it is set, and have no dtype of their own, follow it.",
            dtype.name,
        )


def warn_if_no_gpu() -> None:
    if not tf.config.get_visible_devices("GPU"):
        logger.warning("The graph rewrite changes only ops on a GPU, so here it does nothing.")
