"""The functions through which Python and TensorFlow change files, each with what it does."""

import builtins
import functools
import os
import shutil
from collections.abc import Callable
from typing import Any, Protocol

from estimator_harness.compat.patches import patching, table

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Guard(Protocol):
    def to_read(self, path: Any) -> Any: ...

    def to_write(self, path: Any, *, is_exclusive: bool = False, appends: bool = False) -> Any:
        """Returns the path to write in place of `path`."""

    def to_write_beside(self, prefix: Any) -> Any:
        """Returns the prefix to use for a writer that adds to the name that it is given."""

    def may_create(self, path: Any) -> bool: ...

    def may_make_folder(self, path: Any) -> bool: ...

    def may_remove(self, path: Any) -> bool: ...


def install(guard: Guard) -> None:
    """Sends each change of a file through the guard, for the rest of the process's life."""
    calls: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("link", "symlink", "CopyFile"), _create),
        **dict.fromkeys(("remove", "unlink", "rmdir", "rmtree"), _remove),
        **dict.fromkeys(("DeleteFile", "DeleteRecursively"), _remove),
        **dict.fromkeys(("rename", "replace", "RenameFile"), _rename),
        **dict.fromkeys(("WritableFile", "TFRecordWriter.__init__"), _write),
        "open": _open_descriptor,
        "mkdir": _make_folder,
        "BufferedInputStream": _read,
        "EventsWriter": _write_events,
        "Saver.save": _save,
    }

    def guarded(call: Callable[..., Any]) -> patching.Wrapper:
        return patching.around(functools.partial(call, guard))

    # bz2, tarfile and NumPy keep `open` under names of their own.
    patching.override_everywhere(builtins, "open", guarded(_open)(open))
    patching.install(table.FOLLOWER_FILES, {name: guarded(call) for name, call in calls.items()})


def _first(args: Any, kwargs: dict[str, Any], *names: str) -> tuple[Any, Any]:
    """The first argument, however it is given, and the positional ones after it."""
    if args:
        return args[0], args[1:]
    return kwargs.pop(next(name for name in names if name in kwargs)), ()


def _open(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    file, rest = _first(args, kwargs, "file")
    mode = rest[0] if rest else kwargs.get("mode", "r")
    if isinstance(file, int) or kwargs.get("opener"):
        return stock(file, *rest, **kwargs)
    current = guard.to_read(file)
    file = guard.to_write(file, appends="a" in mode) if set(mode) & set("wax+") else current
    if "r" in mode and file is not current:
        shutil.copyfile(current, file)
    return stock(file, *rest, **kwargs)


def _open_descriptor(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    path, rest = _first(args, kwargs, "path")
    flags = rest[0] if rest else kwargs["flags"]
    is_in_folder = kwargs.get("dir_fd") is not None or os.path.isdir(path)
    if flags & _WRITING_FLAGS and not is_in_folder:
        is_exclusive, keeps_content = bool(flags & os.O_EXCL), not flags & os.O_TRUNC
        current = guard.to_read(path)
        path = guard.to_write(path, is_exclusive=is_exclusive, appends=keeps_content)
        if not flags & os.O_CREAT and os.path.isfile(current) and not os.path.exists(path):
            shutil.copyfile(current, path)
    return stock(path, *rest, **kwargs)


def _write(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    path, rest = _first(args, kwargs, "path")
    appends = bool(rest) and rest[0] in ("a", "ab", "a+")
    return stock(guard.to_write(path, appends=appends), *rest, **kwargs)


def _read(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return stock(guard.to_read(args[0]), *args[1:], **kwargs)


def _write_events(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return stock(guard.to_write_beside(args[0]))


def _save(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if "save_path" in kwargs:
        return stock(*args, **kwargs | {"save_path": guard.to_write_beside(kwargs["save_path"])})
    return stock(args[0], guard.to_write_beside(args[1]), *args[2:], **kwargs)


def _hides_paths(args: Any, kwargs: Any, paths: int) -> bool:
    """Whether the paths can't be read off the call, as when they are relative to a descriptor."""
    folders = (value for name, value in kwargs.items() if name.endswith("dir_fd"))
    return len(args) < paths or any(folder is not None for folder in folders)


def _create(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _hides_paths(args, kwargs, 2) or guard.may_create(args[1]):
        stock(*args, **kwargs)


def _make_folder(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _hides_paths(args, kwargs, 1) or guard.may_make_folder(args[0]):
        stock(*args, **kwargs)


def _remove(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _hides_paths(args, kwargs, 1) or guard.may_remove(args[0]):
        stock(*args, **kwargs)


def _rename(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _hides_paths(args, kwargs, 2):
        stock(*args, **kwargs)
    elif guard.may_remove(args[0]):
        if guard.may_create(args[1]):
            stock(*args, **kwargs)
        elif os.path.isdir(args[0]):  # Rank 0 has put its own at the destination.
            shutil.rmtree(args[0])
        else:
            os.remove(args[0])
