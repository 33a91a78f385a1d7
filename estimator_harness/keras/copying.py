"""Copies Python objects for a graph, with the graph's tensors and variables for the eager ones.

    with graph_copy(optimizer, is_own=..., convert=...) as copy:
        ...

Unlike `copy.deepcopy`, it follows closures and globals, and shares all that holds nothing eager.
It calls no constructor and no `get_config`.
"""

import collections
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import eager

# What `convert` returns for a variable that the copy is to be without.
DROPPED = object()

_LIBRARIES = {"tensorflow", "keras", "tf_keras", "numpy", "pandas", "estimator_harness"}
_LIBRARIES |= sys.stdlib_module_names
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_ATOMS = (str, bytes, int, float, type(None), types.ModuleType)


def is_from_library(value: Any) -> bool:
    """Whether a class or a function comes from a library, and not from the user."""
    return (getattr(value, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def owned_by(root: Any, is_own: Callable[[Any], bool]) -> list[Any]:
    """`root` and its attributes, also inside containers and objects that `is_own` accepts."""
    found = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            if isinstance(value, _CONTAINERS):
                pending += reversed(_parts(value))
            elif is_own(value):
                pending += reversed(_attributes(value).values())
    return list(found.values())


def reachable(root: Any) -> list[Any]:
    """All that `root` leads to through closures and attributes, those of libraries' objects too."""

    def is_open(value: Any) -> bool:
        return not isinstance(value, (*_ATOMS, type, tf.Graph, tf.Tensor, tf.Variable))

    return owned_by(list(_walk(root)[0].values()), is_open)


@contextlib.contextmanager
def graph_copy(
    root: Any, *, is_own: Callable[[Any], bool], convert: Callable[[tf.Variable], Any]
) -> Iterator[Any]:
    """Yields the copy. Meanwhile, the functions that it can call see copies too.

    Args:
        is_own: Whether an object may change when the copy is used, and so is never shared.
        convert: Returns what stands for an eager variable.
    """
    reached, holders = _walk(root)
    own = [part for part in owned_by(root, is_own) if is_own(part) or isinstance(part, _CONTAINERS)]
    pending = [id(value) for value in (*own, *filter(_is_eager, reached.values()))]
    to_copy = set(pending)
    while pending:
        fresh = holders[pending.pop()] - to_copy
        to_copy |= fresh
        pending += fresh
    copier = _Copier(to_copy, convert)
    with contextlib.ExitStack() as stack:
        result = copier.copy(root)
        # Functions and classes are known by their identity, so they are changed in place.
        bindings = [
            (bind, value)
            for key, holder in reached.items()
            if key in to_copy
            for bind, value in _bindings(holder)
        ]
        for bind, value in bindings:
            if (new := copier.copy(value)) is not value:
                stack.callback(bind, value)
                bind(None if new is DROPPED else new)
        yield result


def _walk(root: Any) -> tuple[dict[int, Any], dict[int, set[int]]]:
    """Returns, by id, all objects that `root` leads to, and the ids of those that hold each."""
    reached = {id(root): root}
    pending = [root]
    holders = collections.defaultdict(set)
    while pending:
        value = pending.pop()
        for part in _parts(value):
            if not isinstance(part, _ATOMS):
                holders[id(part)].add(id(value))
                if id(part) not in reached:
                    reached[id(part)] = part
                    pending.append(part)
    return reached, holders


def _is_eager(value: Any) -> bool:
    if isinstance(value, tf.Variable):
        return eager.is_eager_tensor(getattr(value, "handle", None))
    return eager.is_eager_tensor(value) and value.dtype not in (tf.resource, tf.variant)


def _has_open_attributes(value: Any) -> bool:
    is_model_part = isinstance(
        value,
        tf.Module
        | tf.keras.optimizers.Optimizer
        | tf.keras.optimizers.legacy.Optimizer
        | tf.keras.optimizers.schedules.LearningRateSchedule
        | types.SimpleNamespace,
    )
    return is_model_part or not is_from_library(type(value))


def _attributes(value: Any) -> dict[str, Any]:
    slots = {
        name: getattr(value, name)
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind)
        if hasattr(value, name)
    }
    return {**eager.untracked_attributes(value), **slots}


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tf.Variable | tf.Tensor):
        return []
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, _CONTAINERS):
        return list(value)
    if isinstance(value, type):
        return [*value.__bases__, *(held for _, held in _bindings(value))]
    if isinstance(value, types.FunctionType):
        return [held for _, held in _bindings(value)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, eager.TfFunction):
        return [value.python_function]
    if isinstance(value, eager.Reference):
        return [value.deref()]
    return [type(value), *_attributes(value).values()] if _has_open_attributes(value) else []


def _bindings(value: Any) -> Iterator[tuple[Callable[[Any], None], Any]]:
    """The values that a function or a class holds, each with a way to replace it."""
    if isinstance(value, type) and not is_from_library(value):
        for name, member in vars(value).items():
            yield functools.partial(setattr, value, name), member
    if not isinstance(value, types.FunctionType):
        return
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield functools.partial(setattr, cell, "cell_contents"), cell.cell_contents
    if value.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        for name in ("__defaults__", "__kwdefaults__"):
            yield functools.partial(setattr, value, name), getattr(value, name)
        for name in filter(value.__globals__.__contains__, _names_in(value.__code__)):
            yield functools.partial(value.__globals__.__setitem__, name), value.__globals__[name]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


class _Copier:
    def __init__(self, to_copy: Container[int], convert: Callable[[tf.Variable], Any]) -> None:
        self._to_copy = to_copy
        self._convert = convert
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) not in self._to_copy:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._make(value)
        return self._copies[id(value)]

    def _make(self, value: Any) -> Any:
        if isinstance(value, tf.Variable):
            return self._convert(value)
        if isinstance(value, tf.Tensor):
            return tf.constant(value.numpy(), value.dtype)
        if isinstance(value, _CONTAINERS):
            return self._container(value)
        if isinstance(value, type | types.FunctionType | staticmethod | classmethod | property):
            return value
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {key: self.copy(argument) for key, argument in value.keywords.items()}
            return functools.partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if isinstance(value, eager.TfFunction):  # Its traces hold what they have captured.
            return tf.function(self.copy(value.python_function))
        if isinstance(value, eager.Reference):
            return eager.Reference(self.copy(value.deref()))
        result = self._copies[id(value)] = object.__new__(type(value))
        for name, attribute in _attributes(value).items():
            new = self.copy(attribute)
            if new is DROPPED:
                new = None
            if name in getattr(value, "__dict__", ()):
                vars(result)[name] = new
            else:
                object.__setattr__(result, name, new)
        return result

    def _container(self, given: Any) -> Any:
        value = eager.untracked(given)
        if isinstance(value, tuple | frozenset):
            items = [new for new in map(self.copy, value) if new is not DROPPED]
            return getattr(type(value), "_make", type(value))(items)
        result = self._copies[id(given)] = copy.copy(value)
        result.clear()
        if isinstance(value, dict):
            pairs = ((self.copy(key), self.copy(item)) for key, item in value.items())
            result.update({key: item for key, item in pairs if item is not DROPPED})
        else:
            items = [new for new in map(self.copy, value) if new is not DROPPED]
            if isinstance(result, set):
                result.update(items)
            else:
                result.extend(items)
        return result
