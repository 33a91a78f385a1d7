"""Sends to the bucket what a process has written in its working copy of one locked folder."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path

from estimator_harness import logs
from estimator_harness.errors import HarnessError
from estimator_harness.storage.bucket.client import Guard
from estimator_harness.storage.bucket.leases import Fence
from estimator_harness.storage.bucket.mirror import Changes, Mirror, in_parallel
from estimator_harness.storage.layout import Layout, Phase
from estimator_harness.storage.store import Selection, everything

# A store can't append, so a file that grows is sent whole: at most this often, and so that it
# takes a small share of the time.
HISTORY_SECS = 10.0
_HISTORY_SHARE = 0.05

# Removes a file or a folder from the bucket.
Remove = Callable[[Path], None]


class Writer:
    def __init__(self, mirror: Mirror, layout: Layout, fence: Fence, remove: Remove) -> None:
        self.layout, self.fence = layout, fence
        self._mirror, self._remove = mirror, remove
        self._selects: Selection = layout.is_kept
        self._sending = threading.Lock()
        self._ended = threading.Event()
        self._is_working = False

    def work_as(self, rank: int) -> None:
        """Starts uploading this rank's files. Each rank owns its log, and rank 0 all the rest."""
        if self._is_working:
            return
        log = self.layout.run / "logs" / f"worker-{rank}.log"

        def selects(file: Path) -> bool:
            is_a_followers = file.parent == log.parent and file.match("worker-[1-9]*.log")
            return file == log or (not rank and not is_a_followers and self.layout.is_kept(file))

        self._mirror.refresh(log if rank else self.layout.root, selects)
        self._selects, self._is_working = selects, True
        self._mirror.own.append(selects)
        threading.Thread(target=self._send_history, daemon=True).start()

    def flush(self, selects: Selection = everything) -> None:
        with self._sending:
            changes = self._mirror.changes(
                self.layout.root, lambda file: self._selects(file) and selects(file)
            )
            send(self._mirror, changes, self.layout, self.fence.check, self._remove)

    def _send_history(self) -> None:
        pause = HISTORY_SECS
        while not self._ended.wait(pause):
            started = time.monotonic()
            # The next save reports any failure.
            with contextlib.suppress(HarnessError, OSError, RuntimeError):
                self.flush(self.layout.is_history)
                pause = max(HISTORY_SECS, (time.monotonic() - started) / _HISTORY_SHARE)

    def close(self, *, has_failed: bool, error: BaseException | None = None) -> None:
        """Flushes, and removes the working copy, so that a later run can't see unsent changes."""
        self._ended.set()
        logs.write_failure(error)  # Now, since the log is about to be sent for the last time.
        try:
            self.flush()
        except HarnessError:
            if not has_failed:  # Otherwise the error at hand matters more.
                raise
        finally:
            if self._is_working:
                self._mirror.own.remove(self._selects)
            self._mirror.forget(self.layout.root)


def send(mirror: Mirror, changes: Changes, layout: Layout, guard: Guard, remove: Remove) -> None:
    """Makes the changes in the bucket, one phase after another."""
    requests: dict[Phase, list[Callable[[], None]]] = collections.defaultdict(list)
    for file in changes.written:
        phase = layout.phase_of_write(file, is_new=not mirror.is_synced(file))
        requests[phase].append(functools.partial(mirror.upload, file, guard))
    for file in changes.removed:
        if file.name == "run.json":  # A script has removed its model_dir, checkpoints and all.
            for name in ("checkpoints", "damaged", "checkpoint"):
                remove(file.with_name(name))
        phase = layout.phase_of_removal(file)
        requests[phase].append(functools.partial(mirror.delete, file, guard))
    for phase in Phase:
        in_parallel(lambda request: request(), requests[phase])
