"""What a managed script can't do, which is refused before it trains."""

from estimator_harness.compat.private import estimators
from estimator_harness.compat.tf_types import Estimator
from estimator_harness.errors import UsageError
from estimator_harness.storage.scripts.model_dir import ModelDir

_UNMANAGED = "or run the script without --managed"


def check(estimator: Estimator, joined_tasks: int) -> None:
    config = estimator.config
    if estimators.uses_real_tpus(estimator):
        raise UsageError(
            "The script's TPUEstimator is set to use a TPU, which can't be managed. Give it "
            f"use_tpu=False (many scripts have --use_tpu=false), {_UNMANAGED}."
        )
    tasks = config.num_worker_replicas
    if config.cluster_spec and config.task_type != "evaluator" and tasks != joined_tasks:
        raise UsageError(
            f"The script's RunConfig has {tasks} tasks that train, and the job was started with "
            f"{joined_tasks}. Leave `workers` unset, and start each task either with no TF_CONFIG "
            f"or with the one that the script makes, {_UNMANAGED}."
        )
    try:
        ModelDir(estimator.model_dir)
    except UsageError as error:
        raise UsageError(f"The script's model_dir can't be managed. {error}") from None
