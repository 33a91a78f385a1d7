"""Makes the changes that `table` lists, and refuses any other.

    with overriding(estimator, _config=config):                       # sets a value for a block
        ...
    with wrapping(table.FILE_CACHES, {"_cache": lambda stock: ...}):  # builds on what is there
        ...

`override` and `install` are the same two for a patch that is never undone.
"""

import contextlib
import dataclasses
import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import wrapt

from estimator_harness.compat.patches import table
from estimator_harness.compat.patches.table import Lifetime, Patch

# Takes a target's value, and returns the value to put in its place.
Wrapper = Callable[[Any], Any]
# One for each name of a row, as in "get_seed" or "Saver.save", or one for all of them.
Wrappers = Mapping[str, Wrapper] | Wrapper

_MISSING = object()


@dataclasses.dataclass(frozen=True)
class Target:
    """One attribute that a row changes."""

    patch: Patch
    module: str
    # The class or submodule that has the attribute, or "" if the module itself does.
    member: str
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.member}.{self.attribute}" if self.member else self.attribute

    @property
    def module_name(self) -> str:
        if not self.module.startswith(table.KERAS2):
            return self.module
        package = sys.modules["tensorflow"].keras.Model.__module__.partition(".")[0]
        return self.module.replace(table.KERAS2, package)

    def holder(self) -> Any:
        """The module or class that has the attribute. Its module must have been imported."""
        module = sys.modules[self.module_name]
        return getattr(module, self.member) if self.member else module

    def matches(self, value: object) -> bool:
        try:
            holder = self.holder()
        except (KeyError, AttributeError):
            return False
        if self.patch.on_objects:
            return self.patch.is_duck_typed or isinstance(value, holder)
        return value is holder


@functools.cache
def targets_of(patch: Patch) -> list[Target]:
    return [
        Target(patch, *place.partition(":")[::2], attribute)
        for place, attributes in patch.targets.items()
        for attribute in attributes.split()
    ]


@contextlib.contextmanager
def overriding(target: object, row: Patch | None = None, /, **attributes: Any) -> Iterator[None]:
    """Sets attributes of a module, a class or one object, until the block ends.

    `row` is needed only where several rows have the target.
    """
    with contextlib.ExitStack() as undo:
        for name, value in attributes.items():
            patch = _row_of(target, name, is_scoped=True, named=row)
            undo.callback(_add_layer(target, name, _Layer(patch, _constant(value))))
        yield


def override(target: object, /, **attributes: Any) -> None:
    """Sets attributes of a module, a class or one object, for as long as it lives."""
    for name, value in attributes.items():
        _row_of(target, name, is_scoped=False)
        _set(target, name, value)


def remove_override(target: object, name: str) -> None:
    """Lets an object use its class's method again."""
    _row_of(target, name, is_scoped=False)
    _set(target, name, _MISSING)


def override_everywhere(module: ModuleType, name: str, value: object) -> None:
    """Also replaces the function where another module has kept it under a name of its own."""
    _row_of(module, name, is_scoped=False)
    stock = getattr(module, name)
    gc.unfreeze()  # The search would miss the modules that were there when TensorFlow was imported.
    for holder in gc.get_referrers(stock):
        if type(holder) is dict:
            holder.update({key: value for key, member in holder.items() if member is stock})


@contextlib.contextmanager
def wrapping(patch: Patch, wrappers: Wrappers) -> Iterator[None]:
    """Wraps each target of a row until the block ends, as soon as its module has been imported.

    Code that copies a wrapped function in the meantime, as `from module import name` does, keeps
    the wrapper afterwards.
    """
    activation = _Activation(patch, wrappers, Lifetime.BLOCK)
    try:
        activation.start()
        yield
    finally:
        activation.end()


def install(patch: Patch, wrappers: Wrappers) -> None:
    """Wraps each target of a row for the rest of the process, once its module has been imported."""
    _Activation(patch, wrappers, Lifetime.PROCESS).start()


def around(call: Callable[..., Any], is_enabled: Callable[[], bool] | None = None) -> Wrapper:
    """A wrapper that passes for its target, and runs `call(stock, instance, args, kwargs)`."""
    return lambda stock: _FunctionWrapper(stock, call, is_enabled)


class _BoundFunctionWrapper(wrapt.BoundFunctionWrapper):
    # AutoGraph calls what has this attribute as it is. It would otherwise warn about wrapt first.
    autograph_info__ = None


class _FunctionWrapper(wrapt.FunctionWrapper):
    __bound_function_wrapper__ = _BoundFunctionWrapper
    autograph_info__ = None


