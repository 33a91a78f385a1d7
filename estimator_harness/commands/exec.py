"""Runs an unedited Estimator script, as `python SCRIPT` would."""

import os
import runpy
import sys
from collections.abc import Sequence

from estimator_harness.errors import UsageError


def run_script(script: str, arguments: Sequence[str]) -> None:
    if not os.path.isfile(script):
        raise UsageError(f"There is no script {script}. Give the path of a Python file.")
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")
