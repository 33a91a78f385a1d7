"""How a search's trial asks, after each validation, whether to go on.

It is done with files, because the trial's first worker may be on another host.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from estimator_harness.cluster.collective import Collective
from estimator_harness.loop.state import Validation
from estimator_harness.storage import files

_POLL_SECS = 0.002


class PruningClient:
    """The trial's end. It needs no time limit, since a trial dies with its search."""

    def __init__(self, folder: Path, metric: str, collective: Collective) -> None:
        self._folder = folder
        self._metric = metric
        self._collective = collective

    def stops_at(self, validation: Validation) -> bool:
        """Every worker calls it."""
        verdict = self._collective.rank == 0 and self._ask(validation)
        return self._collective.exchange("pruning", verdict)[0]

    def _ask(self, validation: Validation) -> bool:
        question = self._folder / f"{validation.step}.question"
        files.write_json(question, validation.metrics[self._metric], durable=False)
        answer = question.with_suffix(".answer")
        # A listing, because a network file system remembers that a name was missing.
        while answer.name not in os.listdir(self._folder):
            time.sleep(_POLL_SECS)
        return bool(json.loads(answer.read_bytes()))


def open_questions(folder: Path) -> Iterator[tuple[int, float]]:
    """The search's end: each step that a trial waits at, with its metric."""
    for question in folder.glob("*.question"):
        with contextlib.suppress(FileNotFoundError):
            yield int(question.stem), json.loads(question.read_bytes())


def answer(folder: Path, step: int, *, stop: bool) -> None:
    (folder / f"{step}.question").unlink(missing_ok=True)
    files.write_json(folder / f"{step}.answer", stop, durable=False)
