"""Lets a seeded Keras draw its seeds on Python 3.12 and later.

tf-keras 2.16 to 2.18 call `randint(1, 1e9)` on the generator that seeding leaves them, and Python
no longer takes a float there. Each such generator now does, and draws what it always drew.
"""

import functools
import random
import threading

from estimator_harness.compat.patches import patching, table


def install() -> None:
    patching.install(table.KERAS_SEED_HOLDER, _replace_holder)


def _replace_holder(stock: threading.local) -> threading.local:
    holder = _GeneratorHolder()
    holder.generator = getattr(stock, "generator", None)
    return holder


class _GeneratorHolder(threading.local):
    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, random.Random):
            patching.override(value, randint=functools.partial(_randint, value))
        super().__setattr__(name, value)


def _randint(generator: random.Random, a: float, b: float) -> int:
    return type(generator).randint(generator, int(a), int(b))
