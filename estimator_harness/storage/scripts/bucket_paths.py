"""Gives a managed script the working copy of a bucket, wherever it hands TensorFlow a URL."""

import contextlib
import fnmatch
import glob
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from estimator_harness import scratch
from estimator_harness.compat.patches import file_events, path_arguments
from estimator_harness.compat.patches.file_events import Access
from estimator_harness.compat.patches.path_arguments import Use
from estimator_harness.storage import stock_checkpoints, stores
from estimator_harness.storage.bucket.store import BucketStore
from estimator_harness.storage.scripts.model_dir import ModelDir, is_in_a_bucket


class BucketPaths:
    def __init__(self, *, is_chief: bool) -> None:
        # Entered for each download, so that a follower's guard doesn't treat it as a script's
        # write.
        self.unguarded: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
        )
        self._is_chief = is_chief
        self._model_dirs: dict[Path, ModelDir] = {}

    def translate(self, url: str, use: Use) -> str:
        if not stores.needs_working_copy(url):
            return url
        store, path = stores.resolve(url)
        assert isinstance(store, BucketStore)
        if use is Use.REMOVE_TREE:  # Reported while the bucket still has the files.
            file_events.report(path, Access.REMOVE)
        elif use is Use.LOOK and not any(map(path.is_relative_to, self._model_dirs)):
            file_events.report(path, Access.LIST)  # TensorFlow gets another path for it.
        elif use in (Use.WRITE, Use.APPEND):
            file_events.report_new_folders(path.parent)
        with self.unguarded(), file_events.unobserved():
            if use is Use.MODEL_DIR and path not in self._model_dirs:
                self._model_dirs[path] = ModelDir(path)
                self.refresh(path)
            is_whole = any(map(path.is_relative_to, self._model_dirs))
            if not is_whole and path_arguments.is_known_to_tensorflow(url.partition(":")[0]):
                return url
            if use in (Use.WRITE, Use.APPEND):  # A bucket has no folders to make first.
                path.parent.mkdir(parents=True, exist_ok=True)
            # What lies inside a locked model_dir is removed with the next upload.
            is_inside = store.writer_of(path.parent) is not None
            if use is Use.REMOVE_TREE and self._is_chief and not is_inside:
                _remove_tree(store, path)
            elif use is Use.LOOK and not is_whole:
                return str(_outline(store, path))
            elif not is_whole:
                _fetch(store, path, use)
        return str(path)

    def refresh(self, folder: Path) -> None:
        """Fetches what another process has written to one of the script's model_dirs."""
        if folder in self._model_dirs:
            with self.unguarded(), file_events.unobserved():
                self._model_dirs[folder].run.fetch_all(keeps_changes=self._is_chief)

    def refresh_all(self) -> None:
        for folder in self._model_dirs:
            self.refresh(folder)

    def refresh_unless_locked(self, folder: Path) -> None:
        """Refreshes a model_dir that this process has not locked, since another may train there."""
        if folder in self._model_dirs and self._model_dirs[folder].run.token is None:
            self.refresh(folder)

    def upload(self) -> None:
        """Stores all that the script has written to buckets."""
        with file_events.unobserved():
            stores.upload_everything()

    def upload_at_end(self) -> None:
        if stores.buckets() and "tensorflow" in sys.modules:
            path_arguments.flush_open_files(is_in_a_bucket)
        self.upload()


def _fetch(store: BucketStore, path: Path, use: Use) -> None:
    if use in (Use.STAT, Use.REMOVE_FILE) and store.names_in(path):
        path.mkdir(parents=True, exist_ok=True)
    elif use in (Use.STAT, Use.REMOVE_FILE, Use.READ, Use.APPEND):
        store.fetch(path)
    elif use is Use.CHECKPOINT:
        stock_checkpoints.fetch_latest(str(path))
    elif use is Use.GLOB:
        folder = next(part for part in (path, *path.parents) if not glob.has_magic(str(part)))
        store.fetch(folder, lambda file: fnmatch.fnmatchcase(str(file), str(path)))


def _outline(store: BucketStore, path: Path) -> Path:
    """Returns a local stand-in with the same names: an empty file, or a folder of empty files."""
    is_removed = store.mirror.is_removed
    names = {name for name in store.names_in(path) if not is_removed(path / name)}
    names.update(os.listdir(path) if path.is_dir() else ())
    if not names and (path.exists() or is_removed(path) or not store.is_object(path)):
        return path
    folder = Path(tempfile.mkdtemp(dir=scratch.folder()))
    for name in names or [path.name]:
        (folder / name).touch()
    return folder if names else folder / path.name


def _remove_tree(store: BucketStore, path: Path) -> None:
    """Leaves an empty folder in the copy, for TensorFlow's own call to remove."""
    if path.exists() or store.names_in(path) or store.is_object(path):
        store.remove(path)
        path.mkdir(parents=True, exist_ok=True)
