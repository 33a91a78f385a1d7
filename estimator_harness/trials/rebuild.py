"""Builds a trial, and gives its Estimator the harness's RunConfig.

The Estimator is rebuilt in place. So it keeps its class, model_fn, params and warm-start
settings, and hooks and exporters that hold it see the run.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from estimator_harness.api.context import TrialContext
from estimator_harness.api.setup import TrialSetup
from estimator_harness.api.trial import EstimatorTrial
from estimator_harness.compat.patches import checkpoint_readers
from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import estimators, keras_state, sessions
from estimator_harness.compat.tf_types import Estimator
from estimator_harness.embedding import graph_tables
from estimator_harness.estimator import seeding, trainer
from estimator_harness.gradients import optimizers
from estimator_harness.loading import definition as definitions
from estimator_harness.logs import logger
from estimator_harness.precision import policy


@contextlib.contextmanager
def built(
    trial_class: type[EstimatorTrial], setup: TrialSetup, model_dir: Path, *, announce: bool = False
) -> Iterator[definitions.Definition]:
    """Yields the checked definition, and on leaving gives the Estimator its own config back."""
    config = setup.config
    trainer.spare_few_cores()
    with (
        trial_class._process_settings(),
        sessions.op_determinism(config.deterministic),
        policy.for_run(config),
        seeding.for_run(config.seed),
        keras_state.fresh_keras_names(),
        optimizers.wrapping_all() if config.auto_wrap else contextlib.nullcontext(),
    ):
        with checkpoint_readers.remembering(setup.opened_checkpoints):
            trial = trial_class(TrialContext(setup))
            estimator = definitions.build_estimator(trial)
        if announce:
            _announce_overrides(estimator, config.seed, model_dir)
        _remove_if_unused(estimator.model_dir)
        own_run_config = estimator.config
        # Before the specs are built, whose hooks may take the model_dir at once.
        with overriding(estimator, **run_fields(estimator, setup, model_dir)):
            definition = definitions.build_rest(trial, estimator, setup)
            yield dataclasses.replace(definition, own_run_config=own_run_config)


def run_fields(estimator: Estimator, setup: TrialSetup, model_dir: Path) -> dict[str, Any]:
    """The attributes that configure an Estimator for a run.

    Its RunConfig keeps the checkpoint cadence, from which a model_fn may build hooks of its own.
    """
    seed = seeding.graph_seed(setup.config.seed, estimator.config)
    run_config = estimators.local_config(
        estimator.config, model_dir=str(model_dir), tf_random_seed=seed
    )
    session_config = trainer.for_this_worker(run_config.session_config)
    precision = policy.current()

    def around(call_model_fn: Callable[[], Any]) -> Any:
        own_tables = None if graph_tables.in_graph() else graph_tables.LoadedTables()
        # An Estimator that has left its run still computes as it did there.
        with (
            contextlib.nullcontext()
            if policy.current() is precision
            else policy.applied(precision),
            checkpoint_readers.remembering(setup.opened_checkpoints),
        ):
            spec = call_model_fn()
            policy.configure_session(session_config)
        return own_tables.finish(spec) if own_tables else spec

    return {
        **estimators.configured_fields(run_config.replace(session_config=session_config)),
        **estimators.around_model_fn(estimator, around),
    }


def _is_temporary(model_dir: str) -> bool:
    """Whether Estimator made the folder up, for want of one from the user."""
    return bool(re.fullmatch(r"tmp\w{8}", os.path.basename(model_dir)))


def _remove_if_unused(model_dir: str) -> None:
    if _is_temporary(model_dir):
        with contextlib.suppress(OSError):  # model_to_estimator keeps the first weights there.
            os.rmdir(model_dir)


def _announce_overrides(estimator: Estimator, seed: int, model_dir: Path) -> None:
    theirs = estimator.config
    if not _is_temporary(theirs.model_dir) and Path(theirs.model_dir).absolute() != model_dir:
        has_weights = os.path.isfile(os.path.join(theirs.model_dir, "checkpoint"))
        hint = (
            " To start from the weights there, set warm_start or continue_from."
            if has_weights
            else ""
        )
        _say(f"model_dir={theirs.model_dir}", f"the run directory is used.{hint}")
    if theirs.tf_random_seed not in (None, seeding.graph_seed(seed, theirs)):
        _say(f"tf_random_seed={theirs.tf_random_seed}", f"the config's seed, {seed}, is used.")
    if theirs.eval_distribute:
        _say("eval_distribute", "validation takes one batch a step.")


def _say(setting: str, instead: str) -> None:
    logger.warning("The Estimator's %s is overridden: %s", setting, instead)
