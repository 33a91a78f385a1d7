"""A run, as Python sees it, and what can be done with its checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator_harness import logs, scratch
from estimator_harness.compat import missing_names, temporary_files
from estimator_harness.config.determined import experiment
from estimator_harness.distributed.collective import OneWorker
from estimator_harness.errors import UsageError
from estimator_harness.runs import checkpoints, files, lock
from estimator_harness.runs.checkpoints import Checkpoint
from estimator_harness.runs.directory import RunDirectory, remove_unfinished_exports
from estimator_harness.runs.progress import Validation
from estimator_harness.runs.status import Status, pinned_checkpoint, run_in, status_of
from estimator_harness.trial import loading, user_flags

if TYPE_CHECKING:
    import tensorflow as tf

    from estimator_harness.trial.definition import Definition
    from estimator_harness.trial.wiring import Wiring


@dataclasses.dataclass(frozen=True)
class Run(Status):
    """The fields of `status --json`, as they stood when the run was loaded."""

    _model: dataclasses.InitVar[loading.Model | None] = None

    def __post_init__(self, _model: loading.Model | None) -> None:
        object.__setattr__(self, "_model", _model)

    @missing_names.explained()
    def estimator(self, checkpoint: str | int = "latest") -> tf.estimator.Estimator:
        """The model's Estimator, with the weights of `best`, `latest` or a kept step.

        Its model_dir is a temporary folder, so nothing that it does changes the run. It keeps
        its weights even if the run goes on and prunes that checkpoint.
        """
        from estimator_harness.compat import estimators
        from estimator_harness.training import rebuild

        directory = run_in(self)
        with contextlib.ExitStack() as stack:
            pinned = stack.enter_context(pinned_checkpoint(directory, checkpoint))
            model_dir = stack.enter_context(scratch.temporary_folder())
            with _opened(directory, vars(self)["_model"], pinned) as (definition, wiring):
                estimator = definition.estimator
                fields = rebuild.run_fields(estimator, wiring, model_dir)
            weakref.finalize(estimator, stack.pop_all().close)
        vars(estimator).update(fields)
        flags = directory.read_record().model.flags
        estimators.call_model_fn_in(estimator, lambda: user_flags.as_recorded(flags))
        checkpoints.point_tensorflow_at(pinned.prefix, model_dir)
        return estimator


def load_run(run_dir: str | os.PathLike[str], model: loading.Model | None = None) -> Run:
    """Reads a run or a search, without TensorFlow. `model` names a MODEL that has moved."""
    return Run(**vars(status_of(run_dir)), _model=model)


def evaluate(
    directory: RunDirectory, model: loading.Model | None, checkpoint: str | int
) -> Validation:
    with (
        logs.capture(),
        pinned_checkpoint(directory, checkpoint) as pinned,
        _opened(directory, model, pinned) as (definition, wiring),
    ):
        from estimator_harness.training import validation

        with contextlib.closing(validation.Validator(definition, wiring)) as validator:
            values = validator.validate(pinned.prefix)
        return Validation(pinned.step, validation.recorded_metrics(values))


def export(
    directory: RunDirectory, model: loading.Model | None, checkpoint: str | int, output: Path
) -> dict[str, Path]:
    if output.exists() and not output.is_dir():
        raise UsageError(f"The output {output} is a file. Choose a folder.")
    with (
        logs.capture(),
        pinned_checkpoint(directory, checkpoint) as pinned,
        _opened(directory, model, pinned) as (definition, wiring),
    ):
        from estimator_harness.serving.exports import Exports

        exports = Exports(definition, wiring.config.seed, output.absolute())
        if not exports.names:
            raise UsageError(
                "The model has nothing to export. Give its trial build_serving_input_receiver_fns."
            )
        last = pinned.progress.last_validation
        validation = Validation(pinned.step, last.metrics if last else {})
        with files.explaining_full_disk(output), _exporting_to(output, exports.names, directory):
            for name in exports.names:
                exports.export(name, validation, pinned.prefix, is_final=True)
        return exports.newest()


def _exporting_to(
    output: Path, names: list[str], directory: RunDirectory
) -> contextlib.AbstractContextManager[None]:
    """Removes what a killed `export` has left, unless it may be another's work in progress."""

    def clean() -> None:
        if not output.resolve().is_relative_to(directory.path.resolve()):
            remove_unfinished_exports(p for name in names for p in (output / name).glob("temp-*"))

    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Can't write to {output}: {error.strerror}.") from None
    return lock.share(output, if_alone=clean)


@contextlib.contextmanager
def _opened(
    directory: RunDirectory, model: loading.Model | None, checkpoint: Checkpoint
) -> Iterator[tuple[Definition, Wiring]]:
    """Builds a run's model as one worker, whatever number trained it."""
    with logs.capture(), temporary_files.in_scratch(), missing_names.explained():
        trial_class = _trial_class(directory, model)
        config = dataclasses.replace(directory.read_config(), workers=1, hosts=None)

        from estimator_harness.training import rebuild
        from estimator_harness.trial.wiring import Wiring

        wiring = Wiring(config, OneWorker(), directory.path, checkpoint.step)
        wiring.opened_checkpoints = directory.read_opened_checkpoints()
        flags = user_flags.as_recorded(directory.read_record().model.flags)
        with flags, scratch.temporary_folder() as model_dir:
            checkpoints.point_tensorflow_at(checkpoint.prefix, model_dir)
            with rebuild.built(trial_class, wiring, model_dir) as definition:
                yield definition, wiring


def _trial_class(directory: RunDirectory, model: loading.Model | None) -> Any:
    recorded = directory.read_record().model
    again = "Name it with --model, or load_run(run_dir, model)."
    if model is None and recorded.reference is None:
        raise UsageError(f"The run's trial, {recorded.class_name}, can't be imported. {again}")
    try:
        source = loading.locate(model or str(recorded.reference))
    except UsageError:
        if model is not None:
            raise
        raise UsageError(f"The run's model, {recorded.reference}, is gone. {again}") from None
    if source.file and (entrypoint := experiment.entrypoint(directory.read_config().determined)):
        loading.open_context(source.file, entrypoint)
    trial_class = source.load()
    if trial_class.__name__ != recorded.class_name.rpartition(".")[2]:
        raise UsageError(f"The run is of {recorded.class_name}, not of {trial_class.__name__}.")
    return trial_class
