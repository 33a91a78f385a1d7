"""Reads what earlier releases have stored. Other code sees only today's format.

To change the format, raise FORMAT_VERSION, add a function to each table below whose values
change, and keep a run of the last release in tests/released. Files are upgraded as they are read,
and written in the new format by the next resume.

A script's journal of format 1 had files of another kind. `format_1_calls` and `format_1_pickles`
read those.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.errors import HarnessError

FORMAT_VERSION = 2

Values = dict[str, Any]
ReadConfig = Callable[[], Config]

# Scratch space that a search of format 1 may have left.
OBSOLETE_IN_A_SEARCH = ("questions",)
# A variable's name and signature: a current optimizer's step, or a legacy one's hyperparameter.
_UNUSED_BY_KERAS = re.compile(r"iteration(_\d+)? int64\[\]|[^/]+/[^/]+ float32\[\]")


def _run_from_1(values: Values, read_config: ReadConfig) -> Values:
    values = {**values, "sees_cluster": False}
    if "engine" not in values:  # It is from a release that had Horovod alone.
        with contextlib.suppress(HarnessError):  # Code that needs the config reports its damage.
            return {**values, "engine": "horovod" if read_config().workers > 1 else None}
    return values


# The upgrades, by the version that each starts from.
_RUN_RECORD = {1: _run_from_1}


def run_record(values: Values, version: int, read_config: ReadConfig) -> Values:
    """Upgrades the fields of run.json."""
    for older in range(max(version, 1), FORMAT_VERSION):
        values = _RUN_RECORD[older](values, read_config)
    return values


def run_state(values: Values) -> Values:
    """Upgrades the state in a checkpoint's manifest, which has no version of its own."""
    return {"call": None, "first_step": 0, "interim_steps": [], "hourly_steps": [], **values}


def upgrade_variables(recorded: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    """Drops the variables that a Keras run of format 1 saved, though no op used them.

    An optimizer may also have a real variable of such a name, which the current graph then has.
    """
    recorded = _with_shorter_cell_names(recorded)
    if "keras_weight_names" not in recorded:
        return recorded
    return {
        name: signature
        for name, signature in recorded.items()
        if name in current or not _UNUSED_BY_KERAS.fullmatch(f"{name} {signature}")
    }


def _with_shorter_cell_names(recorded: dict[str, str]) -> dict[str, str]:
    """In format 1, TensorFlow 1 mode kept TensorFlow 2's names for recurrent Keras layers."""
    from estimator_harness.compat.tf1 import keras_cells  # It imports TensorFlow.

    shorter = {longer: name for name, longer in keras_cells.longer_names().items()}
    return {shorter.get(name, name): signature for name, signature in recorded.items()}
