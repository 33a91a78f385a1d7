"""Run tf.estimator models on current TensorFlow.

Importing this package makes `tf.estimator` work, but does not itself import TensorFlow.
The public interface is `__all__`, here and in the subpackages that it names.
"""

import importlib as _importlib
import typing as _typing

from estimator_harness.compat.restore import activation as _activation
from estimator_harness.errors import HarnessError, InvalidHP, RunError, UsageError

if _typing.TYPE_CHECKING:
    from estimator_harness import determined, embedding, keras, precision, testing
    from estimator_harness.api.context import TrialContext
    from estimator_harness.api.hooks import RunHook
    from estimator_harness.api.reducers import MetricReducer
    from estimator_harness.api.trial import EstimatorTrial
    from estimator_harness.cli.main import main
    from estimator_harness.commands.search import search
    from estimator_harness.commands.train import train
    from estimator_harness.compat.tf1.mode import enable_tf1
    from estimator_harness.keras.trial import KerasTrial
    from estimator_harness.trials.run import Run, load_run

__all__ = [
    "EstimatorTrial",
    "HarnessError",
    "InvalidHP",
    "KerasTrial",
    "MetricReducer",
    "Run",
    "RunError",
    "RunHook",
    "TrialContext",
    "UsageError",
    "determined",
    "embedding",
    "enable_tf1",
    "keras",
    "load_run",
    "main",
    "precision",
    "search",
    "testing",
    "train",
]

_HOMES = {
    "EstimatorTrial": "api.trial",
    "KerasTrial": "keras.trial",
    "MetricReducer": "api.reducers",
    "Run": "trials.run",
    "RunHook": "api.hooks",
    "TrialContext": "api.context",
    "enable_tf1": "compat.tf1.mode",
    "load_run": "trials.run",
    "main": "cli.main",
    "search": "commands.search",
    "train": "commands.train",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _HOMES:
        return _importlib.import_module(f"{__name__}.{name}")
    return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


_activation.activate()
