"""Takes checkpoints. Every worker calls each method, and rank 0 commits for all."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from estimator_harness.cluster.collective import Collective
from estimator_harness.config.schema import Config
from estimator_harness.estimator.recorder import NullRecorder
from estimator_harness.estimator.replicas import DriftCheck
from estimator_harness.loop.state import STOP_REQUESTED, RunState
from estimator_harness.loop.sync import StopRequest
from estimator_harness.storage.checkpoint_folder import CheckpointFolder, Resumable
from estimator_harness.storage.directory import RunDirectory


class Checkpointer:
    def __init__(
        self,
        session: Any,
        *,
        directory: RunDirectory,
        config: Config,
        collective: Collective,
        recorder: NullRecorder,
        request: StopRequest,
        saver: Any,
        parts: Sequence[Resumable],
        drift: DriftCheck,
        listeners: Sequence[Any],
        inexact_causes: Callable[[], list[str]],
        writes_meta_graph: bool,
        publish: Callable[[int], None],
        saved_step: int | None,
    ) -> None:
        self._session = session
        self._store = directory.checkpoints
        self._config = config
        self._collective = collective
        self._recorder = recorder
        self._request = request
        self._saver = saver
        self._parts = parts
        self._drift = drift
        self._listeners = listeners
        self._inexact_causes = inexact_causes
        self._writes_meta_graph = writes_meta_graph
        self._publish = publish
        self._saved_step = saved_step
        self._staged_step: int | None = None
        self._is_broken = False

    @property
    def is_broken(self) -> bool:
        """Whether a save has failed midway, so that another must not be tried."""
        return self._is_broken

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For work after whose failure the session must not be saved."""
        self._is_broken = True
        yield
        self._is_broken = False

    def note_change(self) -> None:
        """The variables have changed without a step, so the next save writes them anew."""
        self._saved_step = self._staged_step = None

    def stage_weights(self, step: int) -> str:
        """Writes the model's variables as a checkpoint of this step would hold them."""
        if step == self._saved_step:
            return self._store.prefix(step)
        prefix = CheckpointFolder(self._store.staged_folder(step), 0).prefix
        if step != self._staged_step:
            with self.writing():
                self._drift.run(self._session, step)
                if self._collective.rank == 0:
                    for listener in self._listeners:
                        listener.before_save(self._session, step)
                    self._store.clear_staging()
                    self._store.stage(step)
                    meta = self._writes_meta_graph
                    self._saver.save(
                        self._session, prefix, write_meta_graph=meta, write_state=False
                    )
                self._store.share_staged(step, self._collective)
            self._staged_step = step
        return prefix

    def save(self, state: RunState) -> None:
        """At a step that has been saved before, it only updates the state."""
        step, is_new = state.step, state.step != self._saved_step
        self.stage_weights(step)
        with self.writing():
            if is_new:
                self._stage_parts(step)
            if self._collective.rank == 0:
                self._commit(state, is_new)
            self._saved_step = step
            self._collective.exchange("checkpoint is committed", None)
        self.point_at_latest()
        for listener in self._listeners if is_new else ():
            if listener.after_save(self._session, step):
                self._request.reason = STOP_REQUESTED

    def _stage_parts(self, step: int) -> None:
        folder = CheckpointFolder(self._store.staged_folder(step), self._collective.rank)
        folder.create()
        for part in self._parts:
            part.save(self._session, folder)
        self.share_inexact_causes()  # Which also waits for every worker's files.
        self._store.gather(step, self._collective)

    def share_inexact_causes(self) -> None:
        everyone = self._collective.exchange("inexact causes", self._inexact_causes())
        self._recorder.inexact([cause for causes in everyone for cause in causes])

    def _commit(self, state: RunState, is_new: bool) -> None:
        self._recorder.before_commit()
        if is_new:
            self._store.commit(state.step, state)
        else:
            self._store.update_state(state.step, state)
        self._recorder.after_commit(state.step)
        keep = state.steps_to_keep(self._config)
        self._store.prune(keep_latest=self._config.keep_latest, also_keep=keep)

    def point_at_latest(self) -> None:
        """For `tf.train.latest_checkpoint(model_dir)`, which a hook's own Saver may have moved."""
        if self._saved_step is not None:
            self._publish(self._saved_step)
