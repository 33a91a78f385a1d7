"""The Python state of a script's hooks, listeners and input_fns, which know nothing of resumes.

It is the plain data that they hold or refer to: numbers, text, arrays, generators of random
numbers, and containers of those. Only what has changed is saved, so an edited setting counts.
"""

import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import io
import pathlib
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.api.hooks import RunHook
from estimator_harness.compat import hooks as stock_hooks
from estimator_harness.scripts import portable_paths

# Of one attribute or variable, as pickled. What is larger is taken for a data set.
MAX_BYTES = 2**24
# Of objects that lead to one another, and of the items in a container of objects.
_MAX_DEPTH, _MAX_ITEMS = 12, 1000
_PLAIN = (
    *(complex, range, slice, tuple, enum.Enum, collections.deque, collections.OrderedDict),
    *(collections.defaultdict, collections.Counter, types.SimpleNamespace, random.Random),
    *(np.ndarray, np.generic, np.dtype, np.random.RandomState, np.random.Generator),
    *(np.random.BitGenerator, np.random.SeedSequence, pathlib.PurePath),
)

# A place that holds a value: its path, the value, and how to put another there.
_Slot = tuple[str, Any, Callable[[Any], None]]


class ObjectState:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots: dict[str, Any] = {}
        counts: collections.Counter[str] = collections.Counter()
        for root in roots:
            name = type(root).__name__
            self._roots[f"{name}:{counts[name]}"] = root
            counts[name] += 1
        self._baseline = {path: _digest(data) for path, data in self._pickled()}

    def changes(self) -> dict[str, bytes]:
        """What differs from the start, or has done so at an earlier call of this method."""
        changed = {
            path: data
            for path, data in self._pickled()
            if self._baseline.get(path) != _digest(data)
        }
        self._baseline.update(dict.fromkeys(changed, b""))
        return changed

    def iterators(self) -> list[str]:
        """The paths of generators and the like, whose place can't be saved."""
        slots = _Walk(self._roots)
        return [
            path
            for path, value, _ in slots
            if isinstance(value, Iterator) and not hasattr(value, "write")
        ]

    def apply(self, changes: dict[str, bytes]) -> None:
        """Attributes that an object lacks by now are added."""
        walk = _Walk(self._roots)
        slots = {path: (value, assign) for path, value, assign in walk}
        for path, data in changes.items():
            value, (owner, _, name) = portable_paths.loads(data), path.rpartition(".")
            self._baseline[path] = b""
            if path in slots:
                former, assign = slots[path]
                if not _refill(former, value):
                    assign(value)
            elif owner in walk.objects:
                vars(walk.objects[owner])[name] = value

    def _pickled(self) -> Iterator[tuple[str, bytes]]:
        for path, value, _ in _Walk(self._roots):
            if (data := _plain_pickle(value)) is not None:
                yield path, data


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data).digest()


def _refill(former: Any, value: Any) -> bool:
    """Changes a container in place if it can, since the script may hold it under another name."""
    if type(former) is not type(value):
        return False
    if isinstance(former, list | collections.deque):
        former.clear()
        former.extend(value)
    elif isinstance(former, dict | set):
        former.clear()
        former.update(value)
    elif isinstance(former, np.ndarray) and _fits(former, value):
        former[...] = value
    elif isinstance(former, random.Random):
        former.setstate(value.getstate())
    elif isinstance(former, np.random.RandomState):
        former.set_state(value.get_state())
    elif isinstance(former, np.random.Generator):
        former.bit_generator.state = value.bit_generator.state
    else:
        return False
    return True


def _fits(array: np.ndarray, value: np.ndarray) -> bool:
    return array.flags.writeable and (array.shape, array.dtype) == (value.shape, value.dtype)


class _NotPlain(Exception):
    pass


_UNPICKLABLE = (_NotPlain, pickle.PicklingError, AttributeError, RuntimeError, TypeError)


class _Buffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise _NotPlain
        return super().write(data)


