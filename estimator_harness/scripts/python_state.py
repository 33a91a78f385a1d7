"""What a managed call of `train` keeps in Python: its hooks' data and the global generators."""

import contextlib
import json
from collections.abc import Iterator

from estimator_harness.compat.tf_types import Session
from estimator_harness.estimator import seeding
from estimator_harness.loop.state import RunState
from estimator_harness.objects.state import ObjectState
from estimator_harness.scripts import randomness
from estimator_harness.scripts.managed_dir import unsaved_cause
from estimator_harness.scripts.randomness import Randomness
from estimator_harness.scripts.replay import format_1
from estimator_harness.storage.checkpoint_folder import CheckpointFolder

_FILE = "python.json"


class PythonState:
    """Saves and restores the state of the hooks' objects and of the global generators.

    An input that calls Python draws random numbers on its own threads, ahead of the steps. A resume
    then restores the generators by replaying that input, so nothing else may touch them.
    """

    def __init__(
        self,
        objects: ObjectState,
        state: RunState,
        source: Randomness,
        *,
        calls_python: bool,
        is_own: bool,
    ) -> None:
        """With `is_own`, this worker keeps its state, and ignores that of rank 0's listeners."""
        self._is_own = is_own
        self._objects, self._state, self._calls_python = objects, state, calls_python
        self._randomness, self._first_globals = source, randomness.globals_state()
        self._listeners_have_drawn = False

    def dump(self) -> str:
        """Returns the state encrypted, since a hook's own generator could reveal noise too."""
        state = {"objects": self._objects.changes(), "globals": randomness.globals_state()}
        return json.dumps({"sealed": self._randomness.seal(state)})

    def load(self, text: str, *, with_globals: bool = False) -> None:
        if text.startswith("{"):
            state = self._randomness.unseal(json.loads(text)["sealed"])
            self._objects.apply(state["objects"])
            of_globals = state["globals"]
        else:
            pickles, of_globals = format_1.read_python_state(text)
            format_1.apply_pickles(self._objects, pickles)
        if with_globals or not self._calls_python:
            randomness.set_globals_state(of_globals)

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        folder.write(_FILE, self.dump().encode())

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        call = self._state.call
        is_newer = call is not None and call.stock_step == self._state.step and not self._is_own
        text = call.python_state if call and is_newer else None
        try:
            text = text or folder.read(_FILE).decode()
        except FileNotFoundError:
            text = folder.read(format_1.PYTHON_STATE_FILE).decode()
        self.load(text, with_globals=not self.input_has_drawn())

    def input_has_drawn(self) -> bool:
        return self._calls_python and randomness.settled_globals() != self._first_globals

    @contextlib.contextmanager
    def apart_from_the_input(self, seed: int) -> Iterator[None]:
        if not self._calls_python:
            yield
            return
        has_drawn = self.input_has_drawn()
        with seeding.own_globals(seed), seeding.isolated_rng(seed):
            before = seeding.globals_state()
            yield
            self._listeners_have_drawn |= has_drawn and seeding.globals_state() != before

    def inexact_causes(self) -> Iterator[str]:
        if self._listeners_have_drawn:
            yield (
                "the training input and an evaluation beside it both draw from Python's or "
                "NumPy's global generator (give one of them a generator of its own)"
            )
        yield from map(unsaved_cause, self._objects.unsaved)
