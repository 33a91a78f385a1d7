"""The functions through which Python and TensorFlow change files, each with what it does."""

import functools
import gc
import os
import shutil
from collections.abc import Callable
from typing import Any, Protocol

import wrapt

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Guard(Protocol):
    def to_read(self, path: Any) -> Any: ...

    def to_write(self, path: Any, *, is_exclusive: bool = False, appends: bool = False) -> Any:
        """The path to write in place of `path`."""

    def to_write_beside(self, prefix: Any) -> Any:
        """Likewise, for a writer that adds to the name that it is given."""

    def may_create(self, path: Any) -> bool: ...

    def may_make_folder(self, path: Any) -> bool: ...

    def may_remove(self, path: Any) -> bool: ...


def install(guard: Guard) -> None:
    """For the rest of the process's life."""
    from tensorflow.python.client import _pywrap_events_writer
    from tensorflow.python.lib.io import _pywrap_file_io, tf_record
    from tensorflow.python.training import saver

    def patch(owner: Any, names: str, around: Callable[..., Any]) -> None:
        for name in names.split():
            wrapper = wrapt.FunctionWrapper(getattr(owner, name), functools.partial(around, guard))
            setattr(owner, name, wrapper)

    _replace_everywhere(open, wrapt.FunctionWrapper(open, functools.partial(_open, guard)))
    patch(_pywrap_file_io, "BufferedInputStream", _read)
    patch(os, "open", _open_descriptor)
    patch(os, "mkdir", _make_folder)
    patch(os, "link symlink", _creating(1))
    patch(os, "remove unlink rmdir", _remove)
    patch(os, "rename replace", _rename)
    patch(shutil, "rmtree", _remove)
    patch(_pywrap_file_io, "WritableFile", _write)
    patch(_pywrap_file_io, "CopyFile", _creating(1))
    patch(_pywrap_file_io, "DeleteFile DeleteRecursively", _remove)
    patch(_pywrap_file_io, "RenameFile", _rename)
    patch(tf_record.TFRecordWriter, "__init__", _write)
    patch(_pywrap_events_writer, "EventsWriter", _write_events)
    patch(saver.Saver, "save", _save)


def _replace_everywhere(stock: Any, wrapper: Any) -> None:
    """Also where a module has kept it under a name of its own, as bz2, tarfile and NumPy do."""
    gc.unfreeze()  # Or the modules that were there when TensorFlow was imported would be missed.
    for holder in gc.get_referrers(stock):
        if type(holder) is dict:
            holder.update({name: wrapper for name, value in holder.items() if value is stock})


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


def _has_own_meaning(args: Any, kwargs: Any, paths: int) -> bool:
    """Whether the paths can't be read off the call, as when they are relative to a descriptor."""
    return len(args) < paths or any(
        k.endswith("dir_fd") and v is not None for k, v in kwargs.items()
    )


def _creating(index: int) -> Callable[..., None]:
    def create(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
        if _has_own_meaning(args, kwargs, index + 1) or guard.may_create(args[index]):
            stock(*args, **kwargs)

    return create


def _make_folder(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _has_own_meaning(args, kwargs, 1) or guard.may_make_folder(args[0]):
        stock(*args, **kwargs)


def _remove(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _has_own_meaning(args, kwargs, 1) or guard.may_remove(args[0]):
        stock(*args, **kwargs)


def _rename(guard: Guard, stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _has_own_meaning(args, kwargs, 2):
        stock(*args, **kwargs)
    elif guard.may_remove(args[0]):
        if guard.may_create(args[1]):
            stock(*args, **kwargs)
        else:  # Rank 0 has put its own there.
            shutil.rmtree(args[0]) if os.path.isdir(args[0]) else os.remove(args[0])
