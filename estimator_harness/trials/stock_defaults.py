"""Fills the config's `auto` keys with what the model's RunConfig, Saver and EvalSpec ask for."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Hook, RunConfig
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.loading.definition import Definition
from estimator_harness.logs import logger
from estimator_harness.loop.exports import ExportPlan

# Stock's default for `keep_checkpoint_every_n_hours`, by which it means never.
_NEVER_HOURS = 10_000


def for_checkpoints(config: Config, run_config: RunConfig, scaffold: Any) -> Config:
    """Call it in the training graph. As in stock, the model's own Saver overrides the RunConfig."""
    most, hours = run_config.keep_checkpoint_max, run_config.keep_checkpoint_every_n_hours
    collected = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS)
    saver = scaffold.saver or next(iter(collected), None)
    if saver is not None:
        most, hours = savers.retention_of(saver)
    return config.with_auto_values(
        checkpoint_every=int(run_config.save_checkpoints_steps or 0) or None,
        checkpoint_every_secs=float(run_config.save_checkpoints_secs or 0) or None,
        keep_latest=int(most or 0) or None,
        keep_every_hours=float(hours) if hours and hours < _NEVER_HOURS else None,
    )


def for_validation(
    config: Config, definition: Definition, exports: ExportPlan, hooks: Sequence[Hook]
) -> Config:
    """Stock validates each checkpoint, unless `throttle_secs` have yet to pass since the last.

    The clock must not decide a result. So a run validates each checkpoint of its step cadence if
    stock would or if anything can act on the result, and otherwise only its last step.
    """
    has_exporters = bool(exports.when_better or exports.after_each_validation)
    has_readers = has_exporters or any(map(stock_hooks.stops_on_predicate, hooks))
    is_auto = "validate_every" in config.auto_keys
    if has_readers or not definition.eval_spec.throttle_secs:
        config = config.with_auto_values(validate_every=config.checkpoint_every)
    if config.validate_every:
        return config
    if any(map(stock_hooks.stops_on_metric, hooks)):
        reader = "A stop_if_* hook"
    elif exports.when_better:
        reader = "A BestExporter"
    else:
        return config
    problem = f"{reader} acts on validations, and only the last step has one."
    if is_auto:
        raise UsageError(
            f"{problem} Stock Estimator would validate by the clock, so that the result would "
            "depend on the machine's speed. Set validate_every in the config, or "
            "save_checkpoints_steps in the RunConfig."
        )
    logger.warning("%s Set validate_every.", problem)
    return config
