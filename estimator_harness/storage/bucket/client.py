"""Requests to one bucket, through fsspec: retried in an outage, and explained when they fail."""

import dataclasses
import functools
import importlib.util
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from estimator_harness.compat.patches import file_events
from estimator_harness.compat.private.errors import no_room_errno
from estimator_harness.errors import HarnessError, StorageError, UsageError
from estimator_harness.logs import logger

# How long a request is retried. The first gets less time, since the address may be wrong.
OUTAGE_SECS = 120.0
FIRST_CONTACT_SECS = 5.0

# Each scheme's package, and the extra that installs it.
PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
_SETTINGS = ("AWS_", "FSSPEC_", "GOOGLE_", "STORAGE_EMULATOR_HOST")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}
# At their lowest level, these log each request's headers.
_TALKATIVE = ("aiobotocore", "botocore", "fsspec", "gcsfs", "google.auth", "s3fs")
_UNAUTHENTICATED, _FORBIDDEN, _MISSING, _EXISTS = 401, 403, 404, 412
_DENIED = (_UNAUTHENTICATED, _FORBIDDEN)
# The statuses that are retried: a slow connection, a token that has just expired, a timeout, a race
# between two writes, an upload that the store has dropped, and a request for a pause.
_PASSING = (400, _UNAUTHENTICATED, 408, 409, 410, 429)
# A name that no object has. Listing it shows where the account has access.
_PROBE = "estimator-harness-probe"

_Result = TypeVar("_Result")
# Called before each attempt at a change, which it may forbid by raising.
Guard = Callable[[], None]


def unguarded() -> None:
    pass


@dataclasses.dataclass(frozen=True)
class Entry:
    # Differs whenever the content does.
    version: str
    # By the store's clock.
    modified: float


