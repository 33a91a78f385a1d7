"""One mapping of an experiment file, which is read key by key until none is left."""

import math
from collections.abc import Collection
from typing import Any

from estimator_harness.errors import UsageError, suggest


class Section:
    def __init__(self, values: Any, name: str, ignored: list[str]) -> None:
        if not isinstance(values, dict | None):
            raise UsageError(f"Determined's '{name}' must be a mapping, but is {values!r:.80}.")
        # Determined reads a null as a key that is not there.
        self._left = {key: value for key, value in (values or {}).items() if value is not None}
        self._prefix = f"{name}." if name else ""
        self._known: list[str] = []
        self._ignored = ignored

    def take(self, key: str, default: Any = None) -> Any:
        self._known.append(key)
        return self._left.pop(key, default)

    def section(self, key: str) -> "Section":
        return Section(self.take(key), self._prefix + key, self._ignored)

    def number(self, key: str, default: Any = None, *, at_least: int | None = None) -> Any:
        """Takes a whole number if `at_least` is given, and otherwise any finite number."""
        value = self.take(key, default)
        is_number = type(value) in (int, float) and abs(value) < 1e300
        if at_least is None and is_number:
            return value
        if is_number and value >= at_least and value == math.floor(value):
            return int(value)
        wanted = "a number" if at_least is None else f"a whole number of at least {at_least}"
        raise self.refusal(key, f"must be {wanted}, but is {_shown(value)}")

    def choice(self, key: str, *choices: Any) -> Any:
        """Takes one of `choices`, of which the first is the default."""
        value = self.take(key, choices[0])
        if value not in choices:
            listed = ", ".join(str(choice).lower() for choice in choices)
            raise self.refusal(key, f"must be one of {listed}, but is {_shown(value)}")
        return value

    def has(self, key: str) -> bool:
        self._known.append(key)
        return key in self._left

    def ignore(self, keys: Collection[str] | None = None) -> None:
        """Drops `keys`, or all keys that are left, and notes those that the file has set."""
        self._known += keys or ()
        for key in [name for name in self._left if keys is None or name in keys]:
            del self._left[key]
            self._ignored.append(f"{self._prefix}{key}")

    def finish(self) -> None:
        if self._left:
            key = next(iter(self._left))
            raise UsageError(
                f"The Determined experiment has the unknown key '{self._prefix}{key}'."
                f"{suggest(str(key), self._known)} Take it out, or check its spelling."
            )

    def refusal(self, key: str, problem: str) -> UsageError:
        return UsageError(f"Determined's '{self._prefix}{key}' {problem}.")


def _shown(value: Any) -> str:
    return "missing" if value is None else f"{value!r:.80}"
