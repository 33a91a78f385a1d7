"""Where rank 0 leaves the job's secret for the other tasks, until all of them have read it."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from estimator_harness.cluster import signing
from estimator_harness.errors import HarnessError, UsageError
from estimator_harness.storage import stores

# For tasks that share no folder until a script names its model_dir.
VARIABLE = "ESTIMATOR_HARNESS_SECRET"
PREFIX = ".job-secret-"
# How long a network file system may take to show one host what another has written.
SHARING_SECS = 15
_SECRET_BYTES = 32
_MIN_VARIABLE_LENGTH = 16


class SecretFiles:
    """A `signing.SecretStore` in folders or buckets, of which the tasks must share one."""

    def __init__(self, folders: Sequence[Path], fix: str) -> None:
        """`fix` tells the user what to do if the tasks share none."""
        self._folders, self._fix = folders, fix
        self._given = os.environ.get(VARIABLE, "").encode()
        if 0 < len(self._given) < _MIN_VARIABLE_LENGTH:
            raise UsageError(
                f"{VARIABLE} is too short to be a secret. Give it at least {_MIN_VARIABLE_LENGTH} "
                "random characters, or unset it."
            )

    @contextlib.contextmanager
    def offering(self, name: str) -> Iterator[bytes]:
        if self._given:
            yield self._given
            return
        secret, errors = signing.new_secret(), []
        with contextlib.ExitStack() as stack:
            for folder in self._folders:
                store, file = stores.resolve(folder / f"{PREFIX}{name}")
                try:
                    stack.enter_context(store.offering_secret(file, secret))
                except (OSError, HarnessError) as error:
                    errors.append(getattr(error, "strerror", None) or str(error).rstrip("."))
            if len(errors) == len(self._folders):
                cause = "".join(f": {error}" for error in errors[:1])
                raise UsageError(f"Can't write to {self._locations}{cause}. {self._fix}")
            yield secret

    def find(self, name: str) -> bytes | None:
        if self._given:
            return self._given
        deadline = time.monotonic() + SHARING_SECS
        while re.fullmatch("[0-9a-f]{32}", name) and time.monotonic() < deadline:
            for folder in self._folders:
                store, file = stores.resolve(folder / f"{PREFIX}{name}")
                if len(secret := store.read_secret(file)) == _SECRET_BYTES:
                    return secret
            time.sleep(0.1)
        return None

    def not_shared(self, rank: int) -> UsageError:
        cause = f"Worker {rank} does not see the files of worker 0 in {self._locations}."
        return UsageError(f"{cause} {self._fix}")

    @property
    def _locations(self) -> str:
        return " or ".join(map(stores.location, self._folders)) or "any folder"


def own_folders() -> list[Path]:
    """The working and the home directory, unless other users could put a secret there."""
    found = []
    for folder in dict.fromkeys([Path.cwd(), Path(os.path.expanduser("~"))]):
        with contextlib.suppress(OSError):
            if not folder.stat().st_mode & stat.S_IWOTH:
                found.append(folder)
    return found
