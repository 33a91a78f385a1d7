"""Sends what a process writes in its working copy to the bucket.

with Writer(layout, fence) as writer:
    writer.work_as(rank)
    ...                        # write to the local paths
    upload_changes(path)       # where a disk would be synced; does nothing on a disk
"""

import collections
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from estimator_harness import logs
from estimator_harness.errors import HarnessError
from estimator_harness.storage.bucket import claims
from estimator_harness.storage.bucket import layout as layouts
from estimator_harness.storage.bucket.claims import Claims, Fence
from estimator_harness.storage.bucket.client import AccessDenied, Guard, unguarded
from estimator_harness.storage.bucket.layout import Layout
from estimator_harness.storage.bucket.mirror import (
    Mirror,
    Selection,
    all_mirrors,
    in_parallel,
    is_object,
    location,
    mirror_of,
)

# A store can't append, so a file that grows is sent whole: at most this often, and so that it
# takes a small share of the time.
HISTORY_SECS = 10.0
_HISTORY_SHARE = 0.05
# The files by which a folder is known as a run's or a search's.
_RECORDS = ("run.json", "search.json")

_writers: list["Writer"] = []
os.register_at_fork(after_in_child=_writers.clear)


class Writer(contextlib.AbstractContextManager["Writer"]):
    def __init__(self, layout: Layout, fence: Fence) -> None:
        mirror = mirror_of(layout.root)
        assert mirror is not None
        self.layout, self.fence, self._mirror = layout, fence, mirror
        self._selects: Selection = layout.is_mirrored
        self._sending = threading.Lock()
        self._ended = threading.Event()
        self._is_working = False
        _writers.append(self)

    def work_as(self, rank: int) -> None:
        """Rank 0 takes over all the files, and the others only their logs."""
        if self._is_working:
            return
        log = self.layout.run / "logs" / f"worker-{rank}.log"

        def selects(file: Path) -> bool:
            is_a_followers = file.parent == log.parent and file.match("worker-[1-9]*.log")
            return file == log or (
                not rank and not is_a_followers and self.layout.is_mirrored(file)
            )

        self._mirror.refresh(log if rank else self.layout.root, selects)
        self._selects, self._is_working = selects, True
        self._mirror.own.append(selects)
        threading.Thread(target=self._send_history, daemon=True).start()

    def upload_changes(self, selects: Selection = lambda _: True) -> None:
        with self._sending:
            changes = self._mirror.changes(
                self.layout.root, lambda f: self._selects(f) and selects(f)
            )
            _send(self._mirror, *changes, self.layout, self.fence.check)

    def _send_history(self) -> None:
        pause = HISTORY_SECS
        while not self._ended.wait(pause):
            started = time.monotonic()
            with contextlib.suppress(HarnessError, OSError, RuntimeError):  # The next save says so.
                self.upload_changes(self.layout.is_history)
                pause = max(HISTORY_SECS, (time.monotonic() - started) / _HISTORY_SHARE)

    def __exit__(self, error_type: object, error: BaseException | None = None, *_: object) -> None:
        """Drops the copy, whose unsent changes must not count in a later run of this process."""
        if self not in _writers:
            return
        self._ended.set()
        logs.write_failure(error)  # Now, since the log is about to be sent for the last time.
        try:
            self.upload_changes()
        except HarnessError:
            if error_type is None:  # Otherwise the error at hand matters more.
                raise
        finally:
            _writers.remove(self)
            if self._is_working:
                self._mirror.own.remove(self._selects)
            self._mirror.forget(self.layout.root)


def close_all() -> None:
    """Before `os._exit`, so that the logs are sent and the next start need not await the claim."""
    for writer in list(_writers):
        writer.__exit__(SystemExit)
        writer.fence.release()


def writer_of(path: Path) -> Writer | None:
    covering = [each for each in _writers if path.is_relative_to(each.layout.root)]
    return max(covering, key=lambda each: len(each.layout.root.parts), default=None)


def _required_writer(path: Path) -> Writer:
    if (writer := writer_of(path)) is None:
        raise claims.not_claimed(location(path))
    return writer


def guard_of(path: Path) -> Guard:
    """Raises unless this process writes for a claim that covers the path."""
    return _required_writer(path).fence.check


