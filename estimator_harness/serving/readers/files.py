"""The files that `--input` names, and the reader for each."""

import contextlib
import glob
import gzip
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator_harness import scratch
from estimator_harness.errors import UsageError
from estimator_harness.serving import formats
from estimator_harness.serving.readers import delimited, json_lines, parquet
from estimator_harness.serving.readers.chunk import Chunk, Wanted
from estimator_harness.serving.readers.lines import Lines
from estimator_harness.storage import stores

_GZIP, _PARQUET = b"\x1f\x8b\x08", b"PAR1\x15"
_UNREADABLE = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or use gzip",
}


class Input:
    """Opens its first file at once, so that a mistake shows before the model is loaded."""

    def __init__(self, name: str) -> None:
        self.paths = _paths(name)
        self._files = self._open_each()
        first = next(self._files, None)
        if first is None:
            raise UsageError(f"{name} is empty. It needs rows.")
        self._first, self.format = first, first.format

    def chunks(self, wanted: Wanted) -> Iterator[Chunk]:
        yield from self._first.chunks(wanted)
        for file in self._files:
            yield from file.chunks(wanted)

    def _open_each(self) -> Any:
        for path in self.paths:
            with contextlib.ExitStack() as stack:
                with _explained(path):
                    file = _File(path, stack)
                if not file.is_empty:  # Sharded output often has empty parts.
                    yield file

    def close(self) -> None:
        self._files.close()


def _paths(name: str) -> list[Path]:
    store, path = stores.resolve(name)
    if store.is_file(path):
        return [path]
    if path.is_dir() or store.names_in(path):
        pattern = f"{name.rstrip('/')}/*"
        raise UsageError(f"The input {name} is a folder. For its files, use --input='{pattern}'.")
    if not glob.has_magic(str(path)):
        raise UsageError(f"There is no file {stores.location(path)}. Check its name.")
    # Spark and Beam leave such files as _SUCCESS beside the data.
    markers = () if path.name.startswith((".", "_")) else (".", "_")
    if not (found := [file for file in store.glob(path) if not file.name.startswith(markers)]):
        raise UsageError(f"No file matches {name}. Check the pattern.")
    return sorted(found)


class _File:
    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._path, self._stack, self._source = path, stack, stores.location(path)
        store = stores.store_of(path)
        store.fetch(path)
        stack.callback(store.evict, path)  # One at a time, so that the disk's use stays flat.
        self._stream: Any = stack.enter_context(path.open("rb"))
        self._is_gzipped = self._stream.peek(3).startswith(_GZIP)
        if self._is_gzipped:
            self._stream = stack.enter_context(gzip.GzipFile(fileobj=self._stream))
        start = self._stream.peek(8)
        for magic, problem in _UNREADABLE.items():
            if start.startswith(magic):
                raise UsageError(f"{self._source} is {problem}.")
        self.is_empty = not start
        self.format = _binary_format(start) or formats.named_by(path) or formats.CSV
        if self.format in formats.TEXT:
            self._lines = Lines(self._source, self._stream)
            first = "".join(self._lines.head(1)).lstrip()
            self.is_empty = not first
            if not formats.named_by(path) and first.startswith("{"):
                self.format = formats.JSON_LINES

    def chunks(self, wanted: Wanted) -> Iterator[Chunk]:
        with _explained(self._path):
            if self.format == formats.PARQUET:
                path = self._path if self._path.is_file() and not self._is_gzipped else self._copy()
                yield from parquet.chunks(self._source, path, wanted)
            elif self.format == formats.TFRECORDS:
                from estimator_harness.serving.readers import tfrecords

                path = self._path if self._path.is_file() else self._copy()
                is_gzipped = self._is_gzipped and path == self._path
                yield from tfrecords.chunks(self._source, path, wanted, is_gzipped=is_gzipped)
                # TensorFlow misses a gzip file that is cut short at the end of a record.
                while is_gzipped and self._stream.read(2**20):
                    pass
            elif self.format == formats.JSON_LINES:
                yield from json_lines.chunks(self._lines, wanted)
            else:
                yield from delimited.chunks(self._lines, self.format, wanted)

    def _copy(self) -> Path:
        """For a reader that can't take a stream."""
        path = self._stack.enter_context(scratch.temporary_folder()) / "input"
        with path.open("wb") as file:
            shutil.copyfileobj(self._stream, file)
        return path


def _binary_format(start: bytes) -> str | None:
    if start.startswith(_PARQUET):
        return formats.PARQUET
    # A record begins with its length, in eight bytes.
    return formats.TFRECORDS if start[4:8] == bytes(4) else None


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{stores.location(path)} is a damaged gzip file: {error}.") from None
    except OSError as error:
        raise UsageError(f"Can't read {stores.location(path)}: {error.strerror}.") from None
