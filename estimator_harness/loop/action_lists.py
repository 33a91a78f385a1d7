"""The actions of each kind of run, in the order in which they run when several are due.

The work itself is passed in, so the loop's property tests run these very lists.
"""

from collections.abc import Callable
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.loop import actions, script_actions
from estimator_harness.loop.actions import Action
from estimator_harness.loop.exports import ExportPlan
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.script_actions import StockSaving
from estimator_harness.loop.state import RunState, TrainProgress, Validation


def for_any_run(
    schedule: Schedule,
    *,
    report: Callable[[int, float], None],
    is_pending: Callable[[], bool],
    commit: Callable[[], None],
) -> list[Action]:
    """These come before the actions of a trial or of a script."""
    return [actions.Report(schedule, report), actions.Commit(is_pending, commit)]


def for_a_trial(
    schedule: Schedule,
    config: Config,
    exports: ExportPlan,
    *,
    validate: Callable[[int], dict[str, Any] | None],
    should_prune: Callable[[Validation], bool],
    save: Callable[[RunState], None],
    export: Callable[[str, Validation], None],
    saves_each_validation: bool,
    hours: Callable[[], float],
) -> list[Action]:
    return [
        actions.Validate(schedule, config, exports, validate),
        actions.Prune(schedule, should_prune),
        actions.Checkpoint(schedule, config, exports, save, saves_each_validation, hours),
        actions.Export(exports, export),
    ]


def for_a_script(
    schedule: Schedule,
    config: Config,
    progress: TrainProgress,
    *,
    global_step: Callable[[], int],
    save: Callable[[RunState], None],
    loss_lines: script_actions.LossLines | None,
    stock: StockSaving | None,
) -> list[Action]:
    """`stock` is None where stock Estimator would have no saver hook of its own."""
    first: list[Action] = [loss_lines] if loss_lines else []
    limit = script_actions.Limit(progress, global_step)
    checkpoint = actions.Checkpoint(schedule, config, ExportPlan(), save, False)
    if stock is None:
        return [*first, limit, checkpoint]
    clock = script_actions.Clock(stock.every_secs, schedule, stock.agree)
    return [
        *first,
        script_actions.AfterSave(progress, stock.after_save),
        limit,
        clock,
        script_actions.StockSave(
            progress, global_step, stock.every_steps, clock, stock.before_save, save
        ),
        checkpoint,
    ]
