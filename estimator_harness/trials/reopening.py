"""Builds the model of an existing run, to evaluate, export or hand out one of its checkpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from estimator_harness import logs, scratch
from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster.collective import OneWorker
from estimator_harness.compat import missing_names
from estimator_harness.compat.patches import temporary_files
from estimator_harness.config.determined import experiment
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.loading import model_source, user_flags
from estimator_harness.storage import checkpoints
from estimator_harness.storage.checkpoints import Checkpoint
from estimator_harness.storage.directory import RunDirectory

if TYPE_CHECKING:
    from estimator_harness.loading.definition import Definition


@contextlib.contextmanager
def reopened(
    directory: RunDirectory,
    model: model_source.Model | None,
    checkpoint: Checkpoint,
    changed: Config | None = None,
) -> Iterator[tuple[Definition, TrialSetup]]:
    """Builds a run's model as one worker, whatever number trained it.

    `changed` takes the place of the run's config.
    """
    with logs.capture(), temporary_files.in_scratch(), missing_names.explained():
        trial_class = _trial_class(directory, model)
        config = (changed or directory.read_config()).replace(workers=1, hosts=None)

        from estimator_harness.trials import rebuild

        setup = TrialSetup(
            config=config,
            collective=OneWorker(),
            run_path=directory.path,
            run_location=directory.location,
            first_step=checkpoint.step,
            opened_checkpoints=directory.read_opened_checkpoints(),
            read_data_keys=set() if changed else None,
        )
        flags = user_flags.as_recorded(directory.read_record().model.flags)
        with flags, scratch.temporary_folder() as model_dir:
            checkpoints.point_tensorflow_at(checkpoint.prefix, model_dir)
            with rebuild.built(trial_class, setup, model_dir) as definition:
                yield definition, setup


def _trial_class(directory: RunDirectory, model: model_source.Model | None) -> Any:
    recorded = directory.read_record().model
    again = "Name it with --model, or load_run(run_dir, model)."
    if model is None and recorded.reference is None:
        raise UsageError(f"The run's trial, {recorded.class_name}, can't be imported. {again}")
    try:
        source = model_source.locate(model or str(recorded.reference))
    except UsageError:
        if model is not None:
            raise
        raise UsageError(f"The run's model, {recorded.reference}, is gone. {again}") from None
    if source.file and (entrypoint := experiment.entrypoint(directory.read_config().determined)):
        model_source.open_context(source.file, entrypoint)
    trial_class = source.load()
    if trial_class.__name__ != recorded.class_name.rpartition(".")[2]:
        raise UsageError(f"The run is of {recorded.class_name}, not of {trial_class.__name__}.")
    return trial_class
