"""The random numbers that building a model takes, which a skipped build must take too.

Its initializers draw seeds, though an evaluation never runs them.
"""

import dataclasses
import random
from typing import Any

from estimator_harness.compat.private import keras_state
from estimator_harness.scripts.randomness import Randomness, globals_state

_MAX_KERAS_SEEDS = 100_000


@dataclasses.dataclass(frozen=True)
class Draws:
    op_seeds: int
    keras_seeds: int

    def repeat(self, randomness: Randomness) -> None:
        for _ in range(self.op_seeds):
            randomness.next_op_seeds()
        for _ in range(self.keras_seeds):
            keras_state.draw_seed(_keras_source())


class DrawCounter:
    def __init__(self, randomness: Randomness) -> None:
        self._randomness, self._position = randomness, randomness.position
        self._globals, self._source = globals_state(), _keras_source()
        self._state = self._source.getstate()

    def draws(self) -> Draws | None:
        """Those since this was made, or None if there have been others than seeds."""
        own = "python" if self._source is random else "keras"
        if {**globals_state(), own: None} != {**self._globals, own: None}:
            return None
        copy, end = random.Random(), self._source.getstate()
        copy.setstate(self._state)
        for count in range(_MAX_KERAS_SEEDS):
            if copy.getstate() == end:
                return Draws(self._randomness.position[1] - self._position[1], count)
            keras_state.draw_seed(copy)
        return None


def _keras_source() -> Any:
    return keras_state.keras_seed_source() or random
