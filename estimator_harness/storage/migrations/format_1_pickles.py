"""Reads the pickles of format 1 as data. They can name no function but those that are listed here.

NumPy's own constructors would trust a pickle's description of an array's memory, so the functions
below build arrays and dtypes instead.
"""

import collections
import io
import pathlib
import pickle
import random
import sys
import types
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _dtype(name: str, *_: Any) -> Any:
    return np.dtype(str(name))


def _scalar(dtype: Any, content: bytes) -> Any:
    return np.frombuffer(content, dtype)[0]


def _from_buffer(content: bytes, dtype: Any, shape: Any, order: Any) -> Any:
    return np.frombuffer(content, dtype).reshape(shape, order=order).copy()


def _bit_generator(kind: Any = "MT19937", *_: Any) -> Any:
    if isinstance(kind, np.random.BitGenerator):
        return kind
    return _BIT_GENERATORS[kind if isinstance(kind, str) else kind.__name__](0)


def _nothing(*_: Any) -> Any:
    return types.SimpleNamespace()


_PLAIN = (
    *(set, frozenset, complex, range, slice, bytearray, list, dict, int, float, str, tuple),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
    *(types.SimpleNamespace, random.Random),
)
_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    **{(kind.__module__, kind.__name__): kind for kind in _PLAIN},
    ("pathlib", "PosixPath"): pathlib.Path,
    ("numpy", "dtype"): _dtype,
    ("numpy", "ndarray"): _nothing,
    ("numpy", "scalar"): _scalar,
    ("numpy", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "__bit_generator_ctor"): _bit_generator,
    ("numpy", "__generator_ctor"): lambda *args: np.random.Generator(_bit_generator(*args)),
    ("numpy", "__randomstate_ctor"): lambda *args: np.random.RandomState(_bit_generator(*args)),
    ("numpy", "SeedSequence"): _nothing,
    ("numpy", "__pyx_unpickle_SeedSequence"): _nothing,
    **{("numpy", name): kind for name, kind in _BIT_GENERATORS.items()},
}


def loads(data: bytes, movable_folder: str = "") -> Any:
    """Raises ValueError for a pickle that is damaged, or that holds anything but plain data."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.movable_folder = movable_folder
    try:
        return unpickler.load()
    except Exception as error:
        raise ValueError(str(error) or type(error).__name__) from None


class _Unpickler(pickle._Unpickler):
    """The unpickler that is written in Python, since only its opcodes can be replaced."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    movable_folder = ""
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if allowed := _ALLOWED.get((module.partition(".")[0], name)):
            return allowed
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(found, type) and issubclass(found, BaseException):
            return lambda *args: _error(found, args)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")

    def persistent_load(self, place: tuple[bool, bool, str]) -> Any:
        """A path in a bucket's working copy."""
        is_bytes, is_path, rest = place
        text = self.movable_folder + rest
        return text.encode() if is_bytes else pathlib.Path(text) if is_path else text

    def _load_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(
            target, np.dtype
        ):  # The name defines the dtype, except for records and times.
            if state[1] == ">" or state[3] or target.kind in "mM":
                raise pickle.UnpicklingError("it has an array of an unusual type")
        elif isinstance(target, np.random.BitGenerator):
            target.state = state[0] if isinstance(state, tuple) else state
        elif isinstance(target, np.ndarray):
            _, shape, dtype, _, content = state
            if dtype.hasobject and np.prod(shape) != len(content):
                raise pickle.UnpicklingError("it has an array that is cut short")
            target.__setstate__(state)
        elif isinstance(target, random.Random):
            target.setstate(state)
        elif isinstance(target, np.random.Generator | np.random.RandomState):
            target.__setstate__(state)
        elif isinstance(target, types.SimpleNamespace | BaseException):
            vars(target).update(state if isinstance(state, dict) else {})
        else:
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")

    dispatch[pickle.BUILD[0]] = _load_state


def _error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    if kind.__module__ == "builtins":
        return kind(*args)
    error = kind.__new__(kind)
    error.args = args
    return error
