"""The contents that a script's files have had, as far as a resume may need them again.

    version = store.read(path)      # what is there now
    store.hold(path, version)       # keeps its content, by a hard link if possible
    store.place(path, version)      # puts it back

A content that was not held is put back as a placeholder, which has its size and takes no room.
"""

import base64
import contextlib
import dataclasses
import os
import re
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from estimator_harness.storage import files

FILE, FOLDER, LINK = "file", "folder", "link"

# The content of a file this small is stored inside its Version.
_INLINE_BYTES = 1024
# A larger file's checksum covers only blocks that are spread over it.
_CHECKED_BYTES, _BLOCKS, _BLOCK_BYTES = 2**23, 128, 4096
# A larger file is held only by a link, unless it is in a model_dir.
_MAX_COPY_BYTES = 2**26
_PLACEHOLDER = b"estimator-harness: this placeholder is here only while a script resumes.\n"

Stamp = tuple[int, int, int, int]


@dataclasses.dataclass(frozen=True)
class Version:
    kind: str
    size: int = 0
    checksum: int = 0
    # The name under which its content is held. The versions of a growing file share one.
    content: str = ""
    # A small file's content in base64, or a link's target.
    text: str = ""
    mode: int = dataclasses.field(default=0o777, compare=False)
    mtime_ns: int = dataclasses.field(default=0, compare=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f]*", self.content):
            raise ValueError(f"{self.content} is no name of a content")


