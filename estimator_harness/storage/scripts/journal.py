"""`journal/`: what an unfinished script has done, in the first model_dir that it trained in.

command.json    the command. It is there for as long as the script has not finished.
calls/3.json    the script's fourth call of `train`, `evaluate` or an export
results/        what `predict` and its kind have returned, in lines of JSON
marks/, touched.jsonl, contents/    the history of its files; see `file_history`
"""

import contextlib
import ctypes
import json
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from estimator_harness.errors import RunError
from estimator_harness.storage import files
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.layout import Phase

FOLDER = "journal"
# A file is held and noted before it changes, and a call counts once its files are there.
PHASES = {
    f"{FOLDER}/contents": Phase.BACKUPS,
    FOLDER: Phase.INTENTS,
    f"{FOLDER}/calls": Phase.COMPLETIONS,
}
HISTORY = (f"{FOLDER}/touched.jsonl",)


class ScriptFolder:
    """A folder of a script's resume data, which is valid only while it has its `command.json`."""

    def __init__(self, run: RunDirectory, name: str) -> None:
        self._run, self._store = run, run.store
        self.path = run.path / name
        self.location = run.store.location(self.path)
        self._command = self.path / "command.json"
        self._own_saver = self.path / "own_saver"

    def exists(self) -> bool:
        """In a bucket, it only looks at the working copy."""
        return self.path.exists()

    def read_header(self) -> dict[str, Any] | None:
        """Returns None if `command.json` is missing, or is another user's and unreadable."""
        self._store.fetch(self._command)
        try:
            return dict(json.loads(self._command.read_bytes()))
        except OSError:
            return None
        except (ValueError, TypeError) as error:
            raise self.damaged(error) from None

    def note_own_saver(self) -> None:
        self._own_saver.touch()

    @property
    def has_own_saver(self) -> bool:
        return self._own_saver.exists()

    def damaged(self, cause: object) -> RunError:
        return RunError(
            f"The script can't be resumed from {self.location} ({cause}). Remove that folder to "
            "run it from its start, with the model_dir as it is."
        )

    def remove(self) -> None:
        if self.path.exists() or self._store.names_in(self.path):
            self._store.remove(self._command)
            self._store.remove(self.path)

    def remove_at_exit(self) -> None:
        """Like `remove`, but after Python has shut down, which takes TensorFlow a second or more.

        Otherwise, a script that is killed during the shutdown would look unfinished, but have no
        journal to resume from.
        """
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        for path in reversed(list(self._in_order_of_removal())):  # The last one runs first.
            name = ctypes.c_void_p(libc.strdup(os.fsencode(path)))
            libc["__cxa_atexit"](libc.remove, name, None)

    def _in_order_of_removal(self) -> Iterator[Path]:
        yield self._command
        yield from sorted(self.path.rglob("*"), reverse=True)
        yield self.path


class JournalStore(ScriptFolder):
    def start(self, header: dict[str, Any]) -> None:
        self.remove()
        self.path.mkdir(mode=0o700)
        files.write_json(self._command, {**header, "path": os.path.realpath(self.path)})

    def flush(self) -> None:
        self._run.flush()

    def is_trusted(self) -> bool:
        """Whether this user has written it here, and no other can have changed it."""
        status, header = self.path.stat(), self.read_header() or {}
        is_private = status.st_uid == os.getuid() and not stat.S_IMODE(status.st_mode) & 0o077
        is_in_place = header.get("path") == os.path.realpath(self.path)
        return is_private and is_in_place and self._store.is_local

    def read_calls(self) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        while (file := self._call(len(calls))).exists():
            try:
                calls.append(json.loads(file.read_bytes()))
            except ValueError:
                raise self.damaged(f"{file.name} is damaged") from None
        return calls

    def write_call(self, number: int, call: dict[str, Any]) -> None:
        self._call(number).parent.mkdir(parents=True, exist_ok=True)
        files.write_text(self._call(number), json.dumps(call))
        self.flush()

    def forget_from(self, number: int) -> None:
        """Removes this call and the later ones, the last first."""
        end = number
        while self._call(end).exists():
            end += 1
        for later in reversed(range(number, end)):
            self._store.remove(self._call(later))

    def _call(self, number: int) -> Path:
        return self.path / "calls" / f"{number}.json"

    def create_result(self) -> tuple[str, IO[str]]:
        """Returns its name, and the open file."""
        name = secrets.token_hex(8)
        self._result(name).parent.mkdir(exist_ok=True)
        return name, self._result(name).open("w")

    def read_result(self, name: str) -> list[str] | None:
        with contextlib.suppress(FileNotFoundError):
            return self._result(name).read_text().splitlines()
        return None

    def remove_result(self, name: str) -> None:
        self._result(name).unlink(missing_ok=True)

    def _result(self, name: str) -> Path:
        return self.path / "results" / f"{os.path.basename(name)}.jsonl"
