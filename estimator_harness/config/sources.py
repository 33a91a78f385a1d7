"""Merges a config's sources: files, mappings and `--set` assignments."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from estimator_harness.config import text
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError

MAX_DEPTH = 32
MAX_VALUES = 200_000

Source = Mapping[str, Any] | str | os.PathLike[str]


def resolve(sources: Iterable[Source | None]) -> Config:
    """Returns the config that the sources give, later ones winning key by key."""
    merged: dict[Any, Any] = {}
    for source in sources:
        if source is None:
            continue
        if isinstance(source, str | os.PathLike):
            source = text.read_file(Path(source).expanduser())
        elif not isinstance(source, Mapping):
            raise UsageError(f"The config must be a mapping or a path, not {source!r:.80}.")
        merged = _merge(merged, _plain(source, (), iter(range(MAX_VALUES))))
    return Config.from_mapping(merged)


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
    elif old != new and repr(old) != repr(new):  # NaN equals itself only in print.
        yield f"{key}: {old!r:.200} -> {new!r:.200}"


class _Unset:
    def __repr__(self) -> str:
        return "unset"


def _merge(earlier: dict[Any, Any], later: dict[Any, Any]) -> dict[Any, Any]:
    merged = dict(earlier)
    for key, value in later.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_mappings else value
    return merged


def _plain(value: Any, path: tuple[Any, ...], budget: Iterator[int]) -> Any:
    """Copies a value as the plain types that a run can record, within the limits."""
    if len(path) > MAX_DEPTH:
        raise UsageError(f"Config key '{path[0]}' is nested more than {MAX_DEPTH} levels deep.")
    if next(budget, None) is None:
        raise UsageError(f"The config has more than {MAX_VALUES:,} values, aliases expanded.")
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # NumPy
        value = value.tolist()
    if isinstance(value, Mapping):
        for key in value:
            if type(key) not in (str, int, float, bool):
                raise UsageError(f"Config keys must be text or numbers, but one is {key!r:.80}.")
        return {key: _plain(item, (*path, key), budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index), budget) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UsageError(
        f"Config key '{'.'.join(map(str, path))}' holds a {type(value).__name__}, which a run "
        "can't record. Use numbers, text, booleans, lists and mappings."
    )