def stamp_of(path: str) -> Stamp | None:
    """Changes whenever the file does. A folder's changes only with its kind."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return 0, 0, 0, 0
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def is_placeholder(path: str) -> bool:
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(path, "rb") as file:
                return file.read(len(_PLACEHOLDER)) == _PLACEHOLDER
    return False


class VersionStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A file keeps its stamp when it is moved, and so its version too.
        self._by_stamp: dict[Stamp, Version] = {}
        self._last_stamps: dict[str, Stamp] = {}

    def read(self, path: str, known: Iterable[Version | None] = ()) -> Version | None:
        """Returns a file's version, or its match in `known`, which has the likeliest first."""
        stamp = stamp_of(path)
        if stamp is None:
            return None
        status = os.lstat(path)
        times: dict[str, Any] = {
            "mode": stat.S_IMODE(status.st_mode),
            "mtime_ns": status.st_mtime_ns,
        }
        if stat.S_ISDIR(status.st_mode):
            return Version(FOLDER, **times)
        if stat.S_ISLNK(status.st_mode):
            return Version(LINK, text=os.readlink(path))
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size <= _INLINE_BYTES:
            text = as_text(Path(path).read_bytes())
            return Version(FILE, status.st_size, text=text, **times)
        if stamp not in self._by_stamp or self._last_stamps.get(path, stamp) != stamp:
            self._by_stamp.pop(self._last_stamps.get(path, stamp), None)
            version = self._identify(
                path,
                stamp,
                [
                    known_version
                    for known_version in known
                    if known_version and known_version.content
                ],
            )
            self._by_stamp[stamp] = dataclasses.replace(version, **times)
        self._last_stamps[path] = stamp
        return self._by_stamp[stamp]

    def forget_stamp(self, path: str) -> None:
        """Drops the cached version before a write, which may leave the file's mtime unchanged."""
        if stamp := stamp_of(path):
            self._by_stamp.pop(stamp, None)
            self._last_stamps[path] = stamp

    def _identify(self, path: str, stamp: Stamp, known: list[Version]) -> Version:
        size, former = stamp[2], self._last_stamps.get(path)
        with open(path, "rb") as file:
            checksum = _checksum(file, size)
            # A large file that this process has seen change may differ between the checked blocks.
            if former is None or size <= _CHECKED_BYTES:
                for version in known:
                    if (version.size, version.checksum) == (size, checksum):
                        return version
            for version in known[:1]:
                is_same_file = former is None or former[:2] == stamp[:2]
                is_longer = is_same_file and version.size < size
                if is_longer and _checksum(file, version.size) == version.checksum:
                    return Version(FILE, size, checksum, version.content)
        return Version(FILE, size, checksum, secrets.token_hex(8))

    def has(self, version: Version) -> bool:
        """Whether `place` would restore the real content, and not a placeholder."""
        if not version.content:
            return True
        with contextlib.suppress(FileNotFoundError), self._held(version).open("rb") as file:
            is_long_enough = os.fstat(file.fileno()).st_size >= version.size
            return is_long_enough and _checksum(file, version.size) == version.checksum
        return False

    def hold(self, path: str, version: Version, *, may_link: bool, may_be_large: bool) -> None:
        """Keeps a content. Turn `may_link` off for a file that may be truncated unobserved."""
        if self.has(version) or is_placeholder(path):
            return
        held, is_large = self._held(version), version.size > _MAX_COPY_BYTES
        if held.exists() and held.stat().st_nlink == 1:  # Perhaps the file has only grown.
            with open(path, "rb") as source, held.open("ab") as copy:
                source.seek(copy.tell())
                shutil.copyfileobj(source, copy)
            if self.has(version):
                return
        self._folder.mkdir(exist_ok=True)
        held.unlink(missing_ok=True)
        if may_link or is_large:
            with contextlib.suppress(OSError):  # It is on another file system.
                os.link(path, held)
                return
        if may_be_large or not is_large:
            self._copy(path, held)

    def _copy(self, path: str, held: Path) -> None:
        with open(path, "rb") as source, files.replacing(held, durable=False) as copy:
            shutil.copyfileobj(source, copy)

    def unlink_from(self, path: str, version: Version) -> None:
        """Gives the held content a file of its own, since the one at `path` may be overwritten."""
        held = self._held(version)
        if version.content and held.exists() and held.samefile(path):
            self._copy(path, held)

    def place(self, path: str, version: Version, *, may_link: bool, is_open: bool = False) -> None:
        """A file that `is_open` in this process is rewritten in place."""
        if version.kind == FOLDER:
            os.makedirs(path, exist_ok=True)
        elif version.kind == LINK:
            Path(path).unlink(missing_ok=True)
            os.symlink(version.text, path)
        else:
            self._place_file(Path(path), version, may_link and not is_open, is_open)
            stamp = stamp_of(path)
            assert stamp is not None
            self._by_stamp[stamp], self._last_stamps[path] = version, stamp

    def _place_file(self, path: Path, version: Version, may_link: bool, is_open: bool) -> None:
        held, is_real = self._held(version), self.has(version)
        if may_link and is_real and version.content and held.stat().st_size == version.size:
            files.link_or_copy(held, path)
            return
        with path.open("wb") if is_open else files.replacing(path, durable=False) as file:
            if not version.content:
                file.write(base64.b64decode(version.text))
            elif is_real:
                with held.open("rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                file.write(_PLACEHOLDER)
            file.truncate(version.size)
        with contextlib.suppress(OSError):
            os.chmod(path, version.mode & 0o777)
            os.utime(path, ns=(version.mtime_ns, version.mtime_ns))

    def size_of(self, contents: Iterable[str]) -> int:
        held = (self._folder / name for name in contents)
        return sum(file.stat().st_size for file in held if file.is_file())

    def release_all_but(self, contents: set[str]) -> None:
        for name in os.listdir(self._folder) if self._folder.is_dir() else ():
            if name not in contents:
                files.remove(self._folder / name)

    def _held(self, version: Version) -> Path:
        return self._folder / version.content


def _checksum(file: IO[bytes], size: int) -> int:
    """Returns a checksum of the first `size` bytes."""
    if size <= _CHECKED_BYTES:
        file.seek(0)
        return zlib.crc32(file.read(size))
    checksum = 0
    for block in range(_BLOCKS + 1):
        file.seek((size - _BLOCK_BYTES) * block // _BLOCKS)
        checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    return checksum
