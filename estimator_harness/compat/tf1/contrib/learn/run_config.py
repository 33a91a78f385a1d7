"""The modes, the RunConfig and the monitors, as far as `tf.estimator` took them."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf_types import Estimator, Hook, SessionConfig
from estimator_harness.errors import UsageError

v1 = tf.compat.v1


class ModeKeys:
    TRAIN = v1.estimator.ModeKeys.TRAIN
    EVAL = v1.estimator.ModeKeys.EVAL
    INFER = v1.estimator.ModeKeys.PREDICT


class RunConfig(tf.compat.v1.estimator.RunConfig):
    """The three device options only fill `tf_config`, which `tf.estimator` has never read."""

    def __init__(
        self,
        master: str | None = None,
        num_cores: int = 0,
        log_device_placement: bool = False,
        gpu_memory_fraction: float = 1,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_secs: float | None = 0,
        save_checkpoints_steps: int | None = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int | None = 100,
        protocol: str | None = None,
        evaluation_master: str | None = "",
        model_dir: str | None = None,
        session_config: SessionConfig | None = None,
        session_creation_timeout_secs: int = 7200,
    ) -> None:
        super().__init__(
            model_dir=model_dir,
            tf_random_seed=tf_random_seed,
            save_summary_steps=save_summary_steps,
            session_config=session_config,
            keep_checkpoint_max=keep_checkpoint_max,
            keep_checkpoint_every_n_hours=keep_checkpoint_every_n_hours,
            log_step_count_steps=log_step_count_steps,
            protocol=protocol,
            session_creation_timeout_secs=session_creation_timeout_secs,
        )
        # Set afterwards, since the base class refuses some values that this one took.
        if save_checkpoints_secs == 0:
            save_checkpoints_secs = 600 if save_checkpoints_steps is None else None
        self._save_checkpoints_secs = save_checkpoints_secs
        self._save_checkpoints_steps = save_checkpoints_steps
        self._master, self._evaluation_master = master or self.master, evaluation_master or ""
        self.tf_config = v1.ConfigProto(
            log_device_placement=log_device_placement,
            inter_op_parallelism_threads=num_cores,
            intra_op_parallelism_threads=num_cores,
            gpu_options={"per_process_gpu_memory_fraction": gpu_memory_fraction},
        )


def replace_monitors_with_hooks(monitors_or_hooks: Any, estimator: Estimator) -> list[Hook]:
    hooks = list(monitors_or_hooks or ())
    for hook in hooks:
        if not isinstance(hook, v1.train.SessionRunHook):
            raise UsageError(
                f"{type(hook).__name__} is a monitor of tf.contrib.learn, and those have no "
                "successor in TensorFlow 2. Make it a tf.train.SessionRunHook."
            )
    return hooks
