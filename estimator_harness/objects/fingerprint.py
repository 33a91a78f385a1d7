"""A digest of what Python objects hold, which is the same in every process that builds them alike.

A function counts with its code and with all that it refers to. Of a library's object, whose fields
may hold times and ids, only the class counts, unless it is one of those that are known to be data.
"""

import datetime
import decimal
import enum
import hashlib
import os
import random
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from absl import flags

from estimator_harness.objects import checksums, encoding
from estimator_harness.objects.members import CONTAINERS, SCALARS, Members

_MAX_DEPTH = 24
_PRINTED = (enum.Enum, datetime.date, datetime.timedelta, decimal.Decimal, range, slice, np.dtype)
_MAX_REMEMBERED = 10_000


class Fingerprints:
    """Reads a large object only once, and afterwards recognizes it by its id and a sample."""

    def __init__(self) -> None:
        self._large: dict[tuple[int, bytes], bytes] = {}

    def of(
        self,
        roots: Iterable[Any],
        *,
        rename: Callable[[str], str] = str,
        with_settings: bool = False,
    ) -> str:
        """Returns the digest of `roots`.

        Args:
            rename: Gives the text that counts in place of a string, which may be a path.
            with_settings: Whether the numbers in a library's object count, as in an optimizer.
        """
        roots = list(roots)
        return _Digest(Members(roots), self._of_large, rename, with_settings).of(roots, 0).hex()

    def _of_large(self, value: Any) -> bytes:
        if isinstance(value, set | frozenset):  # Its order may depend on its history.
            value = sorted(map(repr, value))
        if isinstance(value, np.ndarray) and value.nbytes < 2**20:
            return checksums.checksum_of(value)
        key = id(value), checksums.sample_of(value)
        if key not in self._large:
            if len(self._large) > _MAX_REMEMBERED:
                self._large.clear()
            self._large[key] = checksums.checksum_of(value)
        return self._large[key]


class _Digest:
    def __init__(
        self,
        members: Members,
        of_large: Callable[[Any], bytes],
        rename: Callable[[str], str],
        with_settings: bool,
    ) -> None:
        self._members = members
        self._of_large = of_large
        self._rename = rename
        self._with_settings = with_settings
        self._seen: dict[int, tuple[bytes, Any]] = {}

    def of(self, value: Any, depth: int) -> bytes:
        if isinstance(value, str | os.PathLike):
            return _hashed("text", self._rename(os.fsdecode(value)))
        if (day := _day_of_a_clock_reading(value)) is not None:
            return _hashed("clock", day)
        if type(value) in SCALARS or isinstance(value, _PRINTED):
            return _hashed(value)
        if isinstance(value, np.generic):
            return _hashed(value.item())
        if id(value) not in self._seen:
            self._seen[id(value)] = b"", value  # For a cycle.
            parts = self._parts(value, depth + 1) if depth < _MAX_DEPTH else []
            self._seen[id(value)] = _hashed(type(value).__name__, *parts), value
        return self._seen[id(value)][0]

    def _parts(self, value: Any, depth: int) -> list[Any]:
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            return [self.of(encoding.generator_state(value), depth)]
        if isinstance(value, flags.FlagValues):
            return [self.of(self._own_flags(value), depth)]
        if isinstance(value, types.ModuleType):
            return [value.__name__.rpartition(".")[2]]
        if (members := self._members.of(value)) is not None:
            pairs = [(self.of(name, depth), self.of(held, depth)) for name, held in members.items()]
            return [*self._code(value), *pairs]
        is_data = isinstance(value, (*CONTAINERS, np.ndarray)) or checksums.is_table(value)
        if is_data:
            return [self._of_large(value)]
        if isinstance(value, type | types.BuiltinFunctionType):
            return [value.__qualname__]
        if hasattr(type(value), "DESCRIPTOR"):
            return [checksums.checksum_of(value)]
        return [self.of(self._of_library_object(value), depth)]

    def _code(self, value: Any) -> list[Any]:
        if not isinstance(value, types.FunctionType):
            return []
        is_users = self._members.is_users(value.__globals__.get("__name__"))
        return _instructions(value.__code__) if is_users else [value.__code__.co_name]

    def _own_flags(self, values: flags.FlagValues) -> dict[str, Any]:
        by_module = values.flags_by_module_dict()
        # absl names the main module after its file.
        modules = [name for name in by_module if self._members.is_users(name) or "/" in name]
        modules += [name for name in by_module if name.endswith(".py")]
        return {flag.name: flag.value for module in modules for flag in by_module[module]}

    def _of_library_object(self, value: Any) -> dict[str, Any]:
        """Returns its arrays, its file, and the functions that TensorFlow has wrapped in it."""
        if type(value).__name__ == "HParams":
            return dict(value.values())
        if type(value).__module__.startswith("pyarrow"):
            return {"content": checksums.checksum_of(value)}
        fields = getattr(value, "__dict__", {})
        found = {name: field for name, field in fields.items() if self._counts(field)}
        if type(value).__module__.startswith("h5py"):
            found["file"] = getattr(getattr(value, "file", None), "filename", None)
        return found

    def _counts(self, field: Any) -> bool:
        if callable(field) or isinstance(field, np.ndarray) or checksums.is_table(field):
            return True
        values = field.values() if type(field) is dict else [field]
        return self._with_settings and all(isinstance(value, int | float) for value in values)


def _day_of_a_clock_reading(value: Any) -> int | None:
    """Returns the day, if the value looks like a reading of the clock.

    A script may note when it started just to print its progress, or to pick its data by date.
    """
    if isinstance(value, datetime.datetime) and value.microsecond:
        return value.toordinal()
    if type(value) is float and 1e9 < value < 4e9 and not value.is_integer():
        return datetime.date.fromtimestamp(value).toordinal()
    return None


def _instructions(code: types.CodeType) -> list[Any]:
    """Returns the code without its line numbers, so that moving a function changes nothing."""
    constants = [
        _instructions(constant) if isinstance(constant, types.CodeType) else _ordered(constant)
        for constant in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]


def _ordered(constant: Any) -> Any:
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _hashed(*parts: Any) -> bytes:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).digest()
