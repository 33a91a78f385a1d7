"""Takes the place of `determined.keras.callbacks`, of which only TensorBoard is accepted."""

from typing import Any, NoReturn

import tensorflow as tf

from estimator_harness.keras.trial import refusal_of_callbacks

__all__ = ["TensorBoard"]


class TensorBoard(tf.keras.callbacks.TensorBoard):
    """A callback that a run leaves out, since it writes its own events."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()  # `profile_batch` would start the profiler at once.


def __getattr__(name: str) -> NoReturn:
    if name in ("Callback", "EarlyStopping", "ReduceLROnPlateau"):
        raise refusal_of_callbacks(f"The model uses Determined's callbacks.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
