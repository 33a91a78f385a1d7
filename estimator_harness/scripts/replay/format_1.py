"""Replays the calls that a script had finished under format 1, up to the one that it stopped in.

That format kept a journal in each model_dir, and knew a call by its limits alone. It has no history
of the files, so only the `checkpoint` file is shown as it was. The unfinished call, and all after
it, go into a journal of today's kind.
"""

import base64
import os
import zlib
from typing import Any

from estimator_harness.compat.patches.script_calls import Call
from estimator_harness.scripts import randomness
from estimator_harness.scripts.calls import TRAIN, Outcome, TrainStart
from estimator_harness.scripts.randomness import Randomness, RandomState
from estimator_harness.storage.migrations import format_1_pickles
from estimator_harness.storage.migrations.format_1_calls import Format1Calls
from estimator_harness.storage.scripts.portable_paths import movable_folder

PYTHON_STATE_FILE = "python.pickle"


class Format1Journal:
    def __init__(self, store: Format1Calls, source: Randomness) -> None:
        self._store, self._randomness = store, source
        # The calls of `train` so far, and the other calls since the last of them.
        self._trains = self._others = 0

    def upcoming_train(self) -> dict[str, Any] | None:
        return self._store.read(str(self._trains))

    def view(self) -> str | None:
        """The `checkpoint` file as it was when the script first came this far."""
        return self._store.view(self._trains) if self.upcoming_train() else None

    def replay(self, kind: str, call: Call) -> Outcome | None:
        from estimator_harness.scripts.replay.outcomes import encode, encode_error

        name = str(self._trains) if kind == TRAIN else f"{self._trains}-{self._others}"
        entry = self._store.read(name)
        if entry is None or entry["signature"] != _signature(kind, call) or "outcome" not in entry:
            return None
        if kind == TRAIN:
            self._next_train()
        else:
            self._others += 1
        outcome = entry["outcome"]
        return Outcome(
            random=self._random_state(outcome["random"]),
            value=encode(outcome["value"]),
            error=outcome["error"] and encode_error(outcome["error"]),
            pickles=outcome["objects"],
        )

    def take_unfinished(self, call: Call) -> TrainStart | None:
        """Returns the start of the stopped call of `train`, if `call` is that call.

        Use it when `replay` has no outcome for the call. No later call is replayed.
        """
        entry, folder = self.upcoming_train(), call.estimator.model_dir
        self._next_train()
        if entry is None:
            return None
        if entry["signature"] != _signature(TRAIN, call):
            self._store.remove()
            return None
        start = {**entry["start"], "random": self._random_state(entry["start"]["random"])}
        prefix = entry["prefix"] and os.path.join(folder, entry["prefix"])
        return TrainStart(model_dir=folder, prefix=prefix, **start)

    def _next_train(self) -> None:
        self._trains, self._others = self._trains + 1, 0

    def _random_state(self, data: bytes) -> RandomState:
        stream, count, of_globals = format_1_pickles.loads(data)
        sealed = self._randomness.seal(_globals_state(of_globals))
        return {"position": [stream, count, 0], "globals": sealed}


def read_python_state(text: str) -> tuple[dict[str, bytes], dict[str, Any]]:
    """A checkpoint's pickles of changed values, and the state of the global generators."""
    pickles, of_globals = format_1_pickles.loads(zlib.decompress(base64.b64decode(text)))
    return pickles, _globals_state(of_globals)


def apply_pickles(objects: Any, pickles: dict[str, bytes]) -> None:
    """`objects` is an ObjectState."""
    for path, data in pickles.items():
        try:
            objects.assign(path, format_1_pickles.loads(data, movable_folder()))
        except (ValueError, TypeError):
            objects.unsaved.append(path.rpartition(".")[2])


def _globals_state(data: bytes) -> dict[str, Any]:
    return randomness.state_of(*format_1_pickles.loads(data))


def _signature(kind: str, call: Call) -> str:
    given = call.arguments
    if kind == TRAIN:
        return f"train(steps={given['steps']}, max_steps={given['max_steps']})"
    checkpoint = os.path.basename(os.fsdecode(given["checkpoint_path"] or ""))
    return f"{kind}(name={given.get('name')}, steps={given.get('steps')}, checkpoint={checkpoint})"
