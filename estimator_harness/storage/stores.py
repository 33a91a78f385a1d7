"""Chooses the store for a name that the user has given. This is the only place that does.

store, path = resolve("s3://bucket/run")     # nothing is read yet
location(path)                               # "s3://bucket/run"
"""

import importlib.util
import os
import re
from pathlib import Path

from estimator_harness.errors import UsageError
from estimator_harness.storage.bucket import mirror
from estimator_harness.storage.bucket.client import PACKAGES
from estimator_harness.storage.bucket.store import BucketStore
from estimator_harness.storage.disk.store import DiskStore
from estimator_harness.storage.store import Store

# One slash is enough: pathlib has already folded the two of a URL given as a Path.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)

_DISK = DiskStore()
# A process has one working copy of each bucket, whichever code names it.
_buckets: dict[tuple[str, str], BucketStore] = {}


def is_url(name: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(name)))


def is_bucket_url(name: str | os.PathLike[str]) -> bool:
    found = _URL.match(os.fspath(name))
    return found is not None and found[1].lower() in PACKAGES


def needs_working_copy(name: str) -> bool:
    """True for a bucket's URL, except for gs:// without gcsfs, which TensorFlow reads itself."""
    is_left_to_tensorflow = name.startswith("gs:") and not importlib.util.find_spec(
        PACKAGES["gs"][0]
    )
    return is_bucket_url(name) and not is_left_to_tensorflow


def resolve(name: str | os.PathLike[str]) -> tuple[Store, Path]:
    """Takes a folder, a file, a URL, or a path that an earlier call has returned."""
    if (found := _URL.match(os.fspath(name))) is None:
        path = Path(name).expanduser()
        return store_of(path), path
    scheme, (bucket, *parts) = found[1].lower(), found[2].strip().split("/")
    if scheme not in PACKAGES:
        raise UsageError(
            f"A {scheme}:// URL can't be used here. Give a folder, or an s3:// or gs:// URL."
        )
    # The error must not show such a URL.
    if ":" in bucket or "@" in bucket or re.search(r"\?.*=", found[2]):
        raise UsageError(
            f"This {scheme}:// URL has credentials, a port or a query in it. Give only "
            f"{scheme}://BUCKET/FOLDER, and set the rest in the environment."
        )
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or {".", ".."} & set(parts):
        raise UsageError(f"{os.fspath(name)} is not of the form {scheme}://BUCKET/FOLDER.")
    if (scheme, bucket) not in _buckets:
        _buckets[scheme, bucket] = BucketStore(scheme, bucket)
    store = _buckets[scheme, bucket]
    return store, store.root.joinpath(*parts)


def store_of(path: Path) -> Store:
    return next((store for store in buckets() if path.is_relative_to(store.root)), _DISK)


def local_path(name: str | os.PathLike[str]) -> Path:
    return resolve(name)[1]


def location(path: str | os.PathLike[str]) -> str:
    """The URL that a path in a working copy stands for. Any other text comes back as it is."""
    store = store_of(Path(path))
    return os.fspath(path) if store.is_local else store.location(Path(path))


def working_copies() -> Path:
    """The folder that holds this process's working copies."""
    return mirror.copies_root()


def fetched(name: str) -> Path:
    """The path of a file that the user has named as an input."""
    store, path = resolve(name)
    if not store.is_file(path):
        raise UsageError(f"There is no file {store.location(path)}. Check its name.")
    return store.fetch(path)


def buckets() -> list[BucketStore]:
    """Returns the buckets that this process has named so far."""
    return list(_buckets.values())


def upload_everything() -> None:
    """Uploads all changes, since a script may write anywhere in a bucket."""
    for store in buckets():
        store.upload_everything()


def release_all() -> None:
    """Releases all leases before a sudden exit, so that the next start need not wait for them."""
    for store in buckets():
        store.release_all()


def _forget_in_child() -> None:
    """A forked process has its own scratch folder, and holds none of its parent's leases."""
    for store in buckets():
        store.writers.clear()
    _buckets.clear()


os.register_at_fork(after_in_child=_forget_in_child)