def upload_changes(path: Path) -> None:
    """All those of the claimed folder that the path is in. Raises if there is no such claim."""
    if mirror_of(path):
        _required_writer(path).upload_changes()


def upload_output(path: Path) -> None:
    """Sends a file or a folder that needs no claim, such as a report or an export."""
    if mirror := mirror_of(path):
        _upload_unclaimed(
            mirror, path if path.is_dir() else path.parent, lambda f: f.is_relative_to(path)
        )


def upload_everything() -> None:
    """For a script, which may write anywhere in a bucket."""
    for mirror in all_mirrors():
        _upload_unclaimed(mirror, mirror.root, lambda file: writer_of(file) is None)
    for writer in _writers:
        writer.upload_changes()


def remove(path: Path) -> None:
    """Removes a file or a folder from its bucket too, but not a claim that this process holds.

    If that touches a run which this process has not claimed, it claims the run meanwhile.
    """
    if (mirror := mirror_of(path)) is None:
        return
    if writer := writer_of(path):
        _remove(mirror, path, {writer.layout.run: writer.fence})
    else:
        fences = {w.layout.run: w.fence for w in _writers if w.layout.root.is_relative_to(path)}
        with contextlib.ExitStack() as stack:
            for run in _unclaimed_runs_around(mirror, path):
                fences[run] = stack.enter_context(_claimed_for_removal(mirror, run, path))
            _remove(mirror, path, fences)
    mirror.forget(path)


def _remove(mirror: Mirror, path: Path, fences: dict[Path, Fence]) -> None:
    """`fences` are those of the runs that the removal touches, by folder."""

    def guard() -> None:
        for fence in fences.values():
            fence.check()

    held = {run / claims.FOLDER for run in (*fences, *(each.layout.run for each in _writers))}
    files = [file for file in mirror.listing(path) if file.parent not in held]
    for is_first in (True, False):  # What is left without its manifest is no checkpoint.
        chosen = [file for file in files if (file.name == "manifest.json") == is_first]
        in_parallel(lambda file: mirror.delete(file, guard), chosen)


def _unclaimed_runs_around(mirror: Mirror, path: Path) -> list[Path]:
    """The runs that a path lies in or holds, except those that this process writes."""
    files = mirror.listing(path)
    if not files:
        return []
    folders = {file.parent for file in files if file.name in _RECORDS}
    for folder in filter(mirror_of, path.parents):
        with contextlib.suppress(AccessDenied):  # The account's rights may begin below it.
            if any(is_object(folder / name) for name in _RECORDS):
                folders.add(folder)
    return [
        folder
        for folder in sorted(folders)
        if writer_of(folder) is None and Claims(mirror.client, mirror.key(folder)).exist()
    ]


@contextlib.contextmanager
def _claimed_for_removal(mirror: Mirror, run: Path, removed: Path) -> Iterator[Fence]:
    with Claims(mirror.client, mirror.key(run)).holding() as fence:
        yield fence
    claim = run / claims.FOLDER / str(fence.ticket.number)
    if claim.is_relative_to(removed):
        mirror.delete(claim, unguarded)


def _upload_unclaimed(mirror: Mirror, folder: Path, selects: Selection) -> None:
    def is_whole(file: Path) -> bool:
        return selects(file) and not layouts.is_unfinished(file, folder)

    nowhere = Layout(folder, run=Path(os.devnull))
    _send(mirror, *mirror.changes(folder, is_whole), nowhere, unguarded)


def _send(
    mirror: Mirror, written: list[Path], removed: list[Path], layout: Layout, guard: Guard
) -> None:
    turns: dict[int, list[Callable[[], None]]] = collections.defaultdict(list)
    for file in written:
        turn = layout.turn_to_write(file, is_new=not mirror.is_synced(file))
        turns[turn].append(functools.partial(mirror.upload, file, guard))
    for file in removed:
        if file.name == "run.json":  # A script has removed its model_dir, checkpoints and all.
            for name in ("checkpoints", "damaged", "checkpoint"):
                remove(file.with_name(name))
        turns[layout.turn_to_remove(file)].append(functools.partial(mirror.delete, file, guard))
    for turn in sorted(turns):
        in_parallel(lambda request: request(), turns[turn])
