"""One writer at a time on a folder of a store that has no locks.

A lease is the object `claims/N`, which only one process can create. The highest N is in force. Its
holder writes it again every few seconds, and anyone may create the next once that has stopped.
Every writer looks for a higher lease before it changes anything.
"""

import contextlib
import json
import operator
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from estimator_harness.errors import HarnessError, StorageError, UsageError
from estimator_harness.logs import logger
from estimator_harness.storage.bucket.client import Client, Entry, unguarded
from estimator_harness.storage.layout import LEASES
from estimator_harness.storage.store import FencingToken, in_use

# Begins the name of an object that is written only to learn the store's time.
_CLOCK = "clock-"

RENEW_SECS = 5.0
EXPIRY_SECS = 30.0
# A writer relies on one check of the leases for this long, so a new holder waits longer than this.
TRUST_SECS = 1.0


class Fence:
    """Keeps a process from writing once its lease has been taken over."""

    def __init__(self, leases: "Leases", token: FencingToken) -> None:
        self._leases, self.token = leases, token
        self._checked_at = -float("inf"), -float("inf")
        self._is_lost = self._is_closed = False
        # Gives the lease up, if this process is its holder.
        self.release: Callable[[], None] = lambda: None

    def close(self) -> None:
        """Forbids all further writes, since the next job need not wait after a release."""
        self._is_closed = True

    def check(self) -> None:
        if self._is_closed:
            raise not_held(self._leases.url)
        # Both clocks count: the monotonic one stops during a suspend, and the other can be set
        # back.
        asked_at = _clocks()
        if max(map(operator.sub, asked_at, self._checked_at)) > TRUST_SECS:
            self._is_lost = self._is_lost or not self._leases.is_in_force(self.token)
            if self._is_lost:
                raise StorageError(
                    f"{self._leases.url} has been taken over by another process, or removed, so "
                    "this one has stopped writing to it. It may have been paused or cut off for "
                    f"more than {EXPIRY_SECS:g} s."
                )
            self._checked_at = asked_at


def not_held(url: str) -> StorageError:
    return StorageError(
        f"This process holds no claim on {url}, so it may not write there. Its job has ended, or "
        "it was forked from the job's process. Write from the job's own process, while it runs."
    )


def _clocks() -> tuple[float, float]:
    return time.monotonic(), time.time()


class Leases:
    def __init__(self, client: Client, key: str) -> None:
        """`key` is that of the leased folder."""
        self._client, self._folder = client, f"{key}/{LEASES}".lstrip("/")
        self.url = f"{client.url}/{key}".rstrip("/")

    def exist(self) -> bool:
        """Whether a job has ever leased the folder. Another program's `claims` does not count."""
        return self._read(self._newest()[0]).keys() >= {"token", "holder"}

    def is_held(self) -> bool:
        """Judges expiry by this machine's clock, since reading the store's takes a write."""
        number, entry = self._newest()
        is_fresh = entry is not None and time.time() - entry.modified < EXPIRY_SECS
        return is_fresh and self._may_be_alive(self._read(number))

    def is_in_force(self, token: FencingToken) -> bool:
        lease = self._read(token.number)
        is_ours = lease.get("token") == token.nonce and not lease.get("released")
        return is_ours and self._newest()[0] == token.number

    @contextlib.contextmanager
    def holding(self) -> Iterator[Fence]:
        fence, ended = Fence(self, self._acquire()), threading.Event()
        renewer = threading.Thread(target=self._renew, args=[fence, ended], daemon=True)
        renewer.start()

        def release() -> None:
            if ended.is_set():
                return
            ended.set()
            renewer.join(RENEW_SECS)
            with contextlib.suppress(HarnessError):  # It expires in any case.
                content = self._content(fence.token, released=True)
                self._client.write(self._key(fence.token.number), content, fence.check)
            fence.close()

        fence.release = release
        try:
            yield fence
        finally:
            release()

    def _acquire(self) -> FencingToken:
        last, entry = self._newest()
        holder = self._read(last) if entry else {}
        if entry and self._may_be_alive(holder):
            self._await_expiry(last, entry, holder)
        token = FencingToken(last + 1, secrets.token_hex(8))
        key, content = self._key(token.number), self._content(token)
        self._client.create(key, content, unguarded)
        if not self.is_in_force(token):
            raise in_use(self.url, self._read(self._newest()[0]).get("holder", ""))
        if self._client.create(key, content, unguarded):
            self._client.delete(key, unguarded)
            raise UsageError(
                f"The store of {self.url} ignores conditional writes, without which two jobs "
                "could write to one run. Upgrade it, or use a folder on a disk."
            )
        if holder.get("url") == self.url and not holder["released"]:
            time.sleep(2 * TRUST_SECS)  # The former holder's workers may not have noticed yet.
        for name in self._entries():
            if name.startswith(_CLOCK) or (name.isdecimal() and int(name) <= last):
                self._client.delete(f"{self._folder}/{name}", unguarded)
        return token

    def _await_expiry(self, number: int, entry: Entry, holder: dict[str, Any]) -> None:
        left = EXPIRY_SECS - (self._time_in_store() - entry.modified)
        deadline = time.monotonic() + min(left, EXPIRY_SECS)
        if left > 0:
            logger.info(
                "%s is claimed by %s. Waiting up to %.0f s to see if that is still alive.",
                *(self.url, holder["holder"], left),
            )
        while True:
            if (newest := self._newest()) != (number, entry):
                if newest[0] == number and self._read(number).get("released"):
                    return
                raise in_use(self.url, self._read(newest[0]).get("holder", ""))
            if time.monotonic() > deadline:
                return
            time.sleep(RENEW_SECS / 10)

    def _time_in_store(self) -> float:
        key = f"{self._folder}/{_CLOCK}{secrets.token_hex(8)}"
        self._client.write(key, b"", unguarded)
        entry = self._client.entries(self._folder).get(key)
        self._client.delete(key, unguarded)
        return entry.modified if entry else 0.0

    def _renew(self, fence: Fence, ended: threading.Event) -> None:
        def guard() -> None:
            fence.check()
            if ended.is_set():
                raise StorageError("The claim has been released.")

        while not ended.wait(RENEW_SECS):
            with contextlib.suppress(HarnessError):  # The next save reports it.
                self._client.write(self._key(fence.token.number), self._content(fence.token), guard)

    def _content(self, token: FencingToken, *, released: bool = False) -> bytes:
        lease = {
            "token": token.nonce,
            "released": released,
            "url": self.url,
            "holder": f"process {os.getpid()} on {socket.gethostname()}",
            "process": [_process_space(), os.getpid()],
            "written": time.time(),
        }
        return json.dumps(lease).encode()

    def _may_be_alive(self, lease: dict[str, Any]) -> bool:
        # A lease with another URL was copied here with its folder.
        if lease.get("released") or lease.get("url") != self.url:
            return False
        space, pid = lease["process"]
        return not space or space != _process_space() or _is_running(pid)

    def _entries(self) -> dict[str, Entry]:
        """Returns the objects in the folder of leases, by name."""
        entries = self._client.entries(self._folder)
        return {key.removeprefix(f"{self._folder}/"): entry for key, entry in entries.items()}

    def _newest(self) -> tuple[int, Entry | None]:
        numbered = {int(name): entry for name, entry in self._entries().items() if name.isdecimal()}
        number = max(numbered, default=0)
        return number, numbered.get(number)

    def _read(self, number: int) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(self._client.read(self._key(number)) or b""))
        return {}

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number}"


def _process_space() -> str:
    """Returns text that is equal for processes that see each other's ids, or "" if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return ""


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
