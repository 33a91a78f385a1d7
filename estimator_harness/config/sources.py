"""Merges a config's sources: files, mappings and `--set` assignments."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from estimator_harness.config import ranges, text
from estimator_harness.config.determined import experiment
from estimator_harness.config.limits import MAX_DEPTH, Size
from estimator_harness.config.schema import LENGTHS, Config
from estimator_harness.errors import UsageError

Source = Mapping[str, Any] | str | os.PathLike[str]


@dataclasses.dataclass
class Merged:
    """What the sources say together, later ones winning key by key. Not yet checked."""

    values: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # What the translation of an experiment file has to tell the user.
    notes: list[str] = dataclasses.field(default_factory=list)


def resolve(sources: Iterable[Source | None]) -> Config:
    return Config.from_mapping(merge(sources).values)


def read(source: Source | None) -> dict[Any, Any]:
    if isinstance(source, str | os.PathLike):
        source = text.read_file(Path(source).expanduser())
    elif not isinstance(source, Mapping | None):
        raise UsageError(f"The config must be a mapping or a path, not {source!r:.80}.")
    return _plain(source or {}, (), Size())


def merge(sources: Iterable[Source | None]) -> Merged:
    merged = Merged()
    pending = [read(source) for source in sources]
    experiments = [
        index for index, values in enumerate(pending) if experiment.is_experiment(values)
    ]
    for index, values in enumerate(pending):
        if index in experiments[:-1]:  # An experiment is whole, so a later one replaces it.
            continue
        if index in experiments:
            translation = experiment.translate(values, _pinned_batch_size(pending[index + 1 :]))
            values = translation.values
            merged.notes = translation.notes
        merged.values = _merge_configs(merged.values, values)
    return merged


def _pinned_batch_size(sources: list[dict[Any, Any]]) -> Any:
    for values in reversed(sources):
        hyperparameters = values.get("hyperparameters")
        if isinstance(hyperparameters, dict) and "global_batch_size" in hyperparameters:
            return hyperparameters["global_batch_size"]
    return None


def parse_assignment(assignment: str) -> dict[str, Any]:
    """Turns `a.b=VALUE` into `{"a": {"b": VALUE}}`, with the value read as YAML."""
    key, equals, value = assignment.partition("=")
    names = [name.strip() for name in key.split(".")]
    if not equals or not all(names):
        raise UsageError(
            f"--set takes KEY=VALUE, such as --set=max_steps=1000, but got {assignment!r:.80}."
        )
    nested = text.parse_yaml(value.strip(), f"The value of --set={key}")
    for name in reversed(names):
        nested = {name: nested}
    return nested


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yields `key: old -> new` for each value that differs between two nested mappings."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            path = f"{key}.{name}" if key else str(name)
            yield from differences(old.get(name, _Unset()), new.get(name, _Unset()), path)
    elif old != new and repr(old) != repr(new):  # NaN differs from itself, but its repr doesn't.
        yield f"{key}: {old!r:.200} -> {new!r:.200}"


class _Unset:
    def __repr__(self) -> str:
        return "unset"


def _merge_configs(earlier: dict[Any, Any], later: dict[Any, Any]) -> dict[Any, Any]:
    has_length = any(later.get(key) is not None for key in LENGTHS)
    merged = {key: value for key, value in earlier.items() if not (has_length and key in LENGTHS)}
    for key, value in later.items():
        merged[key] = _merge_values(merged.get(key), value, has_ranges=key == "hyperparameters")
    return merged


def _merge_values(earlier: Any, later: Any, *, has_ranges: bool) -> Any:
    if not isinstance(later, dict) or (has_ranges and _replaces(earlier, later)):
        return later
    if isinstance(earlier, list) and has_ranges and ranges.names({"": earlier}):
        by_place = {str(index): item for index, item in enumerate(earlier)}
        if later.keys() <= by_place.keys():  # As in --set=hyperparameters.units.0=8
            return list(_merge_values(by_place, later, has_ranges=True).values())
    if not isinstance(earlier, dict):
        return later
    merged = dict(earlier)
    # --set has no way to write a key that is a number.
    numbered = {str(key): key for key in earlier if has_ranges and ranges.is_range(earlier[key])}
    for name, value in later.items():
        key = numbered.get(name, name)
        merged[key] = _merge_values(merged.get(key), value, has_ranges=has_ranges)
    return merged


def _replaces(earlier: Any, later: dict[Any, Any]) -> bool:
    """A range is one value, though a later source may change a part of it, such as its max."""
    is_part = later and later.keys() <= ranges.KEYS and later.get("type") in (None, *ranges.TYPES)
    return ranges.is_range(later) or (ranges.is_range(earlier) and not is_part)


def _plain(value: Any, path: tuple[Any, ...], size: Size) -> Any:
    """Copies a value as the plain types that a run can record, within the limits."""
    if len(path) > MAX_DEPTH:
        raise UsageError(f"Config key '{path[0]}' is nested more than {MAX_DEPTH} levels deep.")
    size.add(1, sum(len(text) for text in (value, *path[-1:]) if isinstance(text, str)))
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # NumPy
        value = value.tolist()
    if isinstance(value, Mapping):
        for key in value:
            if type(key) not in (str, int, float, bool):
                raise UsageError(f"Config keys must be text or numbers, but one is {key!r:.80}.")
        return {key: _plain(item, (*path, key), size) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index), size) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UsageError(
        f"Config key '{'.'.join(map(str, path))}' holds a {type(value).__name__}, which a run "
        "can't record. Use numbers, text, booleans, lists and mappings."
    )
