"""Lets a seeded Keras draw its seeds on Python 3.12 and later.

tf-keras 2.16 to 2.18 call `randint(1, 1e9)` on the generator that seeding leaves them, and Python
no longer takes a float there. Each such generator now does, and draws what it always drew.
"""

import functools
import random
import threading
from types import ModuleType

import wrapt


def install() -> None:
    wrapt.register_post_import_hook(_patch, "tf_keras.src.backend")


def _patch(backend: ModuleType) -> None:
    holder = _GeneratorHolder()
    holder.generator = getattr(backend._SEED_GENERATOR, "generator", None)
    vars(backend)["_SEED_GENERATOR"] = holder


class _GeneratorHolder(threading.local):
    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, random.Random):
            vars(value)["randint"] = functools.partial(_randint, value)
        super().__setattr__(name, value)


def _randint(generator: random.Random, a: float, b: float) -> int:
    return type(generator).randint(generator, int(a), int(b))
