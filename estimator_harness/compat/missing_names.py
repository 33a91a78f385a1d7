"""Explains the failure when an untested TensorFlow lacks a name that the harness needs.

A run checks no list of such names as it starts, since it would then be refused for a name that it
never uses.
"""

import contextlib
import re
import traceback
from collections.abc import Iterator
from types import ModuleType

from estimator_harness.compat import versions
from estimator_harness.errors import UsageError

_PROVIDERS = ("tensorflow", "tf_keras")
_USERS = ("estimator_harness", "tensorflow_estimator", "tf_keras", "horovod")
# Their frames stand between a name's user and the error: lazy modules, and the import system.
_GO_BETWEENS = ("tensorflow", "importlib", "_frozen_importlib", "wrapt")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        name = _missing_name(error)
        if name is None or (version := versions.untested_tensorflow()) is None:
            raise
        raise UsageError(
            f"estimator-harness needs {name}, which is missing with TensorFlow {version}. Upgrade "
            f"estimator-harness, or install a tested TensorFlow with: {versions.INSTALL_NEWEST}"
        ) from error


def _missing_name(error: ImportError | AttributeError) -> str | None:
    """Returns None for any other error, such as a mistake in the user's own code."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    user = next((name for name in reversed(modules) if _package(name) not in _GO_BETWEENS), "")
    if isinstance(error, ImportError):
        imported = re.match(r"cannot import name '(\w+)'", str(error))
        name = f"{error.name}.{imported[1]}" if imported else str(error.name)
    elif isinstance(error.obj, ModuleType):
        name = f"{error.obj.__name__}.{error.name}"
    elif user.startswith(__package__) and str(error.name).startswith("_"):
        cls = error.obj if isinstance(error.obj, type) else type(error.obj)
        owner = next((base for base in cls.__mro__ if _package(base.__module__) in _PROVIDERS), cls)
        name = f"{owner.__module__}.{owner.__name__}.{error.name}"
    else:
        return None
    return name if _package(user) in _USERS and _package(name) in _PROVIDERS else None


def _package(name: str) -> str:
    return name.partition(".")[0]
