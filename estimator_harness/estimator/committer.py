"""Makes a staged checkpoint durable on another thread, and then commits it on the loop's.

    committer.begin(state, write, publish)
    ...                                      # training may go on, until all have `is_sealed`
    committer.finish()

The other thread never talks to a worker, and changes nothing that a reader of the run can see.
"""

import concurrent.futures
import copy
import dataclasses
from collections.abc import Callable

from estimator_harness.cluster.collective import Collective
from estimator_harness.config.schema import Config
from estimator_harness.estimator.recorder import NullRecorder
from estimator_harness.loop.state import RunState
from estimator_harness.storage.checkpoints import CheckpointStore


@dataclasses.dataclass
class _Pending:
    state: RunState
    checksums: concurrent.futures.Future[dict[str, str]]
    publish: Callable[[], None]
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

    def is_sealed(self) -> bool:
        """Whether `finish` would not have to wait for this worker's files. They may have failed."""
        return self._pending is None or self._pending.checksums.done()

    def begin(
        self, state: RunState, write: Callable[[], None], publish: Callable[[], None]
    ) -> None:
        """`write` adds the last files to the staged folder. `publish` follows the commit."""
        step = state.step

        def seal() -> dict[str, str]:
            write()
            return self._store.seal(step, self._collective.rank)

        self._store.make_room(step, self._collective)
        self._pending = _Pending(copy.deepcopy(state), self._thread.submit(seal), publish)

    def update(self, state: RunState, publish: Callable[[], None]) -> None:
        """Replaces the state in the newest checkpoint."""
        if self._pending:
            self._pending.updates.append((copy.deepcopy(state), publish))
        else:
            self._commit(state, None)
            publish()

    def finish(self) -> None:
        """Waits for the pending checkpoint, if there is one, and raises what has failed in it."""
        if (pending := self._pending) is None:
            return
        own = pending.checksums.result()
        self._commit(pending.state, self._store.gather(pending.state.step, own, self._collective))
        self._pending = None
        pending.publish()
        for state, publish in pending.updates:
            self.update(state, publish)

    def _commit(self, state: RunState, checksums: dict[str, str] | None) -> None:
        if self._collective.rank == 0:
            self._recorder.before_commit()
            if checksums is None:
                self._store.update_state(state.step, state)
            else:
                self._store.commit(state.step, checksums, state)
            self._recorder.after_commit(state.step)
            keep = state.steps_to_keep(self._config)
            latest = self._config.keep_latest
            self._store.prune(keep_latest=latest, also_keep=keep, run_later=self.meanwhile)
        self._collective.exchange("checkpoint is committed", None)

    def meanwhile(self, work: Callable[[], None]) -> None:
        """For work whose failure does no harm."""
        self._thread.submit(work)

    def wait_until_idle(self) -> None:
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        """Nothing may still be writing when the run's lock is given up."""
        self._thread.shutdown()
