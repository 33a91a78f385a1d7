"""Stands in for `tf.data.experimental.CheckpointInputPipelineHook`, removed after 2.15."""

import os
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import iterator_ops as experimental_iterator_ops
from tensorflow.python.data.ops import iterator_ops

from estimator_harness.compat.tf_types import Coordinator, Estimator, Session


class CheckpointInputPipelineHook(tf.compat.v1.train.SessionRunHook):
    """Saves an Estimator's iterators at its checkpoint cadence, and restores them on a restart.

    The file names are those of TensorFlow 2.15, so that a model_dir written there resumes here.
    """

    def __init__(self, estimator: Estimator, external_state_policy: str | None = None) -> None:
        self._policy = experimental_iterator_ops._convert_external_state_policy_to_enum(
            external_state_policy or "fail"
        )
        self._config = config = estimator.config
        name = "input"
        if config.num_worker_replicas > 1:
            name += f"_{config.task_type}_{config.task_id}"
        self._folder = estimator.model_dir
        self._prefix = os.path.join(self._folder, f"{name}.ckpt")
        self._index_name = f"checkpoint_{name}"

    def begin(self) -> None:
        self._saver = tf.compat.v1.train.Saver(
            [
                iterator_ops._IteratorSaveable(handle, handle.name, self._policy)
                for handle in tf.compat.v1.get_collection(iterator_ops.GLOBAL_ITERATORS)
            ],
            sharded=True,
        )
        self._global_step = tf.compat.v1.train.get_global_step()
        self._timer = tf.compat.v1.train.SecondOrStepTimer(
            every_secs=self._config.save_checkpoints_secs,
            every_steps=self._config.save_checkpoints_steps,
        )

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        self._restored = False

    def before_run(self, run_context: Any) -> None:
        # Not in after_create_session: a later hook may still initialise an iterator there.
        if self._restored:
            return
        self._restored = True
        latest = tf.train.latest_checkpoint(self._folder, self._index_name)
        if latest:
            self._saver.restore(run_context.session, latest)
        self._timer.update_last_triggered_step(run_context.session.run(self._global_step))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._timer.should_trigger_for_step(run_context.session.run(self._global_step)):
            self._save(run_context.session)

    def end(self, session: Session) -> None:
        self._save(session)

    def _save(self, session: Session) -> None:
        step = session.run(self._global_step)
        self._timer.update_last_triggered_step(step)
        self._saver.save(
            session, self._prefix, step, latest_filename=self._index_name, write_meta_graph=False
        )
