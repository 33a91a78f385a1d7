"""Runs an unedited Estimator script, as `python SCRIPT` or `python -m MODULE` would."""

import dataclasses
import importlib.util
import os
import runpy
import sys

from estimator_harness.compat.early_tf2 import mode as early_tf2
from estimator_harness.compat.tf1 import hints, mode, requirements
from estimator_harness.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Script:
    # A file's path, or a module's name.
    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False


def check(script: Script) -> None:
    if not script.is_module and not os.path.isfile(script.name):
        raise UsageError(f"There is no script {script.name}. Give the path of a Python file.")


def enable_tf1(script: Script) -> None:
    if script.is_module:
        mode.enable(script.name.partition(".")[0])
    else:
        mode.enable(*requirements.packages_of_file(script.name))


def run(script: Script) -> None:
    sys.argv = [script.name, *script.arguments]
    with hints.suggesting(hints.FOR_A_SCRIPT), early_tf2.enabled():
        if script.is_module:
            sys.path[0] = os.getcwd()
            _check_module(script.name)
            runpy.run_module(script.name, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(script.name))
            runpy.run_path(script.name, run_name="__main__")


def _check_module(name: str) -> None:
    """Imports the packages around the module, whose own errors pass through."""
    try:
        spec = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise UsageError(
            f"There is no module '{name}'. Install its package, or give a file's path without -m."
        )
    is_package = spec.submodule_search_locations is not None
    if is_package and importlib.util.find_spec(f"{name}.__main__") is None:
        raise UsageError(f"'{name}' is a package with no __main__.py. Name one of its modules.")
