"""Gives a new run the weights behind `continue_from` or `warm_start`, and records its lineage."""

import os

import numpy as np
import tensorflow as tf

from estimator_harness.carrying import plan as carrying
from estimator_harness.carrying.loading import Loader
from estimator_harness.compat.private import estimators
from estimator_harness.compat.tf_types import Hook, Variable
from estimator_harness.errors import UsageError
from estimator_harness.estimator.checkpointing import continuation, warm_start
from estimator_harness.estimator.checkpointing.warm_start import Source, WarmStart
from estimator_harness.estimator.plan import Plan
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.logs import logger
from estimator_harness.storage import stores

_UNPLACED = (
    "The columns or the label_vocabulary have changed, and it is not known which values of these "
    "variables belong to which column or word: {}. Keep the former ones to carry those over."
)


def hooks_for(plan: Plan, model: ModelGraph, source: Source | None) -> list[Hook]:
    """Call it once the model_fn has returned, for a run that has no checkpoint of its own."""
    config = plan.config
    has_own_settings = estimators.warm_start_settings(plan.estimator) is not None
    if source is None:
        return [WarmStart(None, step=0, has_own_settings=True)] if has_own_settings else []
    name, variables = (
        str(config.continue_from or config.warm_start),
        warm_start.variables_to_start(),
    )
    carried = carrying.make(source.prefix, variables, model.layouts, source.layouts)
    has_unknown_columns = source.layouts is None and not model.layouts.keys().isdisjoint(
        carried.unfit
    )
    advice = warm_start.OLD_VOCABULARY_ADVICE if has_unknown_columns else ""
    if carried.unplaced:
        advice = _UNPLACED.format(warm_start.some(carried.unplaced))
    if config.continue_from:
        _check_can_continue(carried, model, name, advice)
        _warn_of_saved_rates(carried, variables, source)
    else:
        warm_start.check_has_matches(carried, source, name)
        warm_start.report(name, [*carried.whole, *carried.remapped], carried.added + carried.unfit)
        if advice:
            logger.warning("%s", advice)
    model.tables.row_maps = {table: rows for table, (rows, _) in carried.row_maps.items()}
    _record_lineage(plan, carried.lineage(source.prefix, list(model.tables.specs)), source)
    if config.continue_from:
        if not carried.has_changes:  # Estimator restores the checkpoint, as if it were its own.
            return []
        plan.directory.prepare_model_dir(plan.collective.rank, None)
    loader = Loader(carried, source.prefix, variables)
    has_own_settings &= not config.continue_from
    return [WarmStart(loader, step=plan.state.first_step, has_own_settings=has_own_settings)]


def _check_can_continue(
    carried: carrying.CarryPlan, model: ModelGraph, source: str, advice: str
) -> None:
    """Names all that is amiss, where Estimator's restore would fail on the first."""
    savers = [
        model.spec.scaffold.saver,
        *tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS),
    ]
    # A Saver of the model's own may leave variables out, or give them other names.
    if carried.unfit and (carried.has_changes or not any(savers)):
        raise UsageError(
            f"`continue_from` needs every variable of the model, but {source} lacks these, or has "
            f"them with another shape or type: {warm_start.some(carried.unfit)}. Use the model and "
            "optimizer that wrote it, or set warm_start to start at step 0 with the weights that "
            f"match. {advice}".rstrip()
        )


def _warn_of_saved_rates(
    carried: carrying.CarryPlan, variables: list[Variable], source: Source
) -> None:
    """A Keras optimizer keeps its learning rate in a variable, which the checkpoint overrides."""
    for variable in variables:
        if variable.op.name.endswith("learning_rate") and variable.op.name in carried.whole:
            own = tf.get_static_value(variable.initial_value)
            saved = tf.train.load_variable(source.prefix, carried.whole[variable.op.name])
            if own is not None and not np.array_equal(own, saved):
                logger.warning(
                    "%s stays at the source's %s, and not the model's %s, as in stock Estimator. "
                    "To change it, give the optimizer a function that returns the rate.",
                    variable.op.name,
                    saved,
                    own,
                )


def _record_lineage(plan: Plan, variables: dict[str, object], source: Source) -> None:
    config = plan.config
    name = os.path.expanduser(str(config.continue_from or config.warm_start))
    plan.recorder.lineage(
        {
            "key": "continue_from" if config.continue_from else "warm_start",
            "source": name if stores.is_url(name) else os.path.abspath(name),
            "step": continuation.global_step_of(source.prefix),
            **variables,
        }
    )
