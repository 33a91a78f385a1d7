"""In the place of `determined.keras`."""

from typing import Any

from estimator_harness.keras.trial import KerasTrial
from estimator_harness.trial.context import TrialContext as TFKerasTrialContext

__all__ = ["InputData", "TFKerasTrial", "TFKerasTrialContext"]

InputData = Any


class TFKerasTrial(KerasTrial):
    shuffle = True  # Determined's default.
