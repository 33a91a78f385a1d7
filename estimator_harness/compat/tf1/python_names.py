"""Puts back the aliases that Python and NumPy have dropped since TensorFlow 1 ran on them."""

import collections
import collections.abc
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import wrapt


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def restore() -> None:
    for name in collections.abc.__all__:
        vars(collections).setdefault(name, getattr(collections.abc, name))
    vars(inspect).setdefault("ArgSpec", ArgSpec)
    vars(inspect).setdefault("getargspec", _getargspec)
    wrapt.register_post_import_hook(_restore_numpy, "numpy")


def _getargspec(function: Callable[..., Any]) -> ArgSpec:
    full = inspect.getfullargspec(function)
    if full.kwonlyargs:
        raise ValueError("getargspec can't describe keyword-only arguments. Use getfullargspec.")
    return ArgSpec(full.args, full.varargs, full.varkw, full.defaults)


def _restore_numpy(numpy: ModuleType) -> None:
    names = vars(numpy)
    aliases = {each.__name__: each for each in (bool, complex, float, int, object, str)}
    renamed = {"Inf": "inf", "NaN": "nan", "float_": "float64", "product": "prod"}
    renamed |= {"string_": "bytes_", "unicode_": "str_"}
    aliases |= {old: names[new] for old, new in renamed.items()}
    for name, value in aliases.items():
        names.setdefault(name, value)
