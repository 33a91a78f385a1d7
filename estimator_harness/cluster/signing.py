"""The job's secret, how its tasks come to share it, and the messages that it signs."""

import contextlib
import hmac
import pickle
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from estimator_harness.errors import RunError, UsageError

# Returns every worker's bytes, by rank.
AllGather = Callable[[bytes], Sequence[bytes]]

_SIGNATURE_BYTES = 32


class SecretStore(Protocol):
    """A place that the tasks of a job can read and strangers can't, such as the run directory."""

    def offering(self, name: str) -> contextlib.AbstractContextManager[bytes]:
        """Yields a secret on rank 0, which the other ranks can find until the block ends."""

    def find(self, name: str) -> bytes | None:
        """Returns the secret, or None if it does not appear. `name` is untrusted network input."""

    def not_shared(self, rank: int) -> UsageError:
        """The error for a worker that has not found the secret."""


def new_secret() -> bytes:
    return secrets.token_bytes(32)


def new_name() -> str:
    return secrets.token_hex(16)


def sign(secret: bytes, context: str, data: bytes) -> bytes:
    """Puts a signature in front, which holds only for the same `context`."""
    return _signature(secret, context, data) + data


def verified(secret: bytes, context: str, message: bytes) -> bytes | None:
    """The data of a signed message, or None if its signature is wrong."""
    signature, data = message[:_SIGNATURE_BYTES], message[_SIGNATURE_BYTES:]
    return data if hmac.compare_digest(signature, _signature(secret, context, data)) else None


def _signature(secret: bytes, context: str, data: bytes) -> bytes:
    digest = hmac.new(secret, f"{context}\0".encode(), "sha256")
    digest.update(data)
    return digest.digest()


def agree_on_secret(store: SecretStore, rank: int, all_gather: AllGather) -> bytes:
    """Returns the same secret on every task of a joined job. Only its name crosses the network."""
    names = [name.decode(errors="replace") for name in all_gather(new_name().encode())]
    with contextlib.ExitStack() as stack:
        try:
            secret = None if rank else stack.enter_context(store.offering(names[0]))
        except UsageError:
            all_gather(b"")
            raise
        if not all_gather(b"offered")[0]:
            raise RunError(f"Worker {rank} stops because worker 0 can't write the job's secret.")
        secret = secret or store.find(names[0])
        found = all_gather(b"found" if secret else b"")
    if secret is None or not all(found):
        raise store.not_shared(list(map(bool, found)).index(False))
    # With every task's random name in it, no message of an earlier job is valid in this one.
    return _signature(secret, " ".join(names), b"")


class SignedObjects:
    """All-gathers Python values, and unpickles only those that the job's secret has signed."""

    def __init__(self, secret: bytes, rank: int, all_gather: AllGather) -> None:
        self._secret = secret
        self._rank = rank
        self._all_gather = all_gather
        # A signature covers the sender and these, so a message can't be sent a second time.
        self._epoch = self._count = 0

    def all_gather(self, value: Any) -> list[Any]:
        self._count += 1
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        messages = self._all_gather(sign(self._secret, self._context(self._rank), data))
        return [self._open(rank, message) for rank, message in enumerate(messages)]

    def start_anew(self) -> None:
        """Resets the count after a failure, which may have left the workers at different counts."""
        self._epoch += 1
        self._count = 0

    def _open(self, rank: int, message: bytes) -> Any:
        if (data := verified(self._secret, self._context(rank), message)) is None:
            raise RunError(
                f"A message in the name of worker {rank} is not signed with this job's secret, so "
                "it was not read. Check that no other job or program uses the workers' addresses, "
                "and that ESTIMATOR_HARNESS_SECRET is the same on all tasks if it is set."
            )
        return pickle.loads(data)

    def _context(self, rank: int) -> str:
        return f"{rank} {self._epoch} {self._count}"
