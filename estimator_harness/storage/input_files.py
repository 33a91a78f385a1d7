"""Digests of the files that an input reads, which are equal if the files hold the same data."""

import contextlib
import gzip
import hashlib
import math
import os
import re
import struct
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import tensorflow as tf

from estimator_harness.graphs.identity import in_fixed_order
from estimator_harness.storage.scripts import file_versions, places

# The most files that are read for one constant or pattern. They are sampled evenly.
MAX_FILES, _MAX_REMOTE_FILES = 1000, 16
# The bytes to read from all those files. A file larger than its share is sampled in blocks.
MAX_BYTES, _MAX_REMOTE_BYTES = 2**30, 2**24
_BLOCK_BYTES = 2**18
_QUICK_BYTES = 2**25
_MAX_LISTS, _MAX_LISTED_NAMES = 4, 2000
_MAX_RECORD_BYTES = 2**28


class InputFiles:
    """Computes the digests of files. Reads each file once, until it changes."""

    def __init__(self, started_at: float) -> None:
        self._started_at = started_at
        self._digests: dict[object, str] = {}

    def of_all(self, paths: list[str]) -> Iterator[tuple[str, str | None]]:
        """Yields some of the paths with their digests, and then a digest of all the sizes."""
        chosen = spread(paths)
        for path in chosen:
            budget = _MAX_REMOTE_BYTES if "://" in path else MAX_BYTES
            yield path, self.digest(path, budget // len(chosen))
        if len(chosen) < len(paths) and "://" not in paths[0]:
            yield "", hashlib.sha256(repr(list(map(_size, paths))).encode()).hexdigest()

    def digest(self, path: str, share: int) -> str | None:
        """Returns a file's digest, or None if it can't be known.

        A file written since this process started may be written again by the next one. It gets a
        second part, from `_of_content`, where its format allows.
        """
        try:
            status = tf.io.gfile.stat(path)
            is_local = "://" not in path
            if is_local and (not os.path.isfile(path) or file_versions.is_placeholder(path)):
                return None
            key = path, status.length, file_versions.stamp_of(path) or status.mtime_nsec, share
            if key not in self._digests:
                parts = [_of_bytes(path, status.length, share)]
                if is_local and self._started_at - 1 <= os.path.getmtime(path) <= time.time():
                    parts += filter(None, [_of_content(path, share)])
                self._digests[key] = " ".join(parts)
            return self._digests[key]
        except tf.errors.NotFoundError:
            return "missing"
        except (tf.errors.OpError, OSError):
            return None


def local_digests(texts: Iterable[str]) -> dict[str, str]:
    """A quick digest of the local files behind each of the texts that is a path or a pattern."""
    digests, known = {}, InputFiles(started_at=math.inf)
    for text in texts:
        if "://" not in text and not os.path.isdir(text) and (paths := named_by(text, ".")):
            chosen = spread(paths)
            own = [known.digest(path, _QUICK_BYTES // len(chosen)) for path in chosen]
            digest = hashlib.sha256(repr([own, [*map(_size, paths)]]).encode())
            digests[os.path.abspath(text)] = digest.hexdigest()[:24]
    return digests


def is_same(first: str | None, second: str | None) -> bool:
    return first is None or second is None or not set(first.split()).isdisjoint(second.split())


def named_by(text: str, model_dir: str) -> list[str]:
    """Returns the files that `text` names, as a path, a pattern or a folder."""
    if not re.fullmatch(r"[^\0\n\udc80-\udcff]{1,4096}", text) or re.fullmatch(r"[\W_]*", text):
        return []
    try:
        if not tf.io.gfile.exists(text):
            return sorted(tf.io.gfile.glob(text)) if re.search(r"[*?[]", text) else []
        if not tf.io.gfile.isdir(text):
            return [text]
        if "/" not in text or places.is_within(os.path.realpath(model_dir), os.path.realpath(text)):
            return []
        return sorted(os.path.join(at, n) for at, _, names in tf.io.gfile.walk(text) for n in names)
    except tf.errors.OpError:
        return []


def listed_in(paths: list[str]) -> list[str]:
    """The files that some text files name near their starts, as a list of images does."""
    found: list[str] = []
    for path in paths[:_MAX_LISTS]:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            words = re.findall(
                r"[^\s,;\"']+\.[A-Za-z][\w.-]*", os.fsdecode(file.read(_BLOCK_BYTES))
            )
            found += filter(os.path.isfile, words[:_MAX_LISTED_NAMES])
    return found


def spread(paths: list[str]) -> list[str]:
    limit = _MAX_REMOTE_FILES if paths and "://" in paths[0] else MAX_FILES
    return paths[:: -(-len(paths) // limit) or 1]


def _size(path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return os.path.getsize(path)
    return None


def _of_bytes(path: str, size: int, share: int) -> str:
    digest, blocks = hashlib.sha256(b"%d " % size), max(share // _BLOCK_BYTES, 2)
    starts: Iterable[int] = range(0, size, _BLOCK_BYTES)
    if size > blocks * _BLOCK_BYTES:
        starts = ((size - _BLOCK_BYTES) * number // (blocks - 1) for number in range(blocks))
    with tf.io.gfile.GFile(path, "rb") if "://" in path else open(path, "rb") as file:
        for start in starts:
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:24]


def _of_content(path: str, share: int) -> str | None:
    """A digest that ignores what varies between writes of the same data: times and key order."""
    with open(path, "rb") as raw:
        start = raw.read(4)
    if start == b"PK\3\4" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [(member.filename, member.CRC) for member in archive.infolist()]
        return hashlib.sha256(repr(members).encode()).hexdigest()[:24]
    is_gzip = start[:2] == b"\x1f\x8b"
    for parts_of in (_records, _blocks) if is_gzip else (_records,):
        file: Any = gzip.open(path) if is_gzip else open(path, "rb")  # noqa: SIM115
        with file, contextlib.suppress(ValueError, EOFError, zlib.error, gzip.BadGzipFile):
            digest = hashlib.sha256(b"" if is_gzip else b"%d " % os.path.getsize(path))
            for part in parts_of(file):
                digest.update(part)
                if file.tell() > share:
                    break
            return digest.hexdigest()[:24]
    return None


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


def _records(file: IO[bytes]) -> Iterator[bytes]:
    """Yields a TFRecord file's records, or raises ValueError for any other file.

    A length and two checksums frame each record.
    """
    while header := file.read(12):
        (length,) = struct.unpack("<Q", header[:8].ljust(8, b"\xff"))
        if length > _MAX_RECORD_BYTES or len(record := file.read(length + 4)) < length + 4:
            raise ValueError
        yield header[:8] + in_fixed_order(record[:length])
