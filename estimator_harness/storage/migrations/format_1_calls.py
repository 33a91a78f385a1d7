"""`calls/`: the journal that format 1 kept in each model_dir, which is only read.

3.call      the script's fourth call of `train`, as a pickled dict
3-0.call    the first evaluation or export between that call and the one before
3/          the model_dir's `checkpoint` file as it was before that call, and its checkpoint
"""

import os
from pathlib import Path
from typing import Any

from estimator_harness.storage import stock_names
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.migrations import format_1_pickles
from estimator_harness.storage.scripts.journal import ScriptFolder


class Format1Calls(ScriptFolder):
    def __init__(self, run: RunDirectory, model_dir: Path) -> None:
        super().__init__(run, "calls")
        self._model_dir = model_dir

    def read(self, name: str) -> dict[str, Any] | None:
        file = self.path / f"{name}.call"
        try:
            return format_1_pickles.loads(file.read_bytes()) if file.exists() else None
        except ValueError as error:
            raise self.damaged(f"{file.name}: {error}") from None

    def view(self, number: int) -> str | None:
        """The file that stands for `checkpoint` before that call. It may not exist."""
        folder = self.path / str(number)
        if not (folder / "latest").exists():
            return str(folder / "checkpoint") if folder.exists() else None
        original = self._model_dir / (folder / "latest").read_text()
        kept = stock_names.files_of(folder / original.name)
        lacks_a_file = any(not original.with_name(file.name).exists() for file in kept)
        if stock_names.is_whole(original) and not lacks_a_file:
            return str(folder / "checkpoint")
        if not kept:
            raise self.damaged(f"it needs {original} again, which the disk had no room to keep")
        stock_names.write_pointer(
            folder / "kept", [os.path.relpath(folder / original.name, self._model_dir)]
        )
        return str(folder / "kept")
