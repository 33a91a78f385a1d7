"""Takes the place of `determined.keras`."""

from typing import Any

from estimator_harness.api.context import TrialContext as TFKerasTrialContext
from estimator_harness.determined.keras import callbacks
from estimator_harness.keras.trial import KerasTrial

__all__ = ["InputData", "TFKerasTensorBoard", "TFKerasTrial", "TFKerasTrialContext", "callbacks"]

InputData = Any
TFKerasTensorBoard = callbacks.TensorBoard


class TFKerasTrial(KerasTrial):
    shuffle = True  # Determined's default.
