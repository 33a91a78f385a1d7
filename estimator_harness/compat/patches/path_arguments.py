"""The functions through which a script hands TensorFlow a path, each with what it does there.

TensorFlow has no file system for s3://, so a translator may put a local path in a URL's place. An
observer then hears of the access, before it happens. Paths that reach an op as tensors pass none
of these.
"""

import contextlib
import enum
import functools
import gc
import inspect
import io
import os
import re
from collections.abc import Callable
from typing import Any

from estimator_harness.compat.patches import file_events, patching, table
from estimator_harness.compat.patches.file_events import Access


class Use(enum.Enum):
    WRITE = enum.auto()
    # A write that may depend on the file that is there.
    APPEND = enum.auto()
    # A look at what exists and at a folder's names, but at no file's content.
    LOOK = enum.auto()
    STAT = enum.auto()
    READ = enum.auto()
    GLOB = enum.auto()
    # A checkpoint's prefix, or a folder whose latest checkpoint is meant.
    CHECKPOINT = enum.auto()
    REMOVE_FILE = enum.auto()
    REMOVE_TREE = enum.auto()
    MODEL_DIR = enum.auto()


Translate = Callable[[str, Use], str]

# The uses of each function's arguments, by position or by name.
_USES: dict[str, dict[int | str, Use]] = {
    "FileExists": {0: Use.LOOK},
    "IsDirectory": {0: Use.LOOK},
    "GetChildren": {0: Use.LOOK},
    "Stat": {0: Use.STAT},
    "BufferedInputStream": {0: Use.READ},
    "GetMatchingFiles": {0: Use.GLOB},
    "CreateDir": {0: Use.WRITE},
    "RecursivelyCreateDir": {0: Use.WRITE},
    "HasAtomicMove": {0: Use.WRITE},
    "WritableFile": {0: Use.APPEND},
    "CopyFile": {0: Use.READ, 1: Use.APPEND},
    "RenameFile": {0: Use.READ, 1: Use.APPEND},
    "DeleteFile": {0: Use.REMOVE_FILE},
    "DeleteRecursively": {0: Use.REMOVE_TREE},
    "TFRecordWriter.__init__": {"path": Use.WRITE},
    "tf_record_iterator": {"path": Use.READ},
    "EventsWriter": {0: Use.WRITE},
    "EventFileWriter.__init__": {"logdir": Use.WRITE},
    "_create_or_validate_filenames_dataset": {0: Use.READ},
    "DatasetV2.list_files": {"file_pattern": Use.GLOB},
    "Saver.save": {"save_path": Use.WRITE},
    "Saver.restore": {"save_path": Use.CHECKPOINT},
    "CheckpointReader": {0: Use.CHECKPOINT},
    "_set_checkpoint_initializer": {1: Use.CHECKPOINT},
}
_ACCESSES = {
    **dict.fromkeys(("FileExists", "IsDirectory", "Stat"), Access.STAT),
    "GetChildren": Access.LIST,
    **dict.fromkeys(("GetMatchingFiles", "DatasetV2.list_files"), Access.LIST_TREE),
    **dict.fromkeys(("BufferedInputStream", "tf_record_iterator"), Access.READ),
    "_create_or_validate_filenames_dataset": Access.READ,
    **dict.fromkeys(("Saver.restore", "CheckpointReader"), Access.READ_PREFIX),
    "_set_checkpoint_initializer": Access.READ_PREFIX,
    **dict.fromkeys(("WritableFile", "TFRecordWriter.__init__"), Access.WRITE),
    "CreateDir": Access.MAKE_FOLDER,
    "CopyFile": Access.COPY,
    "RenameFile": Access.MOVE,
    **dict.fromkeys(("DeleteFile", "DeleteRecursively"), Access.REMOVE),
}
# These choose the ends of their files' names themselves.
_ADD_TO_A_PREFIX = {"EventFileWriter.__init__": "/events.", "Saver.save": ""}


