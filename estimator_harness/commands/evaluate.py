"""Validates one of a run's checkpoints, on its own data or on other data."""

import contextlib
import copy
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from estimator_harness import logs
from estimator_harness.api.watched_data import KeyPath, Use
from estimator_harness.config import sources
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError, suggest
from estimator_harness.loading.model_source import Model
from estimator_harness.loop.state import Validation
from estimator_harness.storage.checkpoints import Checkpoint
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import pinned_checkpoint
from estimator_harness.trials.reopening import reopened

_CHANGEABLE = ("data", "validation_steps")
_ABSENT = object()

_Uses = set[tuple[KeyPath, Use]]


def evaluate(
    directory: RunDirectory,
    model: Model | None,
    checkpoint: str | int,
    assignments: Sequence[str] = (),
) -> Validation:
    """`assignments` change the config for this validation alone."""
    recorded = directory.read_config()
    changes = [sources.parse_assignment(assignment) for assignment in assignments]
    changed = _changed(recorded, changes) if changes else None
    with logs.capture(), pinned_checkpoint(directory, checkpoint) as pinned:
        metrics, uses = _validate(directory, model, pinned, changed)
        if changed is None:
            return Validation(pinned.step, metrics)

        def gives_same_metrics(other: Config) -> bool:
            try:
                other_metrics, _ = _validate(directory, model, pinned, other)
            except Exception:  # As when the run's own data is gone. So the key does matter.
                return False
            return json.dumps(other_metrics) == json.dumps(metrics)  # In which NaN equals NaN.

        # Only now, since a generator may be the first to read a key.
        for path in _leaves(changed.data):
            if any(_value_at(change.get("data"), path) is not _ABSENT for change in changes):
                _check_has_effect(path, uses, recorded, changed, gives_same_metrics)
        if changed.validation_steps and not any("validation_steps" in change for change in changes):
            logs.logger.warning(
                "The run's validation_steps limits this to %d batches. To score the whole "
                "set, add --set=validation_steps=null.",
                changed.validation_steps,
            )
        return Validation(pinned.step, metrics)


def _validate(
    directory: RunDirectory, model: Model | None, checkpoint: Checkpoint, changed: Config | None
) -> tuple[dict[str, Any], _Uses]:
    """Returns the metrics, and how the model has used the keys of a changed config's `data`."""
    with reopened(directory, model, checkpoint, changed) as (definition, setup):
        from estimator_harness.estimator.validation.sets import ValidationSets
        from estimator_harness.estimator.validation.validator import recorded_metrics

        with contextlib.closing(ValidationSets(definition, setup)) as sets:
            values = sets.validate(checkpoint.prefix)
        return recorded_metrics(values), setup.read_data_keys or set()


def _changed(config: Config, changes: Sequence[dict[str, Any]]) -> Config:
    for key in (key for change in changes for key in change if key not in _CHANGEABLE):
        hint = f" Did you mean --set=data.{key}=...?" if key in config.data else ""
        raise UsageError(
            f"evaluate can set only data.KEY and validation_steps, not '{key}': the rest of the "
            f"config is the trained model's.{hint}"
        )
    own = {key: getattr(config, key) for key in _CHANGEABLE}
    return config.replace(**sources.merge([own, *changes]).values)


def _check_has_effect(
    path: KeyPath,
    uses: _Uses,
    recorded: Config,
    changed: Config,
    gives_same_metrics: Callable[[Config], bool],
) -> None:
    """An unread key would score the run's own data, and pass the result off as the new data's."""
    old_value, name = _value_at(recorded.data, path), _dotted(path)
    if (path, Use.READ) in uses or (old_value is _ABSENT and (path, Use.TESTED) in uses):
        return
    read = {_dotted(used_path) for used_path, use in uses if use is Use.READ}
    known = sorted((read | set(map(_dotted, _leaves(recorded.data)))) - {name})
    hint = suggest(name, known) if old_value is _ABSENT else ""
    if (path, Use.COPIED) not in uses:
        fix = f"It reads: {', '.join(sorted(read))}." if read else "It must call get_data_config()."
        raise UsageError(
            f"The model has not read data.{name}, so setting it has no effect.{hint} {fix}"
        )
    if old_value == _value_at(changed.data, path):
        return
    logs.logger.info("Validating again without data.%s, to see whether the model uses it.", name)
    if gives_same_metrics(changed.replace(data=_with_value(changed.data, path, old_value))):
        raise UsageError(
            f"Setting data.{name} changes no metric, so the model does not seem to use it.{hint} "
            "If it does, and the data is the same as the run's own, leave the setting out."
        )


def _leaves(values: Any) -> Iterator[KeyPath]:
    """The paths of the leaves of nested mappings."""
    if isinstance(values, dict):
        for key, value in values.items():
            for rest in list(_leaves(value)) or [()]:
                yield key, *rest


def _value_at(values: Any, path: KeyPath) -> Any:
    for key in path:
        values = values.get(key, _ABSENT) if isinstance(values, dict) else _ABSENT
    return values


def _with_value(values: dict[Any, Any], path: KeyPath, value: Any) -> dict[Any, Any]:
    values = copy.deepcopy(values)
    parent = _value_at(values, path[:-1])
    if value is _ABSENT:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return values


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