class Client:
    """Keys are relative to the bucket."""

    def __init__(self, scheme: str, bucket: str) -> None:
        package, extra = PACKAGES[scheme]
        self.url, self._scheme, self._bucket = f"{scheme}://{bucket}", scheme, bucket
        if importlib.util.find_spec(package) is None:
            raise UsageError(
                f"Reaching {self.url} needs {package}. "
                f"Run: pip install 'estimator-harness[{extra}]'"
            )
        self._reached: Any = None
        self._has_given_up = False
        # Once the job has reached the store, no answer means an outage and not a wrong setting.
        self.is_known_to_work = False

    def entries(self, key: str) -> dict[str, Entry]:
        """Returns the object with this key, or all objects below it."""
        found = self._look(key, lambda fs, path: fs.find(path, detail=True), if_missing={})
        keys = {path.partition("/")[2]: info for path, info in found.items()}
        return {
            name: _entry(info)
            for name, info in keys.items()
            if info["type"] == "file" and _is_at_or_below(name, key)
        }

    def children(self, key: str) -> set[str]:
        """The names directly below a key."""
        paths = self._look(key, lambda fs, path: fs.ls(path, detail=False), if_missing=[])
        start = f"{self._bucket}/{key}".rstrip("/") + "/"
        names = {path.removeprefix(start).strip("/") for path in paths if path.startswith(start)}
        return names - {""}

    def has(self, key: str) -> bool:
        return self._look(key, lambda fs, path: fs.info(path)["type"] == "file", if_missing=False)

    def _look(self, key: str, request: Callable[[Any, str], Any], if_missing: Any) -> Any:
        """Makes a request about a key that may be a folder.

        fsspec also asks for an object of the folder's own name, which an account with rights to
        `folder/` alone may not do.
        """

        def look(fs: Any, path: str) -> Any:
            try:
                return request(fs, path)
            except OSError as error:
                if key and _status(error) == _FORBIDDEN and _rights_begin_below(fs, path):
                    return if_missing
                raise

        return self._call(key, look, if_missing=if_missing)

    def read(self, key: str) -> bytes | None:
        return self._call(key, lambda fs, path: fs.cat_file(path), if_missing=None)

    def download(self, key: str, file: Path) -> bool:
        """Returns whether there is such an object."""

        def get(fs: Any, path: str) -> bool:
            fs.get_file(path, str(file))
            return True

        with file_events.ignoring(str(file)):
            return self._call(key, get, if_missing=False)

    def write(self, key: str, content: bytes | Path, guard: Guard) -> None:
        self._put(key, content, guard, "overwrite")

    def create(self, key: str, content: bytes | Path, guard: Guard) -> bool:
        """Returns False if the key exists, even if an earlier attempt of this call created it."""
        try:
            self._put(key, content, guard, "create")
        except FileExistsError:
            return False
        return True

    def _put(self, key: str, content: bytes | Path, guard: Guard, mode: str) -> None:
        def put(fs: Any, path: str) -> None:
            try:
                if isinstance(content, bytes):
                    fs.pipe_file(path, content, mode=mode)
                else:
                    fs.put_file(str(content), path, mode=mode)
            except FileNotFoundError as error:
                if _is_local(error):
                    raise
                _look_at_bucket(fs, self._bucket)  # Raises if the bucket itself is missing.
                raise ConnectionError("The store has lost an upload that it had begun") from None

        with file_events.ignoring("" if isinstance(content, bytes) else str(content)):
            self._call(key, put, guard)

    def copy(self, key: str, target: str, guard: Guard) -> None:
        self._call(key, lambda fs, path: fs.cp_file(path, f"{self._bucket}/{target}"), guard)

    def delete(self, key: str, guard: Guard) -> None:
        self._call(key, lambda fs, path: fs.rm_file(path), guard, if_missing=None)

    def _call(
        self,
        key: str,
        request: Callable[[Any, str], Any],
        guard: Guard | None = None,
        **default: Any,
    ) -> Any:
        """Makes a request, with retries. Returns `if_missing`, if given, for a missing key."""
        fs, path = self._connect(), f"{self._bucket}/{key}".rstrip("/")

        def attempt() -> Any:
            if guard:
                guard()
            return request(fs, path)

        try:
            result = self._retrying(attempt, 0 if self._has_given_up else OUTAGE_SECS)
        except HarnessError:
            raise
        except Exception as error:
            if _status(error) == _MISSING and default:
                return default["if_missing"]
            if _status(error) == _EXISTS:
                raise FileExistsError(key) from None
            if no_room_errno(error) or _is_local(error):
                raise
            # The cleanup that follows must not wait through the outage again.
            self._has_given_up = not _is_final(error)
            raise self._explained(key, error) from None
        self._has_given_up = False
        return result

    def _connect(self) -> Any:
        settings = tuple(
            variable for variable in os.environ.items() if variable[0].startswith(_SETTINGS)
        )
        try:
            fs = _filesystem(self._scheme, settings, os.getpid())
            if fs is not self._reached and not self.is_known_to_work:
                self._retrying(lambda: _look_at_bucket(fs, self._bucket), FIRST_CONTACT_SECS)
        except Exception as error:
            _filesystem.cache_clear()
            if _status(error) == _MISSING:
                raise UsageError(
                    f"The bucket {self.url} does not exist. Create it, or check its name."
                ) from None
            if _status(error) in _DENIED:
                raise self._explained("", error) from None
            raise UsageError(
                f"Can't reach {self.url}: {_cause(error)}. Check the network, the bucket's name, "
                "and the store's address if you have set one."
            ) from None
        self._reached = fs
        return fs

    def _retrying(self, attempt: Callable[[], _Result], patience_secs: float) -> _Result:
        deadline, pause, has_warned = time.monotonic() + patience_secs, 0.1, False
        while True:
            try:
                return attempt()
            except Exception as error:
                if _is_final(error) or time.monotonic() + pause > deadline:
                    raise
                if pause > 1 and not has_warned:
                    has_warned = True
                    logger.warning(
                        "%s does not answer (%s). Trying again.", self.url, _cause(error)
                    )
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def _explained(self, key: str, error: Exception) -> HarnessError:
        place = f"{self.url}/{key}".rstrip("/")
        if _status(error) in _DENIED:
            _filesystem.cache_clear()  # So that a next try reads the credentials again.
            return AccessDenied(
                f"No access to {place}: {_cause(error)}. Set {_CREDENTIALS[self._scheme]}, for an "
                "account that may list, read, write and delete there."
            )
        how = "has refused a request" if _is_final(error) else "has stopped answering"
        return StorageError(
            f"{self.url} {how}, at {place}: {_cause(error)}. All that was saved before is whole. "
            "Once the store works again, run the same command."
        )


