"""`calls/`: what an unfinished script has asked of the Estimators of one model_dir.

    command.json   the command. It is there for as long as the script has not finished.
    3.call         the script's fourth call of `train`, counted from 0
    3-0.call       the first evaluation or export between that call and the one before
    3/             the model_dir's `checkpoint` file as it was before that call

An entry is a pickled dict, since it holds what a script's calls return and raise.
"""

import ctypes
import json
import os
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator_harness.errors import RunError
from estimator_harness.storage import files, stock_names
from estimator_harness.storage.bucket import mirror, writer

# The checkpoints of views are given up once less than this share of the disk is free.
_MIN_FREE_SHARE = 0.1


class CallStore:
    def __init__(self, path: Path, model_dir: Path) -> None:
        self._path, self._model_dir = path, model_dir
        self._location = mirror.location(path)
        self._command = path / "command.json"
        self._own_saver = path / "own_saver"

    def read_command(self) -> dict[str, Any] | None:
        mirror.refresh(self._command)
        return json.loads(self._command.read_bytes()) if self._command.is_file() else None

    def start(self, command: dict[str, Any]) -> None:
        self.remove()
        self._path.mkdir()
        files.write_json(self._command, command)

    def read(self, name: str) -> dict[str, Any] | None:
        file = self._path / f"{name}.call"
        try:
            return pickle.loads(file.read_bytes()) if file.exists() else None
        except (pickle.UnpicklingError, EOFError) as error:
            raise RunError(
                f"{mirror.location(file)} is damaged ({error}). Remove {self._location} to run the "
                "script from its start, with the model_dir as it is."
            ) from None

    def write(self, name: str, entry: dict[str, Any]) -> None:
        with files.replacing(self._path / f"{name}.call") as file:
            pickle.dump(entry, file)
        writer.upload_changes(self._path)

    def forget_from(self, number: int) -> None:
        """Removes the calls of `train` from this one on, and what came after it, last first."""
        numbered = (
            (each.name.split(".")[0].split("-"), each) for each in self._path.glob("[0-9]*")
        )
        for (train, *between), path in sorted(numbered, key=lambda pair: -int(pair[0][0])):
            if int(train) > number or (int(train) == number and not between):
                files.remove(path)

    def note_own_saver(self) -> None:
        self._own_saver.touch()

    @property
    def has_own_saver(self) -> bool:
        return self._own_saver.exists()

    def write_view(self, number: int, latest: str | None) -> None:
        """Keeps what the model_dir's `checkpoint` file says now, and the checkpoint it names."""
        folder = self._path / str(number)
        folder.mkdir(exist_ok=True)
        if latest is None:
            (folder / "none").touch()  # A bucket keeps no empty folder.
            return
        files.write_text(folder / "checkpoint", (self._model_dir / "checkpoint").read_text())
        files.write_text(folder / "latest", os.path.relpath(latest, self._model_dir))
        disk = shutil.disk_usage(folder)
        if disk.free > disk.total * _MIN_FREE_SHARE:
            for file in stock_names.files_of(latest):
                files.link_or_copy(file, folder / file.name)

    def view(self, number: int) -> str | None:
        """The file that stands for `checkpoint` before that call. It may not exist."""
        folder = self._path / str(number)
        if not (folder / "latest").exists():
            return str(folder / "checkpoint") if folder.exists() else None
        original = self._model_dir / (folder / "latest").read_text()
        kept = stock_names.files_of(folder / original.name)
        lacks_a_file = any(not original.with_name(file.name).exists() for file in kept)
        if stock_names.is_whole(original) and not lacks_a_file:
            return str(folder / "checkpoint")
        if not kept:
            raise RunError(
                f"To resume, the script needs {original} again, which the disk had no room to "
                f"keep. Remove {self._location} to run it from its start, with the model_dir as "
                "it is."
            )
        stock_names.write_pointer(
            folder / "kept", [os.path.relpath(folder / original.name, self._model_dir)]
        )
        return str(folder / "kept")

    def remove(self) -> None:
        writer.remove(self._command)
        writer.remove(self._path)
        self._command.unlink(missing_ok=True)
        files.remove(self._path)

    def remove_at_exit(self) -> None:
        """Like `remove`, but after Python has shut down, which takes TensorFlow a second or more.

        A script that was killed in that time would otherwise seem unfinished, and yet start anew.
        """
        if mirror.mirror_of(self._path):  # No request can be made by then.
            self.remove()
            return
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        for path in reversed(list(self._in_order_of_removal())):  # The last one runs first.
            name = ctypes.c_void_p(libc.strdup(os.fsencode(path)))
            libc["__cxa_atexit"](libc.remove, name, None)

    def _in_order_of_removal(self) -> Iterator[Path]:
        yield self._command
        yield from sorted(self._path.rglob("*"), reverse=True)
        yield self._path
