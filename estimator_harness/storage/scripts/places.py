"""Names for a script's files that mean the same file in its next process.

./export/1       below the model_dir that holds the journal, which may have been moved
temp:3f2a-0/x    below a temporary file or folder, by the line that made it
/data/best       anywhere else on a disk
s3://bucket/x    in a bucket, of which each process has its own working copy
"""

import collections
import os

from estimator_harness.storage import stores

HOME = "."
_TEMPORARY = "temp:"


class TemporaryPaths:
    """The paths that the script has made with `tempfile`."""

    def __init__(self) -> None:
        self.by_name: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, path: str, site: str) -> None:
        name = f"{_TEMPORARY}{site}-{self._counts[site]}"
        self._counts[site] += 1
        self.by_name[name], self._names[path] = path, name

    def name_of(self, path: str) -> str | None:
        for folder in (path, *parents(path)) if self._names else ():
            if folder in self._names:
                return self._names[folder] + path.removeprefix(folder)
        return None


class Places:
    """Converts between names and real, absolute paths."""

    def __init__(self, home: str, temporary: TemporaryPaths) -> None:
        self.home, self._temporary = home, temporary

    def name_of(self, path: str) -> str:
        if is_within(path, self.home):
            return HOME + path.removeprefix(self.home)
        return self._temporary.name_of(path) or stores.location(path)

    def path_of(self, name: str) -> str | None:
        """Returns None for a name that has no path in this process, or that leaves its folder."""
        first, slash, rest = name.partition("/")
        if ".." in name.split("/"):
            return None
        if first == HOME or is_temporary(name):
            root = self.home if first == HOME else self._temporary.by_name.get(first)
            return root and root + slash + rest
        if stores.is_bucket_url(name):
            return str(stores.local_path(name))
        return name if os.path.isabs(name) else None


def is_temporary(name: str) -> bool:
    return name.startswith(_TEMPORARY)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parents(path: str) -> list[str]:
    """Returns the parents of a path or a name, the nearest first."""
    found = []
    while (path := path.rpartition("/")[0]) and not path.endswith(":/"):
        found.append(path)
    return found


def real_path(path: str) -> str:
    """Resolves the folder but not the last name, since a link itself is made, moved or removed."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)
