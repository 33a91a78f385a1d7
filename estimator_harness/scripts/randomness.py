"""Where a managed script's random numbers come from, wherever it has set no seed itself."""

import hashlib
import pickle
import random
import sys
import time

import numpy as np

_MAX_OP_SEED = 2**31 - 2
_QUIET_SECS, _MAX_WAIT_SECS = 0.02, 1.0


class Randomness:
    """Python's and NumPy's global generators, and the seeds of TensorFlow's unseeded ops.

    A graph seed would give every call of `train` the same shuffle, and every Estimator the same
    first weights. So ops take their seeds from one stream, which goes on from graph to graph.
    """

    def __init__(self, seed: int) -> None:
        self.move_to(seed)
        random.seed(seed)
        np.random.seed(seed)

    def next_op_seeds(self) -> tuple[int, int]:
        self._count += 1
        return self._stream, self._count

    @property
    def position(self) -> tuple[int, int]:
        return self._stream, self._count

    def move_to(self, *identity: object) -> None:
        """Starts the stream of op seeds that follows from `identity` alone."""
        self._stream, self._count = derive(*identity), 0

    def dump(self) -> bytes:
        return pickle.dumps((self._stream, self._count, dump_globals()))

    def load(self, data: bytes) -> None:
        self._stream, self._count, of_globals = pickle.loads(data)
        load_globals(of_globals)


def derive(*identity: object) -> int:
    digest = hashlib.sha256(repr(identity).encode()).digest()
    return int.from_bytes(digest[:8], "little") % _MAX_OP_SEED + 1


def dump_globals() -> bytes:
    keras = _keras_source()
    return pickle.dumps((random.getstate(), np.random.get_state(), keras and keras.getstate()))


def load_globals(data: bytes) -> None:
    python, numpy, of_keras = pickle.loads(data)
    random.setstate(python)
    np.random.set_state(numpy)
    if of_keras and (keras := _keras_source()):
        keras.setstate(of_keras)


def settled_globals() -> bytes:
    """Their state once an input's threads have filled their buffers, and have stopped drawing."""
    deadline, before, state = time.monotonic() + _MAX_WAIT_SECS, b"", dump_globals()
    while state != before and time.monotonic() < deadline:
        time.sleep(_QUIET_SECS)
        before, state = state, dump_globals()
    return state


def _keras_source() -> random.Random | None:
    """The generator that `keras.utils.set_random_seed` gives to initialisers."""
    if "tensorflow" not in sys.modules:
        return None
    from estimator_harness.compat import internals

    return internals.keras_seed_source()
