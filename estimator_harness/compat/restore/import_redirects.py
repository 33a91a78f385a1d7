"""Lets the import of one package give different modules to different importers.

    redirect("tensorflow", lambda importer: old_interface if is_old(importer) else None)

`sys.modules` keeps the real package, so the package's own code and pickles are not affected.
"""

import builtins
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from estimator_harness.compat.patches import patching
from estimator_harness.compat.restore.module_view import ModuleView

# The globals of the module that has the import statement.
Importer = Mapping[str, Any]
Chooser = Callable[[Importer], ModuleType | None]

# These import a module by its real name, on behalf of others.
_MACHINERY = {"importlib", "pickle", "pkgutil", "runpy"}

_choosers: dict[str, Chooser] = {}
_stock_import = builtins.__import__
_stock_import_module = importlib.import_module


def redirect(package: str, choose: Chooser) -> None:
    """Lasts for the process. `choose` returns None for an importer that gets the real package."""
    global _stock_import, _stock_import_module
    if not _choosers:
        _stock_import, _stock_import_module = builtins.__import__, importlib.import_module
        patching.override(builtins, __import__=_import)
        patching.override(importlib, import_module=_import_module)
    _choosers[package] = choose


def _import(
    name: str,
    globals: Importer | None = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    # C code passes an empty list, and then reads the module from `sys.modules`.
    if not level and fromlist != [] and name.partition(".")[0] in _choosers:
        root = _root(name, globals or sys._getframe(1).f_globals)
        if root is not None:
            module = _submodule(root, name)
            if fromlist and module is sys.modules.get(name):
                _stock_import(name, None, None, fromlist)  # The names may be modules to load.
            return module if fromlist else root
    return _stock_import(name, globals, locals, fromlist or (), level)


def _import_module(name: str, package: str | None = None) -> ModuleType:
    root = _root(name, sys._getframe(1).f_globals)
    return _stock_import_module(name, package) if root is None else _submodule(root, name)


def _root(name: str, importer: Importer) -> ModuleType | None:
    choose = _choosers.get(name.partition(".")[0])
    if choose is None or str(importer.get("__name__")).partition(".")[0] in _MACHINERY:
        return None
    return choose(importer)


def _submodule(root: ModuleType, name: str) -> ModuleType:
    module: Any = root
    path, *parts = name.split(".")
    for part in parts:
        path += f".{part}"
        is_view = isinstance(module, ModuleView)
        module = module._imported(part) if is_view else getattr(module, part, None)
        if not isinstance(module, ModuleType):
            return _real_module(root, name, missing=path)
    return module


def _real_module(root: ModuleType, name: str, missing: str) -> ModuleType:
    """A root with the real package's path has that package's other modules too."""
    if "__path__" in vars(root):
        try:
            return _stock_import_module(name)
        except ModuleNotFoundError as error:
            # `pydoc.locate` goes by the error's name, which must not be a parent that we have.
            if not missing.startswith(f"{error.name}."):
                raise
    raise ModuleNotFoundError(f"No module named {missing!r}", name=missing)