class AccessDenied(UsageError, StorageError):
    pass


@functools.lru_cache(maxsize=len(PACKAGES))
def _filesystem(scheme: str, settings: object, process: int) -> Any:
    """Returns the file system for a scheme. `settings` and `process` are only the cache's key.

    It makes one attempt at each request. Only the Client may retry a change, since it asks its
    guard first. Otherwise the change could arrive long after the lease has been lost.
    """
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(logging.WARNING)
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    if scheme == "s3":
        from estimator_harness.compat.private import s3_filesystem

        return s3_filesystem.create(**options)
    from estimator_harness.compat.private import gcs_filesystem

    return gcs_filesystem.create(**options)


def _look_at_bucket(fs: Any, bucket: str) -> None:
    _is_allowed(lambda: fs.look_at_bucket(bucket))  # An account may have rights to one prefix.


def _rights_begin_below(fs: Any, path: str) -> bool:
    may_look_beside = _is_allowed(lambda: fs.find(f"{path}-{_PROBE}"))
    return not may_look_beside and _is_allowed(lambda: fs.find(f"{path}/{_PROBE}"))


def _is_allowed(request: Callable[[], object]) -> bool:
    try:
        request()
    except OSError as error:
        if _status(error) != _FORBIDDEN:
            raise
        return False
    return True


def _is_at_or_below(name: str, key: str) -> bool:
    """Some releases of gcsfs list `trials/10` for `trials/1`."""
    parts, key_parts = name.split("/"), key.split("/") if key else []
    # Leaves out a web console's folder markers, and names that would lead out of the folder.
    return parts[: len(key_parts)] == key_parts and {"", ".", ".."}.isdisjoint(parts)


def _entry(info: dict[str, Any]) -> Entry:
    version = info.get("generation") or info["ETag"]
    return Entry(str(version), (info.get("mtime") or info["LastModified"]).timestamp())


def _is_local(error: BaseException) -> bool:
    """Whether an error is about a file on this machine, and so says nothing of any object."""
    return isinstance(error, OSError) and error.filename is not None


def _status(error: BaseException) -> int | None:
    """The HTTP status that an error stands for. Each library has its own way to say it."""
    if _is_local(error):
        return None
    causes = [cause for cause in (error, error.__cause__) if cause is not None]
    names = " ".join(type(cause).__name__ for cause in causes)
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return _FORBIDDEN
    if re.search("Credential|Token|ProfileNotFound", names):
        return _FORBIDDEN
    if "RefreshError" in names:
        return _UNAUTHENTICATED
    if isinstance(error, FileNotFoundError | FileExistsError):
        return _MISSING if isinstance(error, FileNotFoundError) else _EXISTS
    for cause in causes:
        if isinstance(response := getattr(cause, "response", None), dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None) or getattr(error, "code", None)


def _is_final(error: BaseException) -> bool:
    """Whether another attempt would fail in the same way."""
    if isinstance(error, HarnessError | ValueError) or "ParamValid" in type(error).__name__:
        return True
    if no_room_errno(error) or _is_local(error):
        return True
    status = _status(error)
    is_refusal = isinstance(status, int) and (300 <= status < 500 or status == 501)
    return is_refusal and status not in _PASSING


def _cause(error: BaseException) -> str:
    """One line of a library's error, without the secrets that it may quote."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    for name, value in os.environ.items():
        if name.startswith(_SETTINGS) and re.search("KEY|SECRET|TOKEN", name) and len(value) > 3:
            text = text.replace(value, "***").replace(repr(value)[1:-1], "***")
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s\"']+", "", text)
    return " ".join(text.split()).rstrip(".")[:300]
