"""A session hook that is told of validations, and whose state survives a restart."""

from typing import Any

import tensorflow as tf


class RunHook(tf.compat.v1.train.SessionRunHook):
    """Goes wherever a SessionRunHook does in a TrainSpec, an EvalSpec or `training_hooks`."""

    def on_validation(self, step: int, metrics: dict[str, Any]) -> None:
        """Called on rank 0 after each validation, with the metrics that the history gets.

        The step is then saved. If the run is killed before that is done, the resume calls again.
        """

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """Writes the hook's state into the folder, which then becomes a checkpoint as a whole.

        The folder is renamed afterwards, so its path is of no use later.
        """

    def on_checkpoint_load(self, checkpoint_dir: str) -> None:
        """Reads that state back, in a resumed run: after `begin`, before `after_create_session`."""

    def on_training_end(self, state: str) -> None:
        """Called before `on_trial_close`, with `completed`, `interrupted` or `failed`."""

    def on_trial_close(self) -> None:
        """Called once when this process has finished with the run, however it ended."""
