"""The per-slot batch size, which is the global one wherever code sees the global batch.

A trial may ask for it once and keep it. So while its model_fn runs, the kept copies are replaced.
"""

import contextlib
import contextvars
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

_MAX_DEPTH = 5
_MAX_ITEMS = 1000

_factor: contextvars.ContextVar[int] = contextvars.ContextVar("slot_size_factor", default=1)


def _following(function: Callable[[Any, Any], Any], *, is_reflected: bool = False) -> Any:
    def method(self: "SlotSize", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        order = -1 if is_reflected else 1
        own = function(*(int(self), int(other))[::order])
        return SlotSize(own, lambda n: function(*(self.times(n), _times(other, n))[::order]))

    return method


class SlotSize(int):
    """An int that knows its value for a batch `n` times as large, also after some arithmetic."""

    times: Callable[[int], int]

    def __new__(cls, value: int, times: Callable[[int], int] | None = None) -> "SlotSize":
        size = super().__new__(cls, value)
        size.times = times or (lambda n: value * n)
        return size

    def __deepcopy__(self, memo: Any) -> "SlotSize":
        return self

    def __reduce__(self) -> Any:
        return int, (int(self),)

    __add__, __radd__ = _following(operator.add), _following(operator.add, is_reflected=True)
    __sub__, __rsub__ = _following(operator.sub), _following(operator.sub, is_reflected=True)
    __mul__, __rmul__ = _following(operator.mul), _following(operator.mul, is_reflected=True)
    __floordiv__ = _following(operator.floordiv)


def _times(value: int, factor: int) -> int:
    return value.times(factor) if isinstance(value, SlotSize) else value


def current(per_slot: int, *, is_shared: bool, may_be_kept: bool) -> int:
    """`is_shared` says that a step has more than one such batch."""
    if _factor.get() > 1 or not (is_shared and may_be_kept):
        return per_slot * _factor.get()
    return SlotSize(per_slot)


@contextlib.contextmanager
def multiplied(factor: int, *holders: Any) -> Iterator[None]:
    """For code that sees `factor` batches as one, and may find the size through `holders`."""
    with contextlib.ExitStack() as undo:
        undo.callback(_factor.reset, _factor.set(factor))
        for size, store in _kept_sizes(holders) if factor > 1 else ():
            undo.callback(store, size)
            store(size.times(factor))
        yield


def _kept_sizes(holders: Any) -> Iterator[tuple[SlotSize, Callable[[int], None]]]:
    """Each kept size, with a function that puts another in its place."""
    level, seen = list(holders), set[int]()
    for _ in range(_MAX_DEPTH):
        found = [(x, store) for each in level for x, store in _members(each, seen)]
        yield from ((x, store) for x, store in found if isinstance(x, SlotSize) and store)
        level = [x for x, _ in found]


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
        for key, each in itertools.islice(items, _MAX_ITEMS):
            yield each, functools.partial(holder.__setitem__, key)
    else:
        with contextlib.suppress(AttributeError, TypeError):
            yield from _members(object.__getattribute__(holder, "__dict__"), seen)
