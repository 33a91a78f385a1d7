"""What a managed call of `train` keeps in Python: its hooks' data and the global generators."""

import base64
import contextlib
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

from estimator_harness.estimator import seeding
from estimator_harness.loop.state import RunState
from estimator_harness.scripts import randomness
from estimator_harness.scripts.object_state import ObjectState
from estimator_harness.storage.checkpoint_folder import CheckpointFolder

_FILE = "python.pickle"


class PythonState:
    """An input that calls Python draws on threads of its own, ahead of the steps.

    A resume then brings the generators back by replaying that input, and nothing else may touch
    them.
    """

    def __init__(self, objects: ObjectState, state: RunState, *, calls_python: bool) -> None:
        self._objects, self._state, self._calls_python = objects, state, calls_python
        self._first_globals = randomness.dump_globals()
        self._listeners_have_drawn = False

    def dump(self) -> str:
        data = pickle.dumps((self._objects.changes(), randomness.dump_globals()))
        return base64.b64encode(zlib.compress(data)).decode()

    def load(self, text: str, *, with_globals: bool = False) -> None:
        changes, of_globals = pickle.loads(zlib.decompress(base64.b64decode(text)))
        self._objects.apply(changes)
        if with_globals or not self._calls_python:
            randomness.load_globals(of_globals)

    def save(self, session: Any, folder: CheckpointFolder) -> None:
        folder.write(_FILE, self.dump().encode())

    def restore(self, session: Any, folder: CheckpointFolder) -> None:
        call = self._state.call
        later = call.python_state if call and call.stock_step == self._state.step else None
        self.load(later or folder.read(_FILE).decode(), with_globals=not self.input_has_drawn())

    def input_has_drawn(self) -> bool:
        return self._calls_python and randomness.settled_globals() != self._first_globals

    @contextlib.contextmanager
    def apart_from_the_input(self, seed: int) -> Iterator[None]:
        if not self._calls_python:
            yield
            return
        has_drawn = self.input_has_drawn()
        with seeding.own_globals(seed), seeding.apart_from_training(seed):
            before = seeding.globals_state()
            yield
            self._listeners_have_drawn |= has_drawn and seeding.globals_state() != before

    def inexact_causes(self) -> Iterator[str]:
        if self._listeners_have_drawn:
            yield (
                "the training input and an evaluation beside it both draw from Python's or "
                "NumPy's global generator (give one of them a generator of its own)"
            )
        for path in self._objects.iterators():
            yield f"a hook uses the iterator `{path.rpartition('.')[2]}`, whose place is not saved"
