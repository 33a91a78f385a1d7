"""`tf.contrib.training.HParams`: named values, each of which keeps the type that it began with."""

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from estimator_harness.errors import UsageError

_ASSIGNMENT = re.compile(
    r"([a-zA-Z][\w.]*)\s*=\s*(?:\[(?P<items>[^\]]*)\]|(?P<value>[^,\[]*))(?:$|,\s*)"
)
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


class HParams:
    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **kwargs: Any) -> None:
        if hparam_def:
            self.from_proto()
        # Each name's type, and whether it is a list of that. Subclasses read this attribute.
        self._hparam_types: dict[str, tuple[type, bool]] = {}
        self._model_structure = model_structure
        for name, value in kwargs.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(f"The hyperparameter name '{name}' is taken.")
        is_list = isinstance(value, list | tuple)
        if is_list and not value:
            raise ValueError(f"The hyperparameter '{name}' is an empty list, which has no type.")
        self._hparam_types[name] = (type(value[0] if is_list else value), is_list)
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        setattr(self, name, self._converted(name, value))

    def del_hparam(self, name: str) -> None:
        if hasattr(self, name):
            delattr(self, name)
            del self._hparam_types[name]

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            return default
        if default is not None:
            self._converted(key, default)
        return getattr(self, key)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hparam_types}

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> "HParams":
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def set_from_map(self, values_map: Mapping[str, Any]) -> "HParams":
        return self.override_from_dict(values_map)

    def parse(self, values: str) -> "HParams":
        """Takes text such as `rate=0.1,sizes=[8,4]`."""
        parsed: dict[str, Any] = {}
        while values:
            found = _ASSIGNMENT.match(values)
            if not found:
                raise ValueError(f"Expected NAME=VALUE or NAME=[VALUE,...], but got: {values}")
            name, values = found[1], values[found.end() :]
            if name not in self:
                raise ValueError(f"There is no hyperparameter '{name}'.")
            if name in parsed:
                raise ValueError(f"The hyperparameter '{name}' is given twice.")
            if found["items"] is None:
                parsed[name] = self._parsed(name, found["value"])
            else:
                items = re.findall("[^ ,]+", found["items"])
                parsed[name] = [self._parsed(name, item) for item in items]
        return self.override_from_dict(parsed)

    def parse_json(self, values_json: str) -> "HParams":
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def get_model_structure(self) -> Any:
        return self._model_structure

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    @staticmethod
    def from_proto(*args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("HParams has no protocol buffer any more. Use to_json and parse_json.")

    to_proto = from_proto

    def __contains__(self, key: str) -> bool:
        return key in self._hparam_types

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"

    def _parsed(self, name: str, text: str) -> Any:
        kind, _ = self._hparam_types[name]
        try:
            if kind is bool:
                return _BOOLEANS[text] if text in _BOOLEANS else bool(int(text))
            return kind(text)
        except ValueError:
            raise _wrong_type(name, kind.__name__, text) from None

    def _converted(self, name: str, value: Any) -> Any:
        kind, is_list = self._hparam_types[name]
        if is_list != isinstance(value, list):
            raise _wrong_type(name, "list" if is_list else kind.__name__, value)
        return [_cast(name, kind, item) for item in value] if is_list else _cast(name, kind, value)


def _cast(name: str, kind: type, value: Any) -> Any:
    if kind in (type(value), type(None)):
        return value
    families: tuple[Any, ...] = ((str, bytes), numbers.Integral, numbers.Number)
    leaves_family = any(
        issubclass(kind, family) and not isinstance(value, family) for family in families
    )
    if leaves_family or kind is bool or isinstance(value, bool):
        raise _wrong_type(name, kind.__name__, value)
    return kind(value)


def _wrong_type(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"The hyperparameter '{name}' is of type {expected}, but got {value!r}.")