class _PlainPickler(portable_paths.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Called for all but Python's basic types."""
        is_large = isinstance(value, np.ndarray) and value.nbytes > MAX_BYTES
        # Pickle writes those by naming a class or a function, which in NumPy may be Cython's.
        is_constructor = isinstance(value, type) or (
            inspect.isroutine(value) and not inspect.ismethod(value)
        )
        if is_large or not (is_constructor or isinstance(value, _PLAIN)):
            raise _NotPlain
        return NotImplemented


def _plain_pickle(value: Any) -> bytes | None:
    if callable(value) or inspect.isroutine(value):
        return None
    buffer = _Buffer()
    with contextlib.suppress(*_UNPICKLABLE):
        _PlainPickler(buffer).dump(value)
        return buffer.getvalue()
    return None


class _Walk:
    """Goes through stock hooks and listeners, and through all code of the others' packages."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.objects: dict[str, Any] = {}
        self._roots = roots
        self._packages = {"__main__"}
        functions = filter(inspect.isroutine, roots.values())
        self._packages.update(p for p in map(_package, functions) if not p.startswith("tensorflow"))
        self._seen: dict[int, Any] = {}

    def __iter__(self) -> Iterator[_Slot]:
        for path, root in self._roots.items():
            yield from self._within(path, root, 0)

    def _within(self, path: str, holder: Any, depth: int) -> Iterator[_Slot]:
        if depth > _MAX_DEPTH or id(holder) in self._seen or _is_scalar(holder):
            return
        self._seen[id(holder)] = holder
        for name, value, assign in self._members(path, holder):
            if assign is not None:
                yield f"{path}.{name}", value, assign
            yield from self._within(f"{path}.{name}", value, depth + 1)

    def _members(self, path: str, holder: Any) -> Iterator[tuple[str, Any, Any]]:
        if isinstance(holder, tf.estimator.EvalSpec):  # Its input_fn may share the training's data.
            yield from (("hooks", holder.hooks, None), ("exporters", holder.exporters, None))
        elif isinstance(holder, list | tuple | dict):
            yield from _items(holder)
        elif isinstance(holder, types.MethodType):
            yield from (("self", holder.__self__, None), ("function", holder.__func__, None))
        elif isinstance(holder, functools.partial):
            yield from (
                (name, getattr(holder, name), None) for name in ("func", "args", "keywords")
            )
        elif isinstance(holder, types.FunctionType):
            yield from _variables(holder) if self._is_the_users(holder) else ()
        elif isinstance(holder, type):
            if self._is_the_users(holder):
                yield from _attributes(holder, functools.partial(setattr, holder))
                yield "bases", holder.__bases__, None
        elif self._is_followed(holder):
            self.objects[path] = holder
            yield from _attributes(holder, vars(holder).__setitem__)
            yield "class", type(holder), None

    def _is_followed(self, value: Any) -> bool:
        if isinstance(value, RunHook | tf.Module):
            return False
        if isinstance(value, tf.compat.v1.estimator.Estimator):
            # A subclass may steer its own calls of `train` by what its hooks have noted.
            is_subclass = not _package(type(value)).startswith("tensorflow_estimator")
            return is_subclass or any(value is root for root in self._roots.values())
        if stock_hooks.is_callback(value) and not stock_hooks.is_stock(value):
            self._packages.add(_package(type(value)))
        is_known = stock_hooks.is_callback(value) or self._is_the_users(type(value))
        return is_known and hasattr(value, "__dict__")

    def _is_the_users(self, definition: Any) -> bool:
        return _package(definition) in self._packages


def _package(definition: Any) -> str:
    return (definition.__module__ or "").partition(".")[0]


def _is_scalar(value: Any) -> bool:
    return type(value) in (int, float, str, bytes, bool, type(None), types.ModuleType)


def _items(container: Any) -> Iterator[tuple[str, Any, Any]]:
    """A container of plain data is saved whole. One that also holds other things, by its items."""
    if len(container) > _MAX_ITEMS or _plain_pickle(container) is not None:
        return
    for key, value in list(
        container.items() if isinstance(container, dict) else enumerate(container)
    ):
        if isinstance(key, int | str):
            is_fixed = isinstance(container, tuple)
            yield (
                repr(key),
                value,
                None if is_fixed else functools.partial(container.__setitem__, key),
            )


def _attributes(holder: Any, assign: Callable[[str, Any], None]) -> Iterator[tuple[str, Any, Any]]:
    for name, value in list(vars(holder).items()):
        if not name.startswith(("__", "_abc_")) or isinstance(value, types.FunctionType):
            yield name, value, functools.partial(assign, name)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any, Any]]:
    """Those of its closure, and the globals that it names."""
    code, names = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not yet assigned.
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    for name in code.co_names:
        if name in names and not name.startswith("__"):
            yield name, names[name], functools.partial(names.__setitem__, name)
