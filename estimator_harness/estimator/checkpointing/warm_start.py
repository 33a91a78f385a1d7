"""Starts a new run from earlier weights, and says which ones were found."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.carrying import blocks
from estimator_harness.carrying.loading import Loader
from estimator_harness.carrying.plan import CarryPlan
from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Coordinator, Session
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger, write_to_file
from estimator_harness.storage import stock_checkpoints, stores
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.scripts.model_dir import ModelDir
from estimator_harness.storage.status import (
    holds_run_or_search,
    pinned_checkpoint,
    run_and_step_of,
    run_in,
)

_MAX_NAMES_ON_SCREEN = 10
OLD_VOCABULARY_ADVICE = (
    "The source has no record of its columns, so rows can't be carried over by their words. If a "
    "vocabulary or a column has changed, give the old ones first: train one step (steps=1) from "
    "the source with the old columns and vocabularies, and then go on from that run."
)


@dataclasses.dataclass(frozen=True)
class Source:
    """The checkpoint that a new run's weights come from."""

    prefix: str
    # What the rows of its variables stand for, if its run has recorded that.
    layouts: blocks.Layouts | None


@contextlib.contextmanager
def find_checkpoint(
    source: str, collective: Collective, key: str = "warm_start"
) -> Iterator[Source]:
    """Finds what a config key names: a run, an Estimator's model_dir, or a checkpoint's prefix."""
    source = os.path.expanduser(source)
    is_in_bucket = stores.needs_working_copy(source)
    is_reachable = is_in_bucket or not stores.is_url(source)
    if is_reachable and (named := run_and_step_of(source)):
        with pinned_checkpoint(*named) as pinned:
            yield Source(pinned.prefix, _layouts_of(named[0]))
        return
    if is_reachable and holds_run_or_search(source):
        while True:  # The run may be saving, and all workers must load the same step.
            run = run_in(source)
            with pinned_checkpoint(run, "latest") as pinned:
                chosen = collective.all_gather_object("warm start", (run.location, pinned.step))
                if len(set(chosen)) == 1:
                    yield Source(pinned.prefix, _layouts_of(run))
                    return
    if is_in_bucket:
        prefix = stock_checkpoints.fetch_latest(source)
    else:
        prefix = tf.train.latest_checkpoint(source) if tf.io.gfile.isdir(source) else source
    if not prefix or not tf.compat.v1.train.checkpoint_exists(prefix):
        raise UsageError(
            f"Config key '{key}' is {source}, where there is no checkpoint. Give a run "
            "directory, an Estimator's model_dir, or a checkpoint's prefix."
        )
    if "://" in prefix:
        yield Source(prefix, None)
        return
    prefix, layouts = os.path.abspath(prefix), None
    with contextlib.suppress(UsageError):  # No run can have a path with a wildcard.
        layouts = _layouts_of(ModelDir(os.path.dirname(prefix)).run)
    yield Source(prefix, layouts)


def _layouts_of(run: RunDirectory) -> blocks.Layouts | None:
    recorded = run.read_layouts()
    return None if recorded is None else blocks.from_json(recorded)


def check_has_matches(plan: CarryPlan, source: Source, name: str) -> None:
    if not (plan.whole or plan.remapped):
        saved = (key for key, _ in tf.train.list_variables(source.prefix))
        raise UsageError(
            f"No variable of the model matches one in {name} by name, shape and type. "
            f"The model has {some(plan.unfit + plan.added)}; the checkpoint has {some(saved)}. "
            "Check warm_start."
        )


def report(source: str, loaded: Iterable[str], missing: Iterable[str]) -> None:
    loaded, missing = set(loaded), set(missing)
    logger.info("Warm start from %s loaded %d variables: %s.", source, len(loaded), some(loaded))
    if missing:
        logger.info("It did not load %d: %s.", len(missing), some(missing))
    write_to_file(f"Loaded: {sorted(loaded)}\nNot loaded: {sorted(missing)}")


def variables_to_start() -> list[Any]:
    step = tf.compat.v1.train.get_global_step()
    return [variable for variable in tf.compat.v1.global_variables() if variable is not step]


class WarmStart(tf.compat.v1.train.SessionRunHook):
    """The first hook of a run that has no checkpoint for Estimator to restore."""

    def __init__(self, loader: Loader | None, *, step: int, has_own_settings: bool) -> None:
        self._loader, self._has_own_settings = loader, has_own_settings
        self._variables = variables_to_start()
        # Estimator applies its own settings after this, by replacing initialisers.
        self._initializers = [variable.initializer for variable in self._variables]
        self._set_step = tf.compat.v1.assign(tf.compat.v1.train.get_global_step(), step)

    def begin(self) -> None:
        if self._has_own_settings:
            pairs = zip(self._variables, self._initializers, strict=True)
            loaded = {savers.saved_name(v) for v, old in pairs if v.initializer is not old}
            missing = set(map(savers.saved_name, self._variables)) - loaded
            report("the Estimator's warm-start settings", loaded, missing)

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        if self._loader:
            self._loader.load(session)
        session.run(self._set_step)


def some(names: Iterable[str]) -> str:
    names = sorted(set(names))
    rest = len(names) - _MAX_NAMES_ON_SCREEN
    return ", ".join(names[:_MAX_NAMES_ON_SCREEN]) + (f" and {rest} more" if rest > 0 else "")
