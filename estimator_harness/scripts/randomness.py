"""Where a managed script's random numbers come from, wherever it has set no seed itself."""

import base64
import contextlib
import hashlib
import json
import random
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from estimator_harness.compat.patches.patching import overriding
from estimator_harness.config import seeds

_MAX_OP_SEED = 2**31 - 2
_QUIET_SECS, _MAX_WAIT_SECS = 0.02, 1.0

# The place in the stream of op seeds, and the state of the global generators, as JSON.
RandomState = dict[str, Any]


class Randomness:
    """Python's and NumPy's global generators, and the seeds of TensorFlow's unseeded ops.

    A graph seed would give every call of `train` the same shuffle, and every Estimator the same
    first weights. So ops take their seeds from one stream, which goes on from graph to graph.
    If the seed was drawn, the result of `dump` reveals no random number to anyone who lacks it.
    """

    def __init__(self, seed: int, task: int = 0) -> None:
        """Where the script sets no seed, each `task` draws other numbers, as in a stock cluster."""
        self.task = task
        # By global generator: the arguments with which the script last seeded it.
        self.seedings: dict[str, str] = {}
        # Those of them that no call has taken over since.
        self._as_seeded: set[str] = set()
        # The global generators that the script has seeded itself before it drew from them.
        self._seeded_by_the_script: set[str] = set()
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        self.seed, self._generators = seed, 0
        self.move_to("drawn" if seeds.is_drawn(seed) else seed)
        if self.task:
            seed = seeds.derive(
                seed, "task", self.task, bits=31 if not seeds.is_drawn(seed) else 128
            )
        if "python" not in self._seeded_by_the_script:
            random.seed(seeds.derive(seed, "python") if seeds.is_drawn(seed) else seed)
        if "numpy" not in self._seeded_by_the_script:
            words = [seeds.derive(seed, "numpy", number, bits=32) for number in range(4)]
            np.random.seed(words if seeds.is_drawn(seed) else seed)
        self._first = self.position, globals_state()

    def has_drawn(self) -> bool:
        """Whether anything that the script has done so far depends on the seed."""
        position, first = self._first
        untouched = {"python", "numpy"} - self._seeded_by_the_script
        now = globals_state()
        has_moved = position != self.position or self._generators > 0
        return has_moved or any(now[name] != first[name] for name in untouched)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Seeds the generators that the script makes with no seed, and notes its own seeding."""
        stock_generator = np.random.default_rng

        def default_rng(seed: Any = None) -> np.random.Generator:
            if seed is None:
                self._generators += 1
                task = [self.task] if self.task else []
                seed = seeds.derive(self.seed, "generator", self._generators, *task)
            return stock_generator(seed)

        def noting(name: str, stock: Callable[..., None]) -> Callable[..., None]:
            def seed(*args: Any, **kwargs: Any) -> None:
                if globals_state()[name] == self._first[1][name]:
                    self._seeded_by_the_script.add(name)
                self.seedings[name] = repr([*args, *kwargs.values()])
                self._as_seeded.add(name)
                stock(*args, **kwargs)

            return seed

        with (
            overriding(np.random, default_rng=default_rng, seed=noting("numpy", np.random.seed)),
            overriding(random, seed=noting("python", random.seed)),
        ):
            yield

    @contextlib.contextmanager
    def as_task(self, task: int) -> Iterator[None]:
        former, self.task = self.task, task
        try:
            yield
        finally:
            self.task = former

    def own_globals(self, chiefs_seedings: dict[str, str], *identity: object) -> dict[str, Any]:
        """States for a task's own input, of the generators that are not seeded like the chief's."""
        seed, now = self.seed_for(*identity), globals_state()
        words = [seeds.derive(seed, "numpy", word, bits=32) for word in range(4)]
        new = state_of(
            random.Random(seed).getstate(), np.random.RandomState(words).get_state(), None
        )
        return {
            name: now[name] if name in self._as_seeded else new[name]
            for name in ("python", "numpy")
            if name not in self.seedings or self.seedings[name] != chiefs_seedings.get(name)
        }

    def next_op_seeds(self) -> tuple[int, int]:
        self._count += 1
        if not seeds.is_drawn(self.seed):
            return self.position
        bits = seeds.derive(self.seed, "op", *self.position, bits=124)
        return 2**62 + bits // 2**62, bits % 2**62  # The first seed's width marks it as secret.

    def seed_for(self, *identity: object) -> int:
        """A seed for the global generators."""
        if seeds.is_drawn(self.seed):
            return seeds.derive(self.seed, "globals", *identity)
        return _derive(*identity)

    @property
    def position(self) -> tuple[int, int]:
        return self._stream, self._count

    def move_to(self, *identity: object) -> None:
        """Starts the stream of op seeds that follows from `identity` alone."""
        self._stream, self._count = _derive(*identity), 0

    def dump(self) -> RandomState:
        position = [self._stream, self._count, self._generators]
        return {"position": position, "globals": self.seal(globals_state())}

    def load(self, state: RandomState) -> None:
        self._stream, self._count, self._generators = state["position"]
        self._as_seeded.clear()
        set_globals_state(self.unseal(state["globals"]))

    def seal(self, value: Any) -> str:
        """Encrypts JSON with the seed, since a generator's state reveals all its future draws."""
        nonce = secrets.token_bytes(16)
        return base64.b64encode(nonce + self._masked(json.dumps(value).encode(), nonce)).decode()

    def unseal(self, text: str) -> Any:
        data = base64.b64decode(text)
        return json.loads(self._masked(data[16:], data[:16]))

    def _masked(self, data: bytes, nonce: bytes) -> bytes:
        mask = hashlib.shake_256(b"%d " % self.seed + nonce).digest(len(data))
        return (np.frombuffer(data, np.uint8) ^ np.frombuffer(mask, np.uint8)).tobytes()


