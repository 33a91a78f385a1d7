"""Takes checkpoints. Every worker calls each method, and rank 0 commits for all."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.tf_types import Saver, Session
from estimator_harness.estimator.checkpointing.committer import Committer
from estimator_harness.estimator.checkpointing.snapshot import LARGE_BYTES, Snapshot
from estimator_harness.estimator.checks.replicas import DriftCheck
from estimator_harness.estimator.plan import Plan
from estimator_harness.loop.state import STOP_REQUESTED, RunState
from estimator_harness.storage.checkpoint_folder import CheckpointFolder, Resumable
from estimator_harness.storage.meta_graph import MetaGraph


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavePolicy:
    """What a trial or a script needs of its checkpoints."""

    every_secs: float | None
    # The state besides the model's variables.
    parts: Sequence[Resumable] = ()
    # The saving listeners to call around every new checkpoint.
    listeners: Sequence[Any] = ()
    # Whether the user's code can count on a checkpoint's files as soon as it is taken.
    has_readers: bool
    # Whether checkpoints need the `.meta` file that stock Estimator writes.
    writes_meta_graph: bool
    # Takes a step that is being saved. Its result is called after the commit, and makes that
    # checkpoint the one that TensorFlow finds in the model_dir.
    publisher: Callable[[int], Callable[[], None]]
    inexact_causes: Callable[[], Iterable[str]]


@dataclasses.dataclass(frozen=True)
class Deferral:
    """How much of a checkpoint may be written while training goes on."""

    # Whether it may go on while a large checkpoint is made durable.
    is_allowed: bool
    # Whether it may also go on while the weights are written, from this worker's snapshot.
    takes_snapshots: bool
    snapshot: Snapshot | None

    @classmethod
    def agreed(
        cls, collective: Collective, may_defer: bool, snapshot: Snapshot | None
    ) -> "Deferral":
        """The most that every worker can do. All of them call it."""
        everyone = collective.all_gather_object("ways to save", (may_defer, snapshot is not None))
        is_allowed, have_snapshots = map(all, zip(*everyone, strict=True))
        return cls(is_allowed, is_allowed and have_snapshots, snapshot)


class Checkpointer:
    def __init__(
        self,
        session: Session,
        plan: Plan,
        policy: SavePolicy,
        deferral: Deferral,
        *,
        saver: Saver,
        meta_graph: MetaGraph,
        drift: DriftCheck,
    ) -> None:
        self._session, self._policy, self._deferral = session, policy, deferral
        self._saver, self._meta_graph, self._drift = saver, meta_graph, drift
        self._store, self._collective = plan.directory.checkpoints, plan.collective
        self._recorder, self._request = plan.recorder, plan.setup.stop_request
        self._committer = Committer(self._store, plan.config, plan.collective, plan.recorder)
        self._thread = threading.current_thread()
        self._saved_step = plan.saved_step
        self._staged_step: int | None = None
        self._is_broken = False

    @property
    def is_broken(self) -> bool:
        """Whether a save has failed midway, so that another must not be tried."""
        return self._is_broken

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Marks a block after whose failure the session must not be saved."""
        self._is_broken = True
        yield
        self._is_broken = False

    def note_change(self) -> None:
        """The variables have changed without a step, so the next save writes them anew."""
        self._saved_step = self._staged_step = None

    def stage_weights(self, step: int) -> str:
        """Writes the model's variables as a checkpoint of this step would hold them."""
        self.finish()
        if step == self._saved_step:
            self._store.fetch(step, self._collective)
            return self._store.prefix(step)
        prefix = self._staged_prefix(step)
        if step != self._staged_step:
            with self.writing():
                self._begin_staging(step)
                if self._collective.rank == 0:
                    if self._deferral.snapshot:
                        self._deferral.snapshot.allow_reads_in_place()
                    self._saver.save(
                        self._session, prefix, write_meta_graph=False, write_state=False
                    )
                    if self._policy.writes_meta_graph:
                        self._meta_graph.write(prefix)
                self._store.share_staged(step, self._collective)
            self._staged_step = step
        return prefix

    def _staged_prefix(self, step: int) -> str:
        return CheckpointFolder(self._store.staged_folder(step), 0).prefix

    def _begin_staging(self, step: int) -> None:
        self._drift.run(self._session, step)
        if self._collective.rank == 0:
            for listener in self._policy.listeners:
                listener.before_save(self._session, step)
            self._store.clear_staging()
            self._store.stage(step)

    def expect_snapshots(self) -> None:
        """Allocates the snapshot's buffers now, so that the first checkpoint is no slower."""
        if (
            self._deferral.snapshot
            and self._deferral.takes_snapshots
            and self._collective.rank == 0
        ):
            self._committer.submit_background(self._deferral.snapshot.reserver())

    def _take_snapshot(self, step: int) -> Callable[[], None]:
        """Copies the weights, and returns the function that writes them."""
        snapshot, prefix = self._deferral.snapshot, self._staged_prefix(step)
        assert snapshot is not None
        with self.writing():
            self._begin_staging(step)
            if self._collective.rank == 0 and self._policy.writes_meta_graph:
                self._meta_graph.write(prefix)
            self._store.share_staged(step, self._collective)
            if self._collective.rank:
                return lambda: None
            self._committer.wait_until_idle()
            snapshot.take()
        return functools.partial(snapshot.write, prefix)

    def save(self, state: RunState) -> None:
        """At a step that has been saved before, it only updates the state.

        While the run goes on, a large checkpoint is left pending until `finish`.
        """
        step = state.step
        if step == self._saved_step:
            with self.writing():
                self._committer.update(state, self._policy.publisher(step))
            return
        self.finish()
        may_defer = self._deferral.is_allowed and not state.is_over
        has_snapshot = may_defer and self._deferral.takes_snapshots and step != self._staged_step
        if not has_snapshot:
            self.stage_weights(step)
        write = self._take_snapshot(step) if has_snapshot else lambda: None
        with self.writing():
            self._stage_parts(step)
            is_deferred = has_snapshot or (may_defer and self._is_large(step))
            self._committer.begin(
                state, write, self._policy.publisher(step), is_deferred=is_deferred
            )
            self._saved_step = step
        if not is_deferred:
            self.finish()
        for listener in self._policy.listeners:
            if listener.after_save(self._session, step):
                self._request.reason = STOP_REQUESTED

    def _stage_parts(self, step: int) -> None:
        folder = CheckpointFolder(self._store.staged_folder(step), self._collective.rank)
        folder.create()
        for part in self._policy.parts:
            part.save(self._session, folder)
        self.share_inexact_causes()  # Which also waits for every worker's files.

    def _is_large(self, step: int) -> bool:
        sizes = self._collective.all_gather_object("staged size", self._store.staged_bytes(step))
        return max(sizes) >= LARGE_BYTES

    def share_inexact_causes(self) -> None:
        everyone = self._collective.all_gather_object(
            "inexact causes", list(self._policy.inexact_causes())
        )
        self._recorder.inexact([cause for causes in everyone for cause in causes])

    def is_pending(self) -> bool:
        return self._committer.pending_step is not None

    def is_written(self) -> bool:
        """Whether `finish` would not have to wait for this worker."""
        return self._committer.is_flushed()

    def finish(self) -> None:
        """Returns once the last checkpoint is durable and can be found."""
        if self.is_pending():
            with self.writing():
                self._committer.finish()

    def finish_after_failure(self) -> None:
        """A pending checkpoint is of a consistent step, whatever has happened since."""
        own = None if self._is_broken else self._committer.pending_step
        everyone = self._collective.all_gather_object("pending checkpoint", own)
        if own is not None and set(everyone) == {own}:
            self.finish()

    def finish_for_a_reader(self) -> None:
        """A lone worker's hook must find the latest checkpoint whenever it looks."""
        is_in_hook = threading.current_thread() is self._thread and not self._is_broken
        if is_in_hook and self._collective.size == 1:
            self.finish()

    def point_at_latest(self) -> None:
        """Sets `tf.train.latest_checkpoint(model_dir)`, which a hook's Saver may have moved."""
        if self._saved_step is not None:
            self._policy.publisher(self._saved_step)()

    def close(self) -> None:
        self._committer.close()
