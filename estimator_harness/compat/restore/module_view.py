"""A module that has the names of others, which stay as they are."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

MISSING: Any = object()


class ModuleView(ModuleType):
    """Looks a name up in `computed`, and then in each of `sources`.

    What it finds in a source is not kept, so a later patch of the source shows in the view.
    """

    def __init__(
        self,
        name: str,
        *sources: ModuleType,
        computed: Mapping[str, Callable[[], Any]] | None = None,
    ) -> None:
        super().__init__(name)
        self.__sources = sources
        self.__computed = computed or {}

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [public for public in dir(self) if not public.startswith("_")]
        if name in self.__computed:
            value = vars(self)[name] = self.__computed[name]()
            return value
        for source in self.__sources:
            if (value := member(source, name)) is not MISSING:
                return value
        return self._missing(name)

    def _imported(self, name: str) -> Any:
        """What `name` is in the path of an import, where a function doesn't hide a module."""
        return getattr(self, name, None)

    def _missing(self, name: str) -> Any:
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        inherited = (name for source in self.__sources for name in dir(source))
        return sorted({*vars(self), *self.__computed, *inherited})


def member(module: ModuleType, name: str) -> Any:
    """What `from module import name` gives, or MISSING."""
    value = getattr(module, name, MISSING)
    if value is MISSING and not name.startswith("__"):
        return submodule(module, name) or MISSING
    return value


def submodule(package: ModuleType, name: str) -> ModuleType | None:
    is_package = hasattr(package, "__path__") and not isinstance(package, ModuleView)
    if not is_package or not name.isidentifier():
        return None
    full_name = f"{package.__name__}.{name}"
    return importlib.import_module(full_name) if importlib.util.find_spec(full_name) else None
