"""Validates one of a run's checkpoints."""

import contextlib

from estimator_harness import logs
from estimator_harness.loading.model_source import Model
from estimator_harness.loop.state import Validation
from estimator_harness.runs.reopening import reopened
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import pinned_checkpoint


def evaluate(directory: RunDirectory, model: Model | None, checkpoint: str | int) -> Validation:
    with (
        logs.capture(),
        pinned_checkpoint(directory, checkpoint) as pinned,
        reopened(directory, model, pinned) as (definition, setup),
    ):
        from estimator_harness.estimator import validation

        with contextlib.closing(validation.Validator(definition, setup)) as validator:
            values = validator.validate(pinned.prefix)
        return Validation(pinned.step, validation.recorded_metrics(values))
