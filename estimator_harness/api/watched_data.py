"""The config's `data`, as a dict that notes how the model has used each key, at any depth."""

import copy
import enum
from collections.abc import Iterator
from typing import Any

KeyPath = tuple[Any, ...]


class Use(enum.Enum):
    # Looked up by its name.
    READ = enum.auto()
    # Only asked for with `in`.
    TESTED = enum.auto()
    # Taken with all the others, as by `**data` or `items()`. What became of it is unknown.
    COPIED = enum.auto()


class WatchedData(dict[Any, Any]):
    def __init__(
        self, values: Any = (), uses: set[tuple[KeyPath, Use]] | None = None, path: KeyPath = ()
    ) -> None:
        """Adds accesses to `uses`, which is optional since `tf.nest` calls this like `dict`."""
        super().__init__(values)
        self._uses = set() if uses is None else uses
        self._path = path
        # `**data` lists the keys and then looks each up, which is no sign of interest in it.
        self._just_listed: set[Any] = set()
        for key, value in super().items():
            if type(value) is dict:
                self[key] = WatchedData(value, self._uses, (*path, key))

    def _note(self, key: Any, use: Use) -> None:
        self._uses.add(((*self._path, key), use))

    def _note_all(self) -> None:
        for key in super().keys():  # noqa: SIM118
            self._note(key, Use.COPIED)

    def __getitem__(self, key: Any) -> Any:
        self._note(key, Use.COPIED if key in self._just_listed else Use.READ)
        self._just_listed.discard(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._note(key, Use.READ)
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        self._note(key, Use.READ)
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self._note(key, Use.READ)
        return super().setdefault(key, default)

    def __contains__(self, key: Any) -> bool:
        self._note(key, Use.TESTED)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def keys(self) -> Any:
        self._note_all()
        self._just_listed = set(super().keys())
        return super().keys()

    def values(self) -> Any:
        self._note_all()
        return super().values()

    def items(self) -> Any:
        self._note_all()
        return super().items()

    def popitem(self) -> tuple[Any, Any]:
        self._note_all()
        return super().popitem()

    def copy(self) -> "WatchedData":
        return WatchedData(super().items(), self._uses, self._path)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "WatchedData":
        """Stays watched, since Estimator copies its `params`, which may be the data."""
        return WatchedData(copy.deepcopy(list(super().items()), memo), self._uses, self._path)

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)
