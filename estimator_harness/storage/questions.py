"""The folder in which a search's trial asks, after each validation, whether it is pruned.

It is done with files, because the trial's rank 0 may be on another host.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from estimator_harness.storage import files

_POLL_SECS = 0.002


def reset(folder: Path) -> None:
    files.remove(folder)
    folder.mkdir(parents=True)


def ask(folder: Path, step: int, metric: float) -> bool:
    """The trial's end. It needs no time limit, since a trial dies with its search."""
    question = folder / f"{step}.question"
    files.write_json(question, metric, durable=False)
    answer = question.with_suffix(".answer")
    # A listing, because a network file system remembers that a name was missing.
    while answer.name not in os.listdir(folder):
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
