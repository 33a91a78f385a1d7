"""Private parts of Keras models."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def trainable_as_compiled(model: Any) -> Iterator[None]:
    """Gives each layer the `trainable` that it had at `compile`, as `fit` does while it runs."""
    current, compiled = model._get_trainable_state(), model._compiled_trainable_state
    if all(current.get(layer, trainable) == trainable for layer, trainable in compiled.items()):
        yield
        return
    model._set_trainable_state(compiled)
    try:
        yield
    finally:
        model._set_trainable_state(current)
