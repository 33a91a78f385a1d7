"""Writes Python data as JSON, and reads it back without running any code that the data names.

    encoded = Encoder().encode({"loss": np.float32(0.5)})
    Decoder().decode(encoded)

Unlike a pickle, the data can't call a function or import a module. An object of a class is made
without its `__init__`, and only if it is an error, an enum, a named tuple or the user's own.
"""

import base64
import collections
import datetime
import decimal
import enum
import fractions
import functools
import io
import os
import pathlib
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator_harness.objects.members import NAMESPACES, Members

_JSON_TYPES = (int, float, bool, type(None))
_TEXT_TYPES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "complex": (complex, complex),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "fraction": (fractions.Fraction, fractions.Fraction),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
}
_MAPPINGS = {cls.__name__: cls for cls in (dict, collections.OrderedDict, collections.Counter)}
_COLLECTIONS = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_BUILT_IN_CLASSES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_OS_ERROR_FIELDS = ("errno", "strerror", "filename", "filename2")
# What one item costs in the encoding, besides its text.
_ITEM_BYTES = 12


class CannotEncode(Exception):
    pass


class Encoder:
    """An object that it meets twice, even in two calls, is one object when it is decoded."""

    def __init__(
        self,
        *,
        known: Mapping[int, str] | None = None,
        members: Members | None = None,
        is_left_out: Callable[[Any], bool] = lambda _: False,
        movable_folder: str | None = None,
    ) -> None:
        """Sets up an encoder.

        Args:
            known: The names, by id, of objects that the decoder has too.
            members: Tells which classes are the user's.
            is_left_out: Picks the objects that become None.
            movable_folder: Paths below it are decoded as paths below the decoder's.
        """
        self._known = known or {}
        self._members = members or Members(())
        self._is_left_out = is_left_out
        self._folder = movable_folder
        self._seen: dict[int, tuple[int, Any]] = {}
        self._bytes_left = 0.0

    def encode(self, value: Any, max_bytes: float = float("inf")) -> Any:
        count = len(self._seen)
        self._bytes_left = max_bytes
        try:
            return self._value(value)
        except (CannotEncode, RecursionError) as error:
            while len(self._seen) > count:
                self._seen.popitem()
            raise CannotEncode(error) from None

    def _value(self, value: Any) -> Any:
        kind = type(value)
        self._spend(_ITEM_BYTES)
        if kind in _JSON_TYPES:
            return value
        if kind is str or kind is bytes or isinstance(value, pathlib.PurePath):
            return self._text(value)
        if id(value) in self._known:
            return ["known", self._known[id(value)]]
        if id(value) in self._seen:
            return ["seen", self._seen[id(value)][0]]
        if isinstance(value, np.generic) and not value.dtype.hasobject and not value.dtype.names:
            return ["scalar", value.dtype.str, self._base64(value.tobytes())]
        if self._is_left_out(value):
            return None
        self._seen[id(value)] = len(self._seen), value
        return ["new", *self._object(value)]

    def _text(self, value: Any) -> Any:
        text = os.fsdecode(value[:4096] if type(value) is bytes else value)
        self._spend(len(text))
        is_movable = self._folder and text.startswith(self._folder) and len(text) < 4096
        if is_movable:
            return ["moved", type(value).__name__, text.removeprefix(str(self._folder))]
        if type(value) is bytes:
            return ["bytes", self._base64(value)]
        return text if type(value) is str else ["path", text]

    def _object(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is list or kind in _COLLECTIONS.values():
            return [kind.__name__, self._all(value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, self._pairs(value)]
        if kind is collections.defaultdict:
            return ["defaultdict", self._value(value.default_factory), self._pairs(value)]
        if kind is collections.deque:
            return ["deque", value.maxlen, self._all(value)]
        if kind is np.ndarray:
            return self._array(value)
        if kind is bytearray:
            return ["bytearray", self._base64(value)]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if kind is datetime.timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if kind in (random.Random, np.random.RandomState, np.random.Generator):
            return [kind.__name__, self._value(generator_state(value))]
        for name, (text_type, _) in _TEXT_TYPES.items():
            if kind is text_type:
                return [name, str(value)]
        if isinstance(value, type):
            return ["class", self._class_name(value)]
        return self._instance(value)

    def _instance(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return ["enum", self._value(kind), value.name]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", self._value(kind), self._all(value)]
        if isinstance(value, BaseException):
            names = _OS_ERROR_FIELDS if isinstance(value, OSError) else ()
            fields = {name: field for name in names if (field := getattr(value, name)) is not None}
            fields |= {**vars(value), "args": value.args}
            return ["error", self._value(kind), self._pairs(fields)]
        attributes = self._members.of(value) if _is_plain(kind, self._members) else None
        if attributes is None:
            raise CannotEncode(kind.__name__)
        del attributes["class"]
        return ["instance", self._value(kind), self._pairs(attributes)]

    def _class_name(self, cls: type) -> list[str]:
        if _find_class(cls.__module__, cls.__qualname__, self._members) is not cls:
            raise CannotEncode(cls.__qualname__)
        return [cls.__module__, cls.__qualname__]

    def _array(self, array: np.ndarray) -> list[Any]:
        if array.dtype == object:
            return ["objects", list(array.shape), self._all(array.flat)]
        if array.dtype.hasobject or array.nbytes > self._bytes_left:
            raise CannotEncode("ndarray")
        file = io.BytesIO()
        np.lib.format.write_array(file, array, allow_pickle=False)
        return ["array", self._base64(file.getvalue())]

    def _all(self, values: Any) -> list[Any]:
        return [self._value(value) for value in values]

    def _pairs(self, mapping: Mapping[Any, Any]) -> list[Any]:
        return [[self._value(key), self._value(value)] for key, value in list(mapping.items())]

    def _base64(self, data: bytes | bytearray) -> str:
        self._spend(len(data))
        return base64.b64encode(data).decode()

    def _spend(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise CannotEncode("too large")


class Decoder:
    """Raises ValueError for data that no Encoder has written, or that names a missing class."""

    def __init__(
        self,
        *,
        known: Mapping[str, Any] | None = None,
        members: Members | None = None,
        movable_folder: str = "",
    ) -> None:
        self._known = known or {}
        self._members = members or Members(())
        self._folder = movable_folder
        self._seen: list[Any] = []

    def decode(self, data: Any) -> Any:
        try:
            return self._value(data)
        except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from None

    def _value(self, data: Any) -> Any:
        match data:
            case ["known", name]:
                return self._known.get(name)  # An edited script may have lost it.
            case ["seen", number]:
                return self._seen[number]
            case ["scalar", dtype, text]:
                content = base64.b64decode(text)
                return np.frombuffer(content, dtype)[0] if content else np.dtype(dtype).type()
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["path", text]:
                return pathlib.Path(text)
            case ["moved", kind, rest]:
                text = self._folder + rest
                return {"str": text, "bytes": os.fsencode(text)}.get(kind, pathlib.Path(text))
            case ["new", *parts]:
                number = len(self._seen)
                self._seen.append(None)
                self._seen[number] = self._object(parts, functools.partial(self._note, number))
                return self._seen[number]
            case list() | dict():
                raise ValueError(f"{data!r:.40} is no encoded value")
        return data

    def _note(self, number: int, value: Any) -> Any:
        """Records a container before it is filled, since it may hold itself."""
        self._seen[number] = value
        return value

    def _object(self, parts: list[Any], note: Callable[[Any], Any]) -> Any:
        match parts:
            case ["list", items]:
                return self._extended(note([]), items)
            case ["deque", limit, items]:
                return self._extended(note(collections.deque(maxlen=limit)), items)
            case [name, items] if name in _COLLECTIONS:
                return _COLLECTIONS[name](map(self._value, items))
            case [name, pairs] if name in _MAPPINGS:
                return self._filled(note(_MAPPINGS[name]()), pairs)
            case ["defaultdict", factory, pairs]:
                return self._filled(note(collections.defaultdict(self._value(factory))), pairs)
            case [name, text] if name in _TEXT_TYPES:
                return _TEXT_TYPES[name][1](text)
            case ["array", text]:
                file = io.BytesIO(base64.b64decode(text))
                return np.lib.format.read_array(file, allow_pickle=False)
            case ["objects", shape, items]:
                return np.fromiter(map(self._value, items), object, len(items)).reshape(shape)
            case ["bytearray", text]:
                return bytearray(base64.b64decode(text))
            case ["range", *bounds]:
                return range(*bounds)
            case ["timedelta", *lengths]:
                return datetime.timedelta(*lengths)
            case ["Random" | "RandomState" | "Generator" as name, state]:
                return _new_generator(name, self._value(state))
            case ["class", [module, name]] if cls := _find_class(module, name, self._members):
                return cls
        return self._instance(parts[0], self._value(parts[1]), parts[2], note)

    def _instance(self, form: str, cls: Any, content: Any, note: Callable[[Any], Any]) -> Any:
        if form == "enum" and issubclass(cls, enum.Enum):
            return cls[content]
        if form == "namedtuple" and issubclass(cls, tuple):
            return tuple.__new__(cls, map(self._value, content))
        if form == "error" and issubclass(cls, BaseException):
            error = note(cls.__new__(cls))
            for name, value in self._filled({}, content).items():
                if not name.startswith("__"):
                    object.__setattr__(error, name, value)
            return error
        if form == "instance" and _is_plain(cls, self._members):
            instance = note(cls() if cls in NAMESPACES else object.__new__(cls))
            for name, value in self._filled({}, content).items():
                self._members.assign(instance, name, value)
            return instance
        raise ValueError(f"{cls} can't be made from stored data")

    def _extended(self, sequence: Any, items: list[Any]) -> Any:
        sequence.extend(map(self._value, items))
        return sequence

    def _filled(self, mapping: Any, pairs: list[Any]) -> Any:
        for encoded_key, value in pairs:
            key = self._value(encoded_key)
            mapping[key] = self._value(value)
        return mapping


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _new_generator(kind: str, state: Any) -> Any:
    generator: Any = random.Random()
    if kind != "Random":
        if state["bit_generator"] not in _BIT_GENERATORS:
            raise ValueError(f"{state['bit_generator']} is no generator of NumPy's")
        generator = getattr(np.random, kind)(getattr(np.random, state["bit_generator"])(0))
    set_generator_state(generator, state)
    return generator


def _is_plain(cls: type, members: Members) -> bool:
    """Whether its attributes are all that an object of this class has."""
    is_simple = cls.__new__ is object.__new__ and not hasattr(cls, "__del__")
    return cls in NAMESPACES or (is_simple and members.is_users(cls.__module__))


def _find_class(module: str, name: str, members: Members) -> type | None:
    """Finds a class in the loaded modules, if stored data is allowed to name it."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        return None
    is_data = found in _BUILT_IN_CLASSES.values() or _is_plain(found, members)
    return found if is_data or issubclass(found, BaseException | enum.Enum | tuple) else None
