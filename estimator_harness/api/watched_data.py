"""The config's `data`, as a dict that notes which keys the model has looked up."""

from collections.abc import Iterator
from typing import Any

# Stands for any use but the look-up of one key, such as `**data` or `items()`.
ALL_KEYS = object()


class WatchedData(dict[Any, Any]):
    def __init__(self, values: dict[Any, Any], read_keys: set[Any]) -> None:
        super().__init__(values)
        self._read_keys = read_keys

    def __getitem__(self, key: Any) -> Any:
        self._read_keys.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._read_keys.add(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __getattribute__(self, name: str) -> Any:
        if name != "get" and not name.startswith("_"):
            self._read_keys.add(ALL_KEYS)
        return super().__getattribute__(name)

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)
