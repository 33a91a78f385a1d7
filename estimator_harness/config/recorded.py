"""Reads the config that a run has recorded, in which a missing key is damage and no default."""

import contextlib
import re
from pathlib import Path
from typing import Any

from estimator_harness.config import seeds, sources, text
from estimator_harness.config.schema import Config
from estimator_harness.errors import RunError, UsageError

# What every release has written. A key that is added later does not belong here.
_FIRST_KEYS = (
    *("hyperparameters", "data", "seed", "deterministic", "max_steps", "validate_every"),
    *("validation_steps", "input_resume", "checkpoint_every", "checkpoint_every_secs", "metric"),
    *("mode", "keep_latest", "keep_best", "early_stopping", "warm_start", "workers", "hosts"),
    *("max_restarts", "worker_timeout_secs", "accumulate_steps", "gradient_compression"),
    *("precision", "loss_scale", "graph_rewrite", "profile_steps"),
)
# These came together, and `determined` ends the file.
_SEARCH_KEYS = ("threads", "search", "determined")


def read(path: Path) -> Config:
    """A drawn seed is not in the file, and comes back as `seeds.UNKNOWN`."""
    try:
        values = text.read_file(path, is_limited=False)  # It has its aliases written out.
    except UsageError as error:
        raise _damaged(path, str(error).rstrip(".")) from None
    if not values:
        raise _damaged(path, "it is empty")
    if missing := _missing_keys(values):
        raise _damaged(path, f"it is cut short, or has lost the key '{missing[0]}'")
    return sources.resolve([values, {"seed": seeds.UNKNOWN} if values["seed"] is None else None])


def read_drawn_seed(path: Path) -> int | None:
    """None if the file is missing, damaged or another user's."""
    with contextlib.suppress(OSError):
        if found := re.fullmatch(rb"seed: (\d{10,39})\r?\n", path.read_bytes()):
            return int(found[1])
    return None


def _missing_keys(values: dict[Any, Any]) -> list[str]:
    expected = _FIRST_KEYS + (_SEARCH_KEYS if values.keys() & _SEARCH_KEYS else ())
    missing = [key for key in expected if key not in values]
    return [*missing, "determined"] if values.get("determined", {}) is None else missing


def _damaged(path: Path, cause: str) -> RunError:
    return RunError(
        f"{path} is damaged ({cause}), so the config that the work there was done with is not "
        "known. Restore it from a backup, or start over in another run directory; warm_start can "
        "bring the weights from a checkpoint's prefix."
    )
