"""The modules of `tf.contrib`, which find each name's successor when it is first asked for."""

import functools
import importlib
import importlib.util
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from estimator_harness.compat.restore.module_view import ModuleView
from estimator_harness.compat.tf1.contrib.successors import (
    ADVICE,
    ALIASES,
    GONE,
    MODULES,
    NAMES,
)
from estimator_harness.compat.tf1.contrib.unavailable import Unavailable

_NEEDS_SLIM = "needs tf-slim. Install it with: pip install 'estimator-harness[tf1]'"
_GENERAL_ADVICE = "Replace it, or copy its source from TensorFlow 1.15 into your project."


@functools.cache
def module(path: str) -> ModuleType:
    """`path` is below `tf.contrib`, which itself is ''."""
    return _ContribModule(path)


class _ContribModule(ModuleView):
    def __init__(self, imported_as: str) -> None:
        path = ALIASES.get(imported_as, imported_as)
        # The names without a successor. None stands for any name.
        self._gone = GONE.get(imported_as)
        place, children = MODULES.get(path), _children(path) | _children(imported_as)
        self._path, self._lacks_slim = path, bool(place and _lacks_slim(place))
        super().__init__(
            f"tensorflow.contrib.{path}".rstrip("."),
            *([_load(place)] if place and not self._lacks_slim else []),
            computed=children,
        )

    def _imported(self, name: str) -> Any:
        path = f"{self._path}.{name}"
        return module(path) if path in MODULES else super()._imported(name)

    def _missing(self, name: str) -> Any:
        if name.startswith("__") or (self._gone is not None and name not in self._gone.split()):
            return super()._missing(name)
        path = f"{self._path}.{name}".lstrip(".")
        if self._lacks_slim:
            return Unavailable(f"tf.contrib.{path}", _NEEDS_SLIM)
        advice = next(
            (ADVICE[pattern] for pattern in ADVICE if re.match(pattern, path)), _GENERAL_ADVICE
        )
        return Unavailable(f"tf.contrib.{path}", f"has no successor in TensorFlow 2. {advice}")


def _children(path: str) -> dict[str, Callable[[], Any]]:
    prefix = f"{path}." if path else ""
    below = (known for known in (*NAMES, *MODULES, *ALIASES) if known.startswith(prefix))
    names = {descendant.removeprefix(prefix).partition(".")[0] for descendant in below}
    return {name: functools.partial(_child, prefix + name) for name in names}


def _child(path: str) -> Any:
    if path not in NAMES:
        return module(path)
    if _lacks_slim(NAMES[path]):
        return Unavailable(f"tf.contrib.{path}", _NEEDS_SLIM)
    return _load(NAMES[path])


def _lacks_slim(place: str) -> bool:
    return place.startswith("tf_slim") and importlib.util.find_spec("tf_slim") is None


def _load(place: str) -> Any:
    name, _, attributes = place.partition(":")
    value = importlib.import_module(name)
    return functools.reduce(getattr, attributes.split(".") if attributes else (), value)
