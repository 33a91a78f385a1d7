"""Validates one of a run's checkpoints, on its own data or on other data."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from estimator_harness import logs
from estimator_harness.api.watched_data import ALL_KEYS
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
            for path in (path for each in changes for path in _paths(each.get("data"))):
                _check_was_read(path, setup.read_data_keys or set(), recorded.data)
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


def _paths(values: Any) -> Iterator[tuple[str, ...]]:
    """Of the leaves of nested mappings."""
    for key, value in values.items() if isinstance(values, dict) else ():
        yield from ((str(key), *rest) for rest in list(_paths(value)) or [()])


def _check_was_read(path: tuple[str, ...], read_keys: set[Any], recorded: dict[Any, Any]) -> None:
    """A misspelt key would score the run's own data, and pass the result off as the new data's."""
    key, name, known = path[0], ".".join(path), [".".join(each) for each in _paths(recorded)]
    if read_keys.isdisjoint([key, ALL_KEYS]):
        problem = f"The model has not read data.{key}, so setting it has no effect."
        if key not in recorded:
            read = sorted(map(str, read_keys))
            fix = f"It reads: {', '.join(read)}." if read else "It must call get_data_config()."
            raise UsageError(f"{problem}{suggest(key, read)} {fix}")
        logs.logger.warning("%s", problem)
    elif name not in known and name not in read_keys:
        logs.logger.warning(
            "The run's config has no data.%s. If the model does not read it, these metrics are of "
            "the run's own data.%s",
            name,
            suggest(name, known),
        )
