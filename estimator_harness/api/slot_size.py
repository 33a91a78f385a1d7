"""The per-slot batch size, which is the global one wherever code sees the global batch.

A trial may ask for it once and keep it. So while its model_fn runs, the kept copies are replaced.
"""

import contextlib
import contextvars
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MAX_DEPTH = 5
_MAX_ITEMS = 1000

_factor: contextvars.ContextVar[int] = contextvars.ContextVar("slot_size_factor", default=1)


def _scalable(function: Callable[[int, int], int], *, is_reflected: bool = False) -> Any:
    """Returns an arithmetic method of SlotSize whose result can be scaled too."""

    def method(self: "SlotSize", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        order = -1 if is_reflected else 1  # A reflected method swaps its operands.
        value = function(*(int(self), int(other))[::order])
        return SlotSize(value, lambda n: function(*(self.times(n), _times(other, n))[::order]))

    return method


class SlotSize(int):
    """An int that knows its value for a batch `n` times as large, also after some arithmetic."""

    times: Callable[[int], int]

    def __new__(cls, value: int, times: Callable[[int], int] | None = None) -> "SlotSize":
        size = super().__new__(cls, value)
        size.times = times or (lambda n: value * n)
        return size

    def __deepcopy__(self, memo: object) -> "SlotSize":
        return self

    def __reduce__(self) -> Any:
        return int, (int(self),)

    __add__ = _scalable(operator.add)
    __radd__ = _scalable(operator.add, is_reflected=True)
    __sub__ = _scalable(operator.sub)
    __rsub__ = _scalable(operator.sub, is_reflected=True)
    __mul__ = _scalable(operator.mul)
    __rmul__ = _scalable(operator.mul, is_reflected=True)
    __floordiv__ = _scalable(operator.floordiv)


def _times(value: int, factor: int) -> int:
    return value.times(factor) if isinstance(value, SlotSize) else value


def current(per_slot: int, *, is_shared: bool, may_be_kept: bool) -> int:
    """Returns the size for the calling code. `is_shared` says that a step has several batches."""
    if _factor.get() > 1 or not (is_shared and may_be_kept):
        return per_slot * _factor.get()
    return SlotSize(per_slot)


@contextlib.contextmanager
def multiplied(factor: int, *holders: Any) -> Iterator[None]:
    """Multiplies the size by `factor` in the block, also where `holders` have kept a copy."""
    with contextlib.ExitStack() as undo:
        undo.callback(_factor.reset, _factor.set(factor))
        if factor > 1:
            for size, store in _kept_sizes(holders):
                undo.callback(store, size)
                store(size.times(factor))
        yield


def _kept_sizes(holders: Iterable[object]) -> Iterator[tuple[SlotSize, Callable[[int], None]]]:
    """Yields each kept size, with a function that stores another in its place."""
    level = list(holders)
    seen: set[int] = set()
    for _ in range(_MAX_DEPTH):
        members = [member for holder in level for member in _members(holder, seen)]
        for value, store in members:
            if isinstance(value, SlotSize) and store:
                yield value, store
        level = [value for value, _ in members]


def _members(holder: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    kind = type(holder)  # `isinstance` would wake lazy proxies, and believe wrappers.
    if id(holder) in seen or issubclass(kind, type | types.ModuleType | int):
        return
    seen.add(id(holder))
    if issubclass(kind, types.MethodType | functools.partial):
        names = ("__self__", "__func__", "func", "keywords")
        yield from ((getattr(holder, name, None), None) for name in names)
    elif kind is types.FunctionType:
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    elif issubclass(kind, dict | list):
        items = dict.items(holder) if issubclass(kind, dict) else enumerate(holder)
        for key, item in itertools.islice(items, _MAX_ITEMS):
            yield item, functools.partial(holder.__setitem__, key)
    else:
        with contextlib.suppress(AttributeError, TypeError):
            yield from _members(object.__getattribute__(holder, "__dict__"), seen)