def _derive(*identity: object) -> int:
    digest = hashlib.sha256(repr(identity).encode()).digest()
    return int.from_bytes(digest[:8], "little") % _MAX_OP_SEED + 1


def globals_state() -> dict[str, Any]:
    keras = _keras_source()
    return state_of(random.getstate(), np.random.get_state(), keras and keras.getstate())


def state_of(python: Any, numpy: Any, keras: Any) -> dict[str, Any]:
    """Converts the results of `getstate` and `get_state` to JSON."""

    def of_python(state: Any) -> list[Any]:
        return [state[0], _as_text(state[1]), state[2]]

    return {
        "python": of_python(python),
        "numpy": [numpy[0], _as_text(numpy[1]), *numpy[2:]],
        "keras": keras and of_python(keras),
    }


def set_globals_state(state: dict[str, Any]) -> None:
    def for_python(version: int, words: str, gaussian: float | None) -> tuple[Any, ...]:
        return version, tuple(_from_text(words).tolist()), gaussian

    kind, words, *rest = state["numpy"]
    random.setstate(for_python(*state["python"]))
    np.random.set_state((kind, _from_text(words), *rest))
    if state["keras"] and (keras := _keras_source()):
        keras.setstate(for_python(*state["keras"]))


def settled_globals() -> dict[str, Any]:
    """Returns the generators' state once the input's threads have filled their buffers."""
    deadline, before, state = time.monotonic() + _MAX_WAIT_SECS, None, globals_state()
    while state != before and time.monotonic() < deadline:
        time.sleep(_QUIET_SECS)
        before, state = state, globals_state()
    return state


def _as_text(words: Any) -> str:
    return base64.b64encode(np.asarray(words, "<u4").tobytes()).decode()


def _from_text(text: str) -> Any:
    return np.frombuffer(base64.b64decode(text), "<u4")


def _keras_source() -> random.Random | None:
    """The generator that `keras.utils.set_random_seed` gives to initialisers."""
    has_made_a_call = "estimator_harness.compat.private.keras_state" in sys.modules
    if not has_made_a_call:
        return None
    from estimator_harness.compat.private import keras_state

    return keras_state.keras_seed_source()
