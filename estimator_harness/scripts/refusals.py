"""What a managed script can't do, which is refused before it trains."""

from typing import Any

from estimator_harness.compat.private import estimators
from estimator_harness.errors import UsageError
from estimator_harness.storage.scripts.model_dir import ModelDir

_UNMANAGED = "or run the script without --managed"


def check(estimator: Any) -> None:
    config = estimator.config
    if estimators.has_strategy(estimator):
        raise UsageError(
            "The script's RunConfig has a distribution strategy, which can't be managed. Turn it "
            f"off (many scripts have a flag for that) and use --set=workers=N, {_UNMANAGED}."
        )
    if estimators.uses_real_tpus(estimator):
        raise UsageError(
            "The script's TPUEstimator is set to use a TPU, which can't be managed. Give it "
            f"use_tpu=False (many scripts have --use_tpu=false), {_UNMANAGED}."
        )
    tasks = sum(map(len, config.cluster_spec.as_dict().values()))
    if tasks > 1:
        raise UsageError(
            f"The script has made this process one of {tasks} tasks, by a TF_CONFIG of its own. "
            f"Set TF_CONFIG before the script starts and use --set=workers=auto, {_UNMANAGED}."
        )
    try:
        ModelDir(estimator.model_dir)
    except UsageError as error:
        raise UsageError(f"The script's model_dir can't be managed. {error}") from None
