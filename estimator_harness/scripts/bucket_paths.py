"""Gives a managed script the working copy of a bucket, wherever it hands TensorFlow a URL."""

import fnmatch
import re
from pathlib import Path

from estimator_harness.compat import path_seams
from estimator_harness.compat.path_seams import Use
from estimator_harness.storage import stock_checkpoints
from estimator_harness.storage.bucket import mirror, writer
from estimator_harness.storage.model_dir import ModelDir


class BucketPaths:
    def __init__(self, *, is_chief: bool) -> None:
        self._is_chief = is_chief
        self._model_dirs: dict[Path, ModelDir] = {}

    def translate(self, url: str, use: Use) -> str:
        if not mirror.is_bucket_url(url) or not stock_checkpoints.is_ours_to_read(url):
            return url
        path = mirror.local_path(url)
        if use is Use.MODEL_DIR and path not in self._model_dirs:
            self._model_dirs[path] = ModelDir(path)
            self._refresh(self._model_dirs[path])
        is_whole = any(map(path.is_relative_to, self._model_dirs))
        if not is_whole and path_seams.is_known_to_tensorflow(url.partition(":")[0]):
            return url
        if use is Use.REMOVE:
            _remove(path, is_chief=self._is_chief)
        elif not is_whole:
            _fetch(path, use)
        if use in (Use.WRITE, Use.APPEND):  # A bucket has no folders to make first.
            path.parent.mkdir(parents=True, exist_ok=True)
        return str(path)

    def catch_up(self) -> None:
        """For a follower, once rank 0 has sent what it has written."""
        for each in self._model_dirs.values():
            self._refresh(each)

    def _refresh(self, model_dir: ModelDir) -> None:
        model_dir.run.refresh_all(keeps_changes=self._is_chief)


def _fetch(path: Path, use: Use) -> None:
    if use is Use.LOOK and mirror.names_in(path):
        path.mkdir(parents=True, exist_ok=True)
    elif use in (Use.LOOK, Use.READ, Use.APPEND):
        mirror.refresh(path)
    elif use is Use.CHECKPOINT:
        stock_checkpoints.fetch_latest(str(path))
    elif use is Use.GLOB and (bucket := mirror.mirror_of(path)):
        folder = next(each for each in (path, *path.parents) if not re.search(r"[*?[]", str(each)))
        bucket.refresh(folder, lambda file: fnmatch.fnmatchcase(str(file), str(path)))


def _remove(path: Path, *, is_chief: bool) -> None:
    """Leaves an empty one in the copy, for TensorFlow's own call to remove."""
    is_folder = path.is_dir() or bool(mirror.names_in(path))
    if not is_folder:
        mirror.refresh(path)
        if not path.exists():
            return
    if is_chief:
        writer.remove(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(exist_ok=True) if is_folder else path.touch()
