"""Takes checkpoints. Every worker calls each method; the first one commits for all."""

from collections.abc import Sequence
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.distributed.collective import Collective
from estimator_harness.distributed.replicas import DriftCheck
from estimator_harness.runs.checkpoints import VARIABLES
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.runs.progress import Progress
from estimator_harness.training.recorder import SilentRecorder
from estimator_harness.training.state import CheckpointFolder, HookState, Resumable


class Checkpointer:
    def __init__(
        self,
        directory: RunDirectory,
        config: Config,
        collective: Collective,
        recorder: SilentRecorder,
        *,
        scaffold: Any,
        hooks: HookState,
        parts: Sequence[Resumable],
        listeners: Sequence[Any],
        saved_step: int | None,
    ) -> None:
        self.saved_step = saved_step
        self._store = directory.checkpoints
        self._model_dir = directory.model_dir(collective.rank)
        self._config = config
        self._collective = collective
        self._is_first = collective.rank == 0
        self._recorder = recorder
        self._scaffold = scaffold
        self._hooks = hooks
        self._parts = parts
        # If so, each step that is staged must be saved, since `after_save` may undo `before_save`.
        self.has_listeners = bool(listeners)
        self._listeners = listeners if self._is_first else ()
        self._drift = DriftCheck(collective, bit_exact=config.deterministic)
        self._staged_step: int | None = None

    def begin(self) -> None:
        # Before the session, so that a hook has its state when it first sees one.
        self._restore(None, [self._hooks])
        for listener in self._listeners:
            listener.begin()

    def restore(self, session: Any) -> None:
        """Restores the rest. The session was created with the model's variables."""
        self._restore(session, self._parts)

    def _restore(self, session: Any, parts: Sequence[Resumable]) -> None:
        if self.saved_step is not None:
            folder = CheckpointFolder(self._store.folder(self.saved_step), self._collective.rank)
            for part in parts:
                part.restore(session, folder)

    def weights(self, session: Any, step: int) -> str:
        """Writes the model's variables, as a checkpoint of this step would hold them."""
        if step == self.saved_step:
            return self._store.prefix(step)
        prefix = str(self._store.staged_folder(step) / VARIABLES)
        if step != self._staged_step:
            self._staged_step = step
            self._drift.run(session, step)
            if self._is_first:
                for listener in self._listeners:
                    listener.before_save(session, step)
                self._store.clear_staging()
                self._store.stage(step)
                self._scaffold.saver.save(
                    session, prefix, write_meta_graph=False, write_state=False
                )
            self._collective.exchange(None)  # No worker reads or adds to the folder before this.
        return prefix

    def save(self, session: Any, progress: Progress) -> bool:
        """Returns whether a listener asks to stop."""
        step = progress.step
        is_new = step != self.saved_step
        if is_new:
            self.weights(session, step)
            folder = CheckpointFolder(self._store.staged_folder(step), self._collective.rank)
            folder.harness_files().mkdir(parents=True)
            for part in (self._hooks, *self._parts):
                part.save(session, folder)
            self._collective.exchange(None)  # Every worker's files are there.
        if self._is_first:
            self._commit(progress, is_new)
        self.saved_step = step
        self._collective.exchange(None)  # The checkpoint is in its place.
        if not self._is_first:
            self._store.point_at(step, self._model_dir)
        wishes = [listener.after_save(session, step) for listener in self._listeners if is_new]
        return any(wishes)

    def _commit(self, progress: Progress, is_new: bool) -> None:
        self._recorder.before_commit()
        if is_new:
            self._store.commit(progress.step, progress)
        else:
            self._store.update_progress(progress.step, progress)
        self._recorder.after_commit(progress.step)
        keep = progress.steps_to_keep(self._config)
        self._store.prune(keep_latest=self._config.keep_latest, also_keep=keep)

    def end(self, session: Any, step: int) -> None:
        for listener in self._listeners:
            listener.end(session, step)
