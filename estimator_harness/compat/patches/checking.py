"""Finds the targets of the table's patches that the installed packages lack."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator

from estimator_harness.compat import versions
from estimator_harness.compat.patches import patching, table


def missing_targets() -> Iterator[str]:
    """Yields a sentence for each. It imports every module that the table names but Horovod's."""
    version = versions.minor(importlib.import_module("tensorflow").__version__)
    for patch in table.PATCHES:
        if version < patch.since:
            continue
        for target in patching.targets_of(patch):
            # A Horovod that was built for another TensorFlow may crash the process.
            if not target.module.startswith("horovod.") and not _exists(target):
                name = f"{target.module_name}.{target.name}"
                yield f"{name} is missing. It is needed for {patch.owner}."


def tensorflow_1_failure() -> str | None:
    """Turns TensorFlow 1 mode on, since that is what reads its lists of targets."""
    from estimator_harness.compat.tf1 import mode

    try:
        mode.enable()
        for module in table.TENSORFLOW_1.listed_in:
            importlib.import_module(f"estimator_harness.{module}")
    except (ImportError, AttributeError, KeyError) as error:
        return f"A name is missing ({error}). It is needed for {table.TENSORFLOW_1.owner}."
    return None


def _exists(target: patching.Target) -> bool:
    try:
        importlib.import_module(target.module_name)
        holder = target.holder()
    except (ImportError, AttributeError):
        return False
    if target.patch.adds_names or hasattr(holder, target.attribute):
        return True
    return target.patch.on_objects and _has_field(holder, target.attribute)


def _has_field(cls: type, name: str) -> bool:
    """Only objects have fields, so this searches the source of the class and its bases.

    RunConfig makes its fields from the names of its arguments, which have no underscore.
    """
    use = re.compile(rf"self\.{name}\b|'{name.removeprefix('_')}',")
    modules = [sys.modules[base.__module__] for base in cls.__mro__]
    in_python = [module for module in modules if getattr(module, "__file__", "").endswith(".py")]
    return any(use.search(inspect.getsource(module)) for module in in_python)
