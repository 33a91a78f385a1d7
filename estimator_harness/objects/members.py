"""What a Python object holds or refers to, as far as that is the user's own state.

members = Members(roots)
members.of(function)                 # {"rate": 0.1, ...}: its closure and the globals it names
members.assign(function, "rate", 0.2)
"""

import argparse
import collections
import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.libraries import library_folders
from estimator_harness.compat.private import hooks as stock_hooks

SCALARS = (int, float, str, bytes, bool, complex, type(None))
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

_NEVER_THE_USERS = ("tensorflow", "tensorflow_estimator", "tf_keras", "keras", "estimator_harness")
# A container is followed item by item, unless it exceeds both of these: its own items, and all
# the values below it.
_MAX_ITEMS = 64
_MAX_VALUES = 2000


class Members:
    """Looks into the user's code: the script, its local modules and its callbacks' packages."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._packages = {"__main__"}
        for root in filter(inspect.isroutine, self._roots):
            self._add_package(root.__module__)

    def of(self, holder: Any) -> dict[Any, Any] | None:
        """Returns an object's members by name, or None if it is not looked into."""
        if isinstance(holder, tf.estimator.EvalSpec):  # Its input_fn may share the training's data.
            return {"hooks": holder.hooks, "exporters": holder.exporters}
        if isinstance(holder, CONTAINERS):
            return _items(holder)
        if isinstance(holder, types.MethodType):
            return {"self": holder.__self__, "function": holder.__func__}
        if isinstance(holder, staticmethod | classmethod):
            return {"function": holder.__func__}
        if isinstance(holder, property):
            return {"get": holder.fget, "set": holder.fset}
        if isinstance(holder, functools.partial):
            return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
        if isinstance(holder, types.FunctionType):
            return self._variables(holder)
        if isinstance(holder, type):
            is_users = self.is_users(holder.__module__)
            return {**_attributes(holder), "bases": holder.__bases__} if is_users else None
        if self._is_followed(holder):
            found = _attributes(holder)
            if isinstance(holder, tf.compat.v1.estimator.Estimator):
                # During a call, the harness shadows some of its methods.
                found = {name: found[name] for name in found if not hasattr(type(holder), name)}
            return {**found, "class": type(holder)}
        return None

    def assign(self, holder: Any, name: Any, value: Any) -> None:
        if isinstance(holder, dict | list | collections.deque):
            holder[name] = value
        elif isinstance(holder, types.FunctionType):
            _assign_variable(holder, name, value)
        elif isinstance(holder, type):
            setattr(holder, name, value)
        elif name in _slots(type(holder)):
            object.__setattr__(holder, name, value)
        else:
            vars(holder)[name] = value

    def is_users(self, module_name: str | None) -> bool:
        package = (module_name or "").partition(".")[0]
        if package in _NEVER_THE_USERS:
            return False
        file = getattr(sys.modules.get(module_name or ""), "__dict__", {}).get("__file__")
        return package in self._packages or bool(
            file and not str(file).startswith(library_folders())
        )

    def _add_package(self, module_name: str | None) -> None:
        package = (module_name or "").partition(".")[0]
        if package not in sys.stdlib_module_names:
            self._packages.add(package)

    def _is_followed(self, value: Any) -> bool:
        # A RunHook saves its own state.
        if isinstance(value, tf.Module) or hasattr(type(value), "on_checkpoint_load"):
            return False
        module = type(value).__module__
        if isinstance(value, tf.compat.v1.estimator.Estimator):
            # A subclass may steer its own calls of `train` by what its hooks have noted.
            is_subclass = not module.startswith("tensorflow_estimator")
            return is_subclass or any(value is root for root in self._roots)
        if stock_hooks.is_callback(value):
            self._add_package(module)
            return True
        has_attributes = hasattr(value, "__dict__") or bool(_slots(type(value)))
        is_message = hasattr(type(value), "DESCRIPTOR")  # Its fields are not attributes.
        is_known = isinstance(value, NAMESPACES) or self.is_users(module)
        return is_known and has_attributes and not is_message

    def _variables(self, function: types.FunctionType) -> dict[str, Any]:
        """Returns the values that a function refers to.

        Of a library's function, only the closure counts, where a decorator keeps the user's
        function.
        """
        found = {}
        for name, cell in _cells(function).items():
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                found[name] = cell.cell_contents
        namespace = function.__globals__
        if not self.is_users(namespace.get("__name__")):
            return found
        global_names, attribute_names = _names(function.__code__)
        found |= {name: namespace[name] for name in global_names if name in namespace}
        for name, value in list(found.items()):
            found.update(self._module_attributes(name, value, attribute_names))
        found |= {f"(attribute) {name}": value for name, value in vars(function).items()}
        return {**found, "(defaults)": function.__defaults__, "(keywords)": function.__kwdefaults__}

    def _module_attributes(
        self, path: str, module: Any, names: tuple[str, ...]
    ) -> Iterator[tuple[str, Any]]:
        """Yields the attributes of a user's module that a function may mean by `module.name`."""
        if not isinstance(module, types.ModuleType) or not self.is_users(module.__name__):
            return
        for name in names:
            if name in vars(module):
                yield f"{path}.{name}", vars(module)[name]
                others = tuple(other for other in names if other != name)
                yield from self._module_attributes(f"{path}.{name}", vars(module)[name], others)


