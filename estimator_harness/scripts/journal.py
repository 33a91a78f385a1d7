"""Follows a script through its calls on one model_dir: which have finished, and which is next.

A resume runs the script from its first line. Each call that the journal has an outcome for gets
that outcome, and the first that has none goes on from its last checkpoint.
"""

import dataclasses
import os
from typing import Any

from estimator_harness.compat import script_seams
from estimator_harness.logs import logger
from estimator_harness.scripts.calls import Outcome, TrainStart
from estimator_harness.storage.model_dir import ModelDir


class Journal:
    def __init__(self, model_dir: ModelDir, command: dict[str, Any]) -> None:
        self._model_dir, self._store, self._command = model_dir, model_dir.calls, command
        # Whether the files are this script's, and may be read and written.
        self.is_open = False
        # The calls of `train` so far, and the other calls since the last of them.
        self._trains = self._others = 0
        self._pointer_was_read = False
        # Entries that count only if the script trains again: those before its first call of
        # `train`, and those from a failed one on.
        self._pending: dict[str, dict[str, Any]] = {}
        self.has_unfinished_call = False

    def is_on_disk(self) -> bool:
        return self._store.read_command() == self._command

    def has_finished_calls(self) -> bool:
        return "outcome" in (self._store.read("0") or {})

    def first_step_on_disk(self) -> int:
        entry = self._store.read("0")
        return entry["start"]["first_step"] if entry else 0

    def is_overtaken(self) -> bool:
        """Whether some other program has trained in the model_dir since the script stopped."""
        latest = script_seams.latest_checkpoint(str(self._model_dir.path))
        if latest is None or self._model_dir.has_published(latest) or self._store.has_own_saver:
            return False
        return self._model_dir.name_of(latest) != (self._store.read("0") or {}).get("prefix")

    def upcoming(self) -> dict[str, Any] | None:
        """The entry of the next call of `train`, if an earlier start of the script has made it."""
        return self._store.read(str(self._trains)) if self.is_open else None

    def view(self, *, is_the_scripts_read: bool) -> str | None:
        """The `checkpoint` file as it was when the script first came this far."""
        self._pointer_was_read |= is_the_scripts_read
        return self._store.view(self._trains) if self.upcoming() else None

    def replay_other(self, signature: str) -> Outcome | None:
        entry = self._store.read(self._other_name()) if self.is_open else None
        if entry is None or entry["signature"] != signature:
            return None
        self._others += 1
        return Outcome(**entry["outcome"])

    def add_other(self, signature: str, outcome: Outcome) -> None:
        name, entry = self._other_name(), {"signature": signature, "outcome": vars(outcome)}
        self._others += 1
        if self.is_open and not self.has_unfinished_call:
            self._store.write(name, entry)
        else:
            self._pending[name] = entry

    def replay_train(self, signature: str) -> Outcome | None:
        entry = self.upcoming()
        if entry and entry["signature"] != signature:
            logger.warning(
                "The script now calls %s where it called %s before it stopped. From here on it "
                "runs anew, on the latest checkpoint in %s.",
                *(signature, entry["signature"], self._model_dir.location),
            )
            self._store.forget_from(self._trains)
        elif entry and "outcome" in entry:
            self._next_train()
            return Outcome(**entry["outcome"])
        return None

    def unfinished_start(self, model_dir: str) -> TrainStart | None:
        if (entry := self.upcoming()) is None:
            return None
        prefix = entry["prefix"] and os.path.join(model_dir, entry["prefix"])
        return TrainStart(model_dir=model_dir, prefix=prefix, **entry["start"])

    def add_start(self, signature: str, start: TrainStart) -> None:
        if not self.is_open:
            if self._store.read_command() not in (None, self._command):
                logger.warning(
                    "Another command has stopped midway in %s. This one does not resume it, but "
                    "starts from the latest checkpoint there.",
                    self._model_dir.location,
                )
            self._store.start(self._command)
            self.is_open = True
        for name, entry in self._pending.items():
            self._store.write(name, entry)
        self._pending.clear()
        if self._pointer_was_read:
            self._store.write_view(self._trains, start.prefix)
        fields = dataclasses.asdict(start)
        del fields["model_dir"], fields["prefix"]  # The folder may move.
        prefix = start.prefix and self._model_dir.name_of(start.prefix)
        entry = {"signature": signature, "prefix": prefix, "start": fields}
        self._store.write(str(self._trains), entry)

    def write_failed_call(self) -> None:
        """The script has caught its error and trains on, so a resume must raise it again."""
        if self.has_unfinished_call:
            name = str(self._trains - 1)
            self._store.write(name, self._pending.pop(name))
            self.has_unfinished_call = False

    def add_outcome(self, outcome: Outcome) -> None:
        name, entry = str(self._trains), {**(self.upcoming() or {}), "outcome": vars(outcome)}
        if outcome.error is None:
            self._store.write(name, entry)
        else:  # If the script ends here, its next start goes on with this call.
            self._pending[name], self.has_unfinished_call = entry, True
        self._next_train()

    def _next_train(self) -> None:
        self._trains, self._others, self._pointer_was_read = self._trains + 1, 0, False

    def _other_name(self) -> str:
        return f"{self._trains}-{self._others}"
