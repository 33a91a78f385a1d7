"""Puts back the aliases that Python and NumPy have dropped since TensorFlow 1 ran on them."""

import collections
import collections.abc
import functools
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

_NUMPY_VALUES = {
    **{builtin.__name__: builtin for builtin in (bool, complex, float, int, object, str)},
    "NINF": -math.inf,
    "asscalar": lambda array: array.item(),
    "math": math,
    "unicode": str,
}
_NUMPY_RENAMED = {
    **dict.fromkeys(("Inf", "Infinity", "PINF", "infty"), "inf"),
    **dict.fromkeys(("NAN", "NaN"), "nan"),
    "alltrue": "all",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
    "unicode_": "str_",
}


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


def restores(module: str, name: str) -> bool:
    names = {
        "collections": collections.abc.__all__,
        "inspect": ["ArgSpec", "getargspec"],
        "numpy": [*_NUMPY_VALUES, *_NUMPY_RENAMED],
    }
    return name in names.get(module, ())


def _getargspec(function: Callable[..., Any]) -> ArgSpec:
    full = inspect.getfullargspec(function)
    if full.kwonlyargs:
        raise ValueError("getargspec can't describe keyword-only arguments. Use getfullargspec.")
    return ArgSpec(full.args, full.varargs, full.varkw, full.defaults)


def _restore_numpy(numpy: ModuleType) -> None:
    names = vars(numpy)
    for name, value in _NUMPY_VALUES.items():
        names.setdefault(name, value)
    for old, new in _NUMPY_RENAMED.items():
        if old not in names:
            names[old] = names[new]
    for name in ("nanpercentile", "nanquantile", "percentile", "quantile"):
        names[name] = _with_old_keyword(names[name], old="interpolation", new="method")
    names["reshape"] = _with_old_keyword(names["reshape"], old="newshape", new="shape")


def _with_old_keyword(function: Callable[..., Any], *, old: str, new: str) -> Callable[..., Any]:
    if old in inspect.signature(function).parameters:
        return function

    @functools.wraps(function)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        renamed = {new: kwargs.pop(old)} if old in kwargs else {}
        return function(*args, **kwargs, **renamed)

    return renaming
