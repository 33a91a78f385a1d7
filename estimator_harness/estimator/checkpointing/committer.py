"""Makes a staged checkpoint durable on another thread, and commits it.

    committer.begin(state, write, publish, is_deferred=True)
    ...                                      # training may go on, until all have `is_flushed`
    committer.finish()

The other thread never talks to a worker. Where the store needs no word from the others, it also
commits, so that a step that hangs does not hold the checkpoint up.
"""

import concurrent.futures
import copy
import dataclasses
from collections.abc import Callable

from estimator_harness.cluster.collective import Collective
from estimator_harness.config.schema import Config
from estimator_harness.estimator.reporting.recorder import NullRecorder
from estimator_harness.loop.state import RunState
from estimator_harness.storage.checkpoints import CheckpointStore


@dataclasses.dataclass
class _Pending:
    state: RunState
    checksums: concurrent.futures.Future[dict[str, str]]
    publish: Callable[[], None]
    is_committed_by_thread: bool
    # The calls of `update` that have come meanwhile.
    updates: list[tuple[RunState, Callable[[], None]]] = dataclasses.field(default_factory=list)


class Committer:
    """Every worker calls `begin`, `update` and `finish` at the same steps."""

    def __init__(
        self, store: CheckpointStore, config: Config, collective: Collective, recorder: NullRecorder
    ) -> None:
        self._store, self._config = store, config
        self._collective, self._recorder = collective, recorder
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: _Pending | None = None

    @property
    def pending_step(self) -> int | None:
        return self._pending.state.step if self._pending else None

    def is_flushed(self) -> bool:
        """Whether `finish` would not have to wait for this worker's files. They may have failed."""
        return self._pending is None or self._pending.checksums.done()

    def begin(
        self,
        state: RunState,
        write: Callable[[], None],
        publish: Callable[[], None],
        *,
        is_deferred: bool,
    ) -> None:
        """`write` adds the last files to the staged folder. `publish` follows the commit."""
        state, rank = copy.deepcopy(state), self._collective.rank
        by_thread = is_deferred and rank == 0 and self._store.commits_alone(self._collective)

        def flush() -> dict[str, str]:
            write()
            checksums = self._store.flush_and_checksum(state.step, rank)
            if by_thread:
                self._commit(state, checksums)
                publish()
            return checksums

        self._recorder.before_commit()
        self._store.clear_destination(state.step, self._collective)
        self._pending = _Pending(state, self._thread.submit(flush), publish, by_thread)

    def update(self, state: RunState, publish: Callable[[], None]) -> None:
        """Replaces the state in the newest checkpoint."""
        if self._pending:
            self._pending.updates.append((copy.deepcopy(state), publish))
            return
        if self._collective.rank == 0:
            self._recorder.before_commit()
            self._store.update_state(state.step, state)
            self._prune(state)
        self._announce(state.step)
        publish()

    def finish(self) -> None:
        """Waits for the pending checkpoint, if there is one, and raises what has failed in it."""
        if (pending := self._pending) is None:
            return
        checksums = pending.checksums.result()
        if not pending.is_committed_by_thread:
            self._commit(pending.state, checksums)
        self._announce(pending.state.step)
        self._pending = None
        if not pending.is_committed_by_thread:
            pending.publish()
        for state, publish in pending.updates:
            self.update(state, publish)

    def _commit(self, state: RunState, own_checksums: dict[str, str]) -> None:
        checksums = self._store.gather(state.step, own_checksums, self._collective)
        if self._collective.rank == 0:
            self._store.commit(state.step, checksums, state)
            self._prune(state)

    def _prune(self, state: RunState) -> None:
        self._store.retain(state, self._config, self.submit_background)

    def _announce(self, step: int) -> None:
        self._recorder.after_commit(step)
        self._collective.barrier("checkpoint is committed")

    def submit_background(self, work: Callable[[], None]) -> None:
        """Runs work on the thread, and ignores its failure."""
        self._thread.submit(work)

    def wait_until_idle(self) -> None:
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        """Nothing may still be writing when the run's lock is given up."""
        self.wait_until_idle()  # For that work may leave more.
        self._thread.shutdown()