def is_bulk(container: Any) -> bool:
    """Whether a container is too large to be followed item by item, as a data set is."""
    return len(container) > _MAX_ITEMS and _estimated_values(container, depth=4) > _MAX_VALUES


def label(holder: Any, name: Any, position: int) -> str:
    """A member's name in a path, which is the same in every process."""
    if not isinstance(holder, dict):
        return str(name)
    return repr(name) if type(name) in SCALARS else f"(item {position})"


def _estimated_values(value: Any, depth: int) -> int:
    if not isinstance(value, CONTAINERS):
        return len(getattr(value, "__dict__", ())) + 1
    if not value or not depth:
        return len(value) + 1
    first = next(iter(value.values() if isinstance(value, dict) else value))
    return len(value) * _estimated_values(first, depth - 1)


def _items(container: Any) -> dict[Any, Any] | None:
    if isinstance(container, set | frozenset) or is_bulk(container):
        return None
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _attributes(holder: Any) -> dict[str, Any]:
    found = dict(getattr(holder, "__dict__", {}))
    if not isinstance(holder, type):
        for name in _slots(type(holder)):
            with contextlib.suppress(AttributeError):
                found[name] = object.__getattribute__(holder, name)
    return {
        name: value
        for name, value in found.items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, types.FunctionType)
    }


def _slots(cls: type) -> list[str]:
    members = itertools.chain.from_iterable(vars(base).items() for base in cls.__mro__)
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _assign_variable(function: types.FunctionType, name: str, value: Any) -> None:
    cells = _cells(function)
    first, *attributes = name.split(".")
    if name.startswith("(attribute) "):
        vars(function)[name.removeprefix("(attribute) ")] = value
    elif attributes:
        module = cells[first].cell_contents if first in cells else function.__globals__[first]
        vars(functools.reduce(getattr, attributes[:-1], module))[attributes[-1]] = value
    elif name in cells:
        cells[name].cell_contents = value
    elif name in _names(function.__code__)[0]:
        function.__globals__[name] = value


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the attributes that code names, itself or in the functions that it nests."""
    global_names, attribute_names = [], []
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            global_names.append(instruction.argval)
        elif instruction.opname.endswith(("_ATTR", "_METHOD")):
            attribute_names.append(instruction.argval)
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            global_names += _names(nested)[0]
            attribute_names += _names(nested)[1]
    own = [name for name in global_names if not name.startswith("__")]
    return tuple(dict.fromkeys(own)), tuple(dict.fromkeys(attribute_names))
