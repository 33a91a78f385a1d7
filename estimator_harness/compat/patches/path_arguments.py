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

import wrapt

from estimator_harness.compat.patches import file_events
from estimator_harness.compat.patches.file_events import Access


class Use(enum.Enum):
    WRITE = enum.auto()
    # A write that may depend on the file that is there.
    APPEND = enum.auto()
    # What there is, and a folder's names, but no file's content.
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

_PYTHON = "tensorflow.python"
_FILE_IO = f"{_PYTHON}.lib.io._pywrap_file_io"
_EVENT_FILES = f"{_PYTHON}.summary.writer.event_file_writer"
_ESTIMATOR = "tensorflow_estimator.python.estimator.estimator"
# The uses of a function's arguments, by position or by name.
_SEAMS: list[tuple[str, str, dict[int | str, Use]]] = [
    (_FILE_IO, "FileExists IsDirectory GetChildren", {0: Use.LOOK}),
    (_FILE_IO, "Stat", {0: Use.STAT}),
    (_FILE_IO, "BufferedInputStream", {0: Use.READ}),
    (_FILE_IO, "GetMatchingFiles", {0: Use.GLOB}),
    (_FILE_IO, "CreateDir RecursivelyCreateDir HasAtomicMove", {0: Use.WRITE}),
    (_FILE_IO, "WritableFile", {0: Use.APPEND}),
    (_FILE_IO, "CopyFile RenameFile", {0: Use.READ, 1: Use.APPEND}),
    (_FILE_IO, "DeleteFile", {0: Use.REMOVE_FILE}),
    (_FILE_IO, "DeleteRecursively", {0: Use.REMOVE_TREE}),
    (f"{_PYTHON}.lib.io.tf_record", "TFRecordWriter.__init__", {"path": Use.WRITE}),
    (f"{_PYTHON}.lib.io.tf_record", "tf_record_iterator", {"path": Use.READ}),
    (f"{_PYTHON}.client._pywrap_events_writer", "EventsWriter", {0: Use.WRITE}),
    (_EVENT_FILES, "EventFileWriter.__init__", {"logdir": Use.WRITE}),
    (f"{_PYTHON}.data.ops.readers", "_create_or_validate_filenames_dataset", {0: Use.READ}),
    (f"{_PYTHON}.data.ops.dataset_ops", "DatasetV2.list_files", {"file_pattern": Use.GLOB}),
    (f"{_PYTHON}.training.saver", "Saver.save", {"save_path": Use.WRITE}),
    (f"{_PYTHON}.training.saver", "Saver.restore", {"save_path": Use.CHECKPOINT}),
    (f"{_PYTHON}.training.py_checkpoint_reader", "CheckpointReader", {0: Use.CHECKPOINT}),
    (f"{_PYTHON}.training.checkpoint_utils", "_set_checkpoint_initializer", {1: Use.CHECKPOINT}),
]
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


def install(translate: Translate, is_enabled: Callable[[], bool]) -> None:
    """For the rest of the process's life, as TensorFlow's modules load."""

    def patch(module: str, name: str, around: Callable[..., Any]) -> None:
        arguments = (around, is_enabled)
        wrap = functools.partial(
            wrapt.wrap_object, name=name, factory=wrapt.FunctionWrapper, args=arguments
        )
        wrapt.register_post_import_hook(wrap, module)

    for module, names, uses in _SEAMS:
        for name in names.split():
            patch(module, name, functools.partial(_call, translate, uses, name))
    settle = functools.partial(_settle_model_dir, translate)
    patch(_ESTIMATOR, "maybe_overwrite_model_dir_and_session_config", settle)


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
    for each in [each for each in gc.get_objects() if issubclass(type(each), all_kinds)]:
        with contextlib.suppress(Exception):  # It is closed, or only for reading.
            if issubclass(type(each), kinds) or is_wanted(each.name):
                each.flush()


def _call(
    translate: Translate,
    uses: dict[int | str, Use],
    name: str,
    stock: Any,
    instance: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    args, paths = list(args), []
    for place, use in uses.items():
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
                instance._ev_writer.FileName()  # Which makes the file now, and not on a thread.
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
    access = Access.STAT if not rest else Access.LIST_TREE if "/" in rest[0] else Access.LIST
    file_events.report((os.path.dirname(fixed) or os.curdir) if rest else pattern, access)


def _translated(translate: Translate, value: Any, use: Use) -> Any:
    if isinstance(value, str) and "://" in value:
        return translate(value, use)
    if isinstance(value, bytes) and b"://" in value:
        return translate(value.decode(), use).encode()
    if type(value) in (list, tuple):
        return type(value)(_translated(translate, each, use) for each in value)
    return value


def _settle_model_dir(translate: Translate, stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    config = stock(*args, **kwargs)
    folder = _translated(translate, config.model_dir, Use.MODEL_DIR)
    file_events.report(folder, Access.MODEL_DIR)
    return config if folder == config.model_dir else config.replace(model_dir=folder)
