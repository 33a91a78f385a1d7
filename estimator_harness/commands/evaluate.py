"""Validates one of a run's checkpoints, on its own data or on other data."""

import contextlib
from collections.abc import Sequence
from typing import Any

from estimator_harness import logs
from estimator_harness.config import sources
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError, suggest
from estimator_harness.loading.model_source import Model
from estimator_harness.loop.state import Validation
from estimator_harness.runs.reopening import reopened
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import pinned_checkpoint

_CHANGEABLE = ("data", "validation_steps")


def evaluate(
    directory: RunDirectory,
    model: Model | None,
    checkpoint: str | int,
    assignments: Sequence[str] = (),
) -> Validation:
    """`assignments` change the config for this validation alone."""
    recorded = directory.read_config()
    changes = [sources.parse_assignment(each) for each in assignments]
    changed = _changed(recorded, changes) if changes else None
    with (
        logs.capture(),
        pinned_checkpoint(directory, checkpoint) as pinned,
        reopened(directory, model, pinned, changed) as (definition, setup),
    ):
        from estimator_harness.estimator.validation import recorded_metrics
        from estimator_harness.estimator.validation_sets import ValidationSets

        with contextlib.closing(ValidationSets(definition, setup)) as sets:
            values = sets.validate(pinned.prefix)
        if changed:  # Only now, since a generator may be the first to read a key.
            set_keys = {key for each in changes for key in each.get("data") or ()}
            _check_were_read(set_keys, setup.read_data_keys or set(), recorded.data)
            if changed.validation_steps and not any("validation_steps" in c for c in changes):
                logs.logger.warning(
                    "The run's validation_steps limits this to %d batches. To score the whole "
                    "set, add --set=validation_steps=null.",
                    changed.validation_steps,
                )
        return Validation(pinned.step, recorded_metrics(values))


def _changed(config: Config, changes: Sequence[dict[str, Any]]) -> Config:
    for key in (key for each in changes for key in each if key not in _CHANGEABLE):
        hint = f" Did you mean --set=data.{key}=...?" if key in config.data else ""
        raise UsageError(
            f"evaluate can set only data.KEY and validation_steps, not '{key}': the rest of the "
            f"config is the trained model's.{hint}"
        )
    own = {key: getattr(config, key) for key in _CHANGEABLE}
    return config.replace(**sources.merge([own, *changes]).values)


def _check_were_read(set_keys: set[str], read_keys: set[Any], recorded: dict[Any, Any]) -> None:
    """A misspelt key would score the run's own data, and pass the result off as the new data's."""
    for key in sorted(set_keys - read_keys):
        problem = f"The model has not read data.{key}, so setting it has no effect."
        if key in recorded:
            logs.logger.warning("%s", problem)
            continue
        known = sorted(map(str, read_keys))
        fix = f"It reads: {', '.join(known)}." if known else "Use context.get_data_config() in it."
        raise UsageError(f"{problem}{suggest(key, known)} {fix}")