class _Activation:
    """A row's wrappers, from when its owner asks for them until it ends."""

    def __init__(self, patch: Patch, wrappers: Wrappers, lifetime: Lifetime) -> None:
        if patch not in table.PATCHES or patch.lifetime is not lifetime or patch.on_objects:
            raise LookupError(f"The table has no such row for modules and classes: {patch}")
        names = {target.name for target in targets_of(patch)}
        self._wrappers = dict.fromkeys(names, wrappers) if callable(wrappers) else wrappers
        if unmatched := names ^ set(self._wrappers):
            raise LookupError(f"These have a wrapper or a row, but not both: {sorted(unmatched)}")
        self._patch = patch
        self._has_ended = False
        self._removals: list[Callable[[], None]] = []

    def start(self) -> None:
        for target in targets_of(self._patch):
            hook = functools.partial(self._wrap, target)
            wrapt.register_post_import_hook(hook, target.module_name)

    def end(self) -> None:
        self._has_ended = True  # The hooks of modules that are yet to come can't be withdrawn.
        while self._removals:
            self._removals.pop()()

    def _wrap(self, target: Target, _: ModuleType) -> None:
        if self._has_ended:
            return
        try:
            holder = target.holder()
            if not self._patch.adds_names:
                getattr(holder, target.attribute)
        except AttributeError:
            if self._patch.is_optional:
                return
            raise
        layer = _Layer(self._patch, self._wrappers[target.name])
        self._removals.append(_add_layer(holder, target.attribute, layer))


@dataclasses.dataclass(eq=False)
class _Layer:
    patch: Patch
    wrap: Wrapper


class _Stack:
    """The layers on one attribute, which is rebuilt from them whenever they change."""

    def __init__(self, holder: object, name: str) -> None:
        self._holder, self._name = holder, name
        self._original = self._value = _own_value(holder, name)
        self.layers: list[_Layer] = []

    def is_current(self) -> bool:
        """False if other code has since set the attribute."""
        return _own_value(self._holder, self._name) is self._value

    def rebuild(self) -> None:
        value = self._original
        if self.layers and value is _MISSING:
            value = getattr(self._holder, self._name, None)
        for layer in sorted(self.layers, key=lambda layer: table.PATCHES.index(layer.patch)):
            value = layer.wrap(value)
        self._value = value
        _set(self._holder, self._name, value)


# By the holder's id and the attribute's name.
_stacks: dict[tuple[int, str], list[_Stack]] = {}


def _add_layer(holder: object, name: str, layer: _Layer) -> Callable[[], None]:
    """Returns the function that removes the layer."""
    key = id(holder), name
    stacks = _stacks.setdefault(key, [])
    # If the user has patched the attribute over our layers, the new one goes on top of theirs.
    if not (stacks and stacks[-1].is_current()):
        stacks.append(_Stack(holder, name))
    stack = stacks[-1]
    stack.layers.append(layer)
    stack.rebuild()

    def remove() -> None:
        stack.layers.remove(layer)
        stack.rebuild()
        if not stack.layers:
            stacks.remove(stack)
        if not stacks:
            _stacks.pop(key, None)

    return remove


def _row_of(target: object, name: str, *, is_scoped: bool, named: Patch | None = None) -> Patch:
    rows = {
        listed.patch
        for listed in _targets_named(name)
        if (listed.patch.lifetime is Lifetime.BLOCK) == is_scoped and listed.matches(target)
    }
    if named:
        rows &= {named}
    if len(rows) == 1:
        return rows.pop()
    described = getattr(target, "__name__", f"a {type(target).__name__}")
    if rows:
        raise LookupError(f"Several rows patch `{name}` of {described}. Name one of them.")
    raise LookupError(
        f"No row with this lifetime patches `{name}` of {described}. Add one to {table.__name__}."
    )


@functools.cache
def _targets_named(attribute: str) -> list[Target]:
    targets = (target for patch in table.PATCHES for target in targets_of(patch))
    return [target for target in targets if target.attribute == attribute]


def _constant(value: object) -> Wrapper:
    return lambda _: value


def _own_value(holder: object, name: str) -> object:
    if name == "__class__" or not hasattr(holder, "__dict__"):  # A Graph hides its own.
        return getattr(holder, name)
    return vars(holder).get(name, _MISSING)


def _set(holder: Any, name: str, value: object) -> None:
    # An object's own `__setattr__` is passed over, since Keras's would track the value.
    kind: Any = type(holder) if isinstance(holder, type | ModuleType) else object
    if value is _MISSING:
        kind.__delattr__(holder, name)
    else:
        kind.__setattr__(holder, name, value)