def translated_by(
    translate: Translate, is_enabled: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    """Wraps the functions as TensorFlow's modules load."""
    calls = {name: functools.partial(_call, translate, name) for name in _USES}
    calls["maybe_overwrite_model_dir_and_session_config"] = functools.partial(
        _settle_model_dir, translate
    )
    wrappers = {name: patching.around(call, is_enabled) for name, call in calls.items()}
    return patching.wrapping(table.SCRIPT_PATHS, wrappers)


def is_known_to_tensorflow(scheme: str) -> bool:
    from tensorflow.python.lib.io import file_io

    return scheme in file_io.get_registered_schemes()


def flush_open_files(is_wanted: Callable[[str], bool]) -> None:
    """Writes out what a script has left for Python's exit to write. It takes a moment.

    `is_wanted` picks among Python's own files, by name.
    """
    from tensorflow.python.lib.io import file_io, tf_record
    from tensorflow.python.summary.writer import event_file_writer

    kinds = file_io.FileIO, tf_record.TFRecordWriter, event_file_writer.EventFileWriter
    all_kinds = (*kinds, io.TextIOWrapper, io.BufferedWriter)
    for file in [value for value in gc.get_objects() if issubclass(type(value), all_kinds)]:
        with contextlib.suppress(Exception):  # It is closed, or only for reading.
            if issubclass(type(file), kinds) or is_wanted(file.name):
                file.flush()


def _call(
    translate: Translate, name: str, stock: Any, instance: Any, args: Any, kwargs: Any
) -> Any:
    args, paths = list(args), []
    for place, use in _USES[name].items():
        if place in kwargs:
            kwargs[place] = _translated(translate, kwargs[place], use)
            paths.append(kwargs[place])
            continue
        if isinstance(place, str):
            place = list(inspect.signature(stock).parameters).index(place)
        if place < len(args):
            args[place] = _translated(translate, args[place], use)
            paths.append(args[place])
    if name in _ADD_TO_A_PREFIX and paths:
        with file_events.reporting_new_files(os.fsdecode(paths[0]) + _ADD_TO_A_PREFIX[name]):
            result = stock(*args, **kwargs)
            if name == "EventFileWriter.__init__":
                instance._ev_writer.FileName()  # This makes the file now, and not on a thread.
            return result
    if paths:
        _report(name, paths, args)
    return stock(*args, **kwargs)


def _report(name: str, paths: list[Any], args: list[Any]) -> None:
    access = _ACCESSES.get(name)
    if name == "WritableFile" and "a" in os.fsdecode(args[1]):
        access = Access.APPEND
    if access in (Access.COPY, Access.MOVE):
        file_events.report(paths[1], access, source=paths[0])
        return
    for path in paths[0] if type(paths[0]) in (list, tuple) else paths[:1]:
        if access is Access.LIST_TREE and isinstance(path, str | bytes):
            _report_pattern(os.fsdecode(path))
        elif name == "RecursivelyCreateDir":
            file_events.report_new_folders(path)
        elif access:
            file_events.report(path, access)


def _report_pattern(pattern: str) -> None:
    fixed, *rest = re.split(r"[*?[]", pattern, maxsplit=1)
    if not rest:
        file_events.report(pattern, Access.STAT)
        return
    access = Access.LIST_TREE if "/" in rest[0] else Access.LIST
    file_events.report(os.path.dirname(fixed) or os.curdir, access)


def _translated(translate: Translate, value: Any, use: Use) -> Any:
    if isinstance(value, str) and "://" in value:
        return translate(value, use)
    if isinstance(value, bytes) and b"://" in value:
        return translate(value.decode(), use).encode()
    if type(value) in (list, tuple):
        return type(value)(_translated(translate, item, use) for item in value)
    return value


def _settle_model_dir(translate: Translate, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    config = stock(*args, **kwargs)
    folder = _translated(translate, config.model_dir, Use.MODEL_DIR)
    file_events.report(folder, Access.MODEL_DIR)
    return config if folder == config.model_dir else config.replace(model_dir=folder)
