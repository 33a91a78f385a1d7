"""Finds the log handlers that the user has added, and tells them from a library's defaults."""

import logging
import sys
from collections.abc import Iterator

_BASIC_FORMAT = logging.Formatter(logging.BASIC_FORMAT)


def handlers_of(record: logging.LogRecord, users_level: int | None) -> Iterator[logging.Handler]:
    """The user's handlers that would get a record, if our logger had the user's level."""
    is_ours = record.name == "estimator_harness"
    source: logging.Logger | None = logging.getLogger(record.name)
    while source is not None:
        inherited_level = source.level if source is logging.root else logging.NOTSET
        if is_ours and record.levelno < (users_level or inherited_level):
            return
        for handler in source.handlers:
            if record.levelno >= handler.level and not _is_library_default(handler, source):
                yield handler
        source = source.parent if source.propagate else None


def writes_to_screen(handler: logging.Handler) -> bool:
    console = getattr(handler, "console", None)  # Rich's handler has one in place of a stream.
    stream = getattr(handler, "stream", None) or getattr(console, "file", None)
    screens = (sys.stdout, sys.__stdout__, sys.stderr)
    return stream is not None and any(stream is screen for screen in screens)


def _is_library_default(handler: logging.Handler, owner: logging.Logger) -> bool:
    """Whether TensorFlow or absl has added a handler for the screen, without being asked."""
    if type(handler).__module__ == "absl.logging":
        return _is_absl_on_screen()
    if type(handler) is not logging.StreamHandler:
        return False
    sample = logging.makeLogRecord({})
    if handler.format(sample) != _BASIC_FORMAT.format(sample):
        return False
    # TensorFlow adds one to its own logger, and absl calls `basicConfig` with no arguments.
    is_on_stderr = handler.stream in (sys.stderr, sys.__stderr__)
    return owner.name == "tensorflow" or (is_on_stderr and owner.level == logging.WARNING)


def _is_absl_on_screen() -> bool:
    """Whether absl writes to the screen, and not just to a log file, as with `--log_dir`."""
    from absl import flags
    from absl import logging as absl_logging

    if not flags.FLAGS.is_parsed() or flags.FLAGS.logtostderr or flags.FLAGS.alsologtostderr:
        return True
    return absl_logging.get_absl_handler().python_handler.stream in (sys.stderr, sys.__stderr__)
