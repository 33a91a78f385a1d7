"""Folders of exports, each of which holds NAME/VERSION/saved_model.pb."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from estimator_harness.errors import UsageError
from estimator_harness.storage import files, stores
from estimator_harness.storage.disk import flock


def newest_version(folder: Path) -> Path | None:
    names = os.listdir(folder) if folder.is_dir() else []
    versions = [name for name in names if name.isdecimal()]
    return folder / max(versions, key=int) if versions else None


def exists(version: Path) -> bool:
    return any(stores.store_of(version).fetch(version).glob("saved_model.pb*"))


def find(folder: Path) -> Path | None:
    """Returns the folder if it is a SavedModel, and otherwise its newest version, if any."""
    store = stores.store_of(folder)
    versions = sorted(filter(str.isdecimal, store.names_in(folder)), key=int)
    for candidate in (folder, *(folder / name for name in versions[-1:])):
        if store.names_in(candidate) & {"saved_model.pb", "saved_model.pbtxt"}:
            return store.fetch(candidate)
    return None


def in_model_dir(folder: Path) -> dict[str, Path]:
    """The newest version of each export that an Estimator has written into its model_dir."""
    store = stores.store_of(folder)
    if "checkpoint" not in (names := store.names_in(folder)):
        return {}
    places = {name: folder / name for name in sorted(names)}
    places |= {name: folder / "export" / name for name in sorted(store.names_in(folder / "export"))}
    found = {
        name: find(place)
        for name, place in places.items()
        if not (name.isdecimal() or ".ckpt" in name)
    }
    return {name: version for name, version in found.items() if version and "temp-" not in name}


def read_graph(version: Path) -> bytes | None:
    """None for an export that was written as text."""
    file = version / "saved_model.pb"
    return file.read_bytes() if file.is_file() else None


def check_output(output: Path) -> None:
    if stores.store_of(output).is_file(output):
        raise UsageError(f"The output {stores.location(output)} is a file. Choose a folder.")


@contextlib.contextmanager
def exporting_to(output: Path, names: list[str], run_path: Path) -> Iterator[None]:
    """Prepares `output` for exports, and uploads it afterwards.

    It removes what a killed `export` has left, unless another process may still be writing that.
    """

    def clean() -> None:
        if not output.resolve().is_relative_to(run_path.resolve()):
            remove_unfinished(path for name in names for path in (output / name).glob("temp-*"))

    store = stores.store_of(output)
    for name in names:  # An exporter removes old versions, and picks a number that is free.
        store.fetch(output / name)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Can't write to {output}: {error.strerror}.") from None
    with files.explaining_full_disk(output), flock.share(output, if_alone=clean):
        yield
    store.upload(output)


def remove_unfinished(candidates: Iterable[Path]) -> None:
    """Estimator writes an export as temp-VERSION, and renames it once it is whole."""
    for path in list(candidates):
        if re.fullmatch(r"temp-\d{10,}", path.name):
            files.remove(path)
