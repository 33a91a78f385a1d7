"""Decides what reaches the screen and what goes to the log file.

    with logs.capture() as log:      # TensorFlow's noise is held back from here on
        log.move_to(file)            # once there is a run directory
        logs.logger.info("...")      # on the screen and in the file

TensorFlow's C++ code writes straight to file descriptor 2, so that descriptor is pointed at
the file, while `sys.stderr` keeps leading to the screen.

The user's own handlers get the records too. One that writes to the screen does so in our place.
"""

import contextlib
import faulthandler
import functools
import logging
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

from estimator_harness import log_handlers
from estimator_harness.streams import Tolerant

logger = logging.getLogger("estimator_harness")

_TENSORFLOW = logging.getLogger("tensorflow")
_FORWARDED_FIELDS = (
    *("name", "levelno", "levelname", "created", "msecs", "process"),
    *("pathname", "filename", "module", "lineno", "funcName"),
)
_LIBRARY_FILE = re.compile(r"[/\\](tensorflow|tensorflow_estimator|tf_keras|keras|horovod)[/\\]")
_FILE_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")


class Log:
    """The file behind descriptor 2 during a capture."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.warnings: list[str] = []
        self._written_failure: BaseException | None = None
        self._early_output = tempfile.TemporaryFile()  # noqa: SIM115
        os.dup2(self._early_output.fileno(), 2)

    def move_to(self, file: IO[bytes]) -> None:
        """Appends what has been logged so far, and all that follows, to a file. Closes `file`."""
        with file:
            if not self._early_output.closed:
                self._early_output.seek(0)
                shutil.copyfileobj(self._early_output, file)
                self._early_output.close()
            os.dup2(file.fileno(), 2)

    def write_failure(self, error: BaseException | None) -> None:
        """Logs an error once, however many callers it passes on its way out."""
        if isinstance(error, Exception) and error is not self._written_failure:
            self._written_failure = error
            write_to_file(_describe_failure(error))

    def close(self) -> None:
        self._early_output.close()


def _describe_failure(error: Exception) -> str:
    text = "".join(traceback.format_exception(error)).rstrip()
    fields = {"name": logger.name, "levelname": "ERROR", "msg": f"The job has failed.\n{text}"}
    return _FILE_FORMAT.format(logging.makeLogRecord(fields))


def write_failure(error: BaseException | None) -> None:
    """Logs the error now, for a caller that needs the log before the capture ends."""
    if _active is not None:
        _active.write_failure(error)


def write_to_file(text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk is reported where it matters: on a save.
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


class _FileHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(TypeError, ValueError):  # A library's malformed message.
            write_to_file(_FILE_FORMAT.format(record))


class _CopyHandler(logging.Handler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        self.write(_FILE_FORMAT.format(record))

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A full disk, or a file that was closed.
            self._file.write(f"{text}\n".encode(errors="backslashreplace"))
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        super().close()


class _WarningsHandler(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self._log.warnings.append(record.getMessage())


class _ScreenHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with contextlib.suppress(OSError):  # A closed terminal must not cost the checkpoint.
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)
            sys.stderr.flush()


_active: Log | None = None
# The level that the user has given our logger, whose own is INFO while its records are routed.
_users_level: int | None = None
# The handlers that `also_to_file` has added.
_copies: list[logging.Handler] = []
# In a launched worker, this sends a record to the launcher.
_forward: Callable[[dict[str, Any]], None] | None = None


@contextlib.contextmanager
def capture(*, to_screen: bool = True) -> Iterator[Log]:
    """Holds back library output. A capture inside another one shares it."""
    with contextlib.nullcontext(_active) if _active else _new_capture(to_screen) as log:
        try:
            yield log
        except Exception as error:
            log.write_failure(error)
            raise


@contextlib.contextmanager
def _new_capture(to_screen: bool) -> Iterator[Log]:
    global _active
    with contextlib.ExitStack() as stack:
        stack.enter_context(_screen_on_its_own_descriptor())
        log = stack.enter_context(contextlib.closing(Log()))
        stack.enter_context(_own_records([_FileHandler(), _WarningsHandler(log)], to_screen))
        stack.enter_context(_library_records(to_screen))
        stack.enter_context(_library_warnings_in_file())
        _active = log
        try:
            yield log
        finally:
            _active = None


def beside_other_output() -> contextlib.AbstractContextManager[None]:
    """Shows the harness's messages, and leaves a script's output and TensorFlow's as they are."""
    return _own_records([], to_screen=True)


@contextlib.contextmanager
def also_to_file(file: IO[bytes]) -> Iterator[None]:
    """Copies the harness's own records to a file, and any error that ends the block. Closes it."""
    handler = _CopyHandler(file)
    with contextlib.closing(handler), contextlib.ExitStack() as stack:
        if _users_level is None:  # Nothing routes the records yet.
            stack.enter_context(beside_other_output())
        _copies.append(handler)
        stack.callback(_copies.remove, handler)
        try:
            yield
        except Exception as error:
            handler.write(_describe_failure(error))
            raise


def tensorflow_level() -> int:
    return _TENSORFLOW.getEffectiveLevel()


def forward_records(send: Callable[[dict[str, Any]], None], level: int) -> None:
    """Sends a launched worker's records to the launcher, which has the user's handlers."""
    global _forward
    _forward = send
    if level != tensorflow_level():
        _TENSORFLOW.setLevel(level)


def handle_forwarded(fields: dict[str, Any]) -> None:
    """Gives a worker's record to the user's handlers. The worker itself writes to the screen."""
    record = logging.makeLogRecord(fields)
    for handler in log_handlers.handlers_of(record, _users_level):
        if not log_handlers.writes_to_screen(handler):
            try:
                handler.handle(record)
            except Exception:  # This thread also hears the worker's heartbeat.
                handler.handleError(record)


@functools.cache
def _screen_descriptor() -> int:
    """All captures share it, and it is never closed, since the user's handlers may keep it."""
    return os.dup(2)


@contextlib.contextmanager
def _screen_on_its_own_descriptor() -> Iterator[None]:
    original = sys.stderr
    Tolerant(original).flush()
    descriptor = os.dup2(2, _screen_descriptor(), inheritable=False)
    screen = Tolerant(
        open(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    )
    reports_crashes = not faulthandler.is_enabled()
    if reports_crashes:
        faulthandler.enable(screen, all_threads=False)
    if original is sys.__stderr__:
        _replace_stderr(original, screen)
    try:
        yield
    finally:
        if reports_crashes:
            faulthandler.disable()
        _replace_stderr(screen, original)
        os.dup2(descriptor, 2)


def silence_screen() -> None:
    """During a capture, sends prints and the user's logging to the file too."""
    file = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    _replace_stderr(sys.stderr, file)
    sys.stdout = file


def _replace_stderr(old: Any, new: Any) -> None:
    """Also moves the log handlers that hold the old stream, or they would leave the screen."""
    if sys.stderr is old:
        sys.stderr = new
    loggers = (logging.root, *logging.root.manager.loggerDict.values())
    handlers = [handler for owner in loggers for handler in getattr(owner, "handlers", ())]
    if "absl.logging" in sys.modules:
        handlers.append(sys.modules["absl.logging"].get_absl_handler().python_handler)
    for handler in handlers:
        if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
            handler.stream = new


@contextlib.contextmanager
def _own_records(handlers: list[logging.Handler], to_screen: bool) -> Iterator[None]:
    global _users_level
    screen, previous_level, outer_users_level = _ScreenHandler(), logger.level, _users_level

    def route(record: logging.LogRecord) -> bool:
        for handler in (*handlers, *_copies):
            handler.handle(record)
        is_shown = _pass_to_user(record, to_screen)
        if to_screen and not is_shown:
            screen.handle(record)
        return False

    if outer_users_level is None:
        _users_level = previous_level
    logger.setLevel(logging.INFO)
    try:
        with _filtered(logger, route):
            yield
    finally:
        logger.setLevel(previous_level)
        _users_level = outer_users_level


@contextlib.contextmanager
def _library_records(to_screen: bool) -> Iterator[None]:
    """Sends TensorFlow's records to the file and to the user's handlers, and nowhere else."""
    from absl import logging as absl_logging

    def route(record: logging.LogRecord) -> bool:
        _FileHandler().handle(record)
        _pass_to_user(record, to_screen)
        return False

    def route_from_absl(record: logging.LogRecord) -> bool:
        if not _LIBRARY_FILE.search(record.pathname):
            return True
        route(record)
        if str(record.msg).startswith("`lr` is deprecated"):
            logger.warning("A Keras optimizer ignores its `lr`. Write learning_rate instead.")
        return False

    with _filtered(_TENSORFLOW, route), _filtered(absl_logging.get_absl_logger(), route_from_absl):
        yield


@contextlib.contextmanager
def _filtered(source: logging.Logger, keeps: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """A change of handlers won't do, since TensorFlow adds one for the screen as it first logs."""
    source.addFilter(keeps)
    try:
        yield
    finally:
        source.removeFilter(keeps)


def _pass_to_user(record: logging.LogRecord, to_screen: bool) -> bool:
    """Returns whether one of the user's handlers has put the record on the screen."""
    is_shown = is_kept = False
    for handler in log_handlers.handlers_of(record, _users_level):
        if not log_handlers.writes_to_screen(handler):
            is_kept = bool(handler.handle(record)) or is_kept
        elif to_screen:
            is_shown = bool(handler.handle(record)) or is_shown
    # If the model's import has added a handler here, it has added the same one in the launcher.
    if _forward and not is_kept:
        with contextlib.suppress(TypeError, ValueError):  # A library's malformed message.
            fields = {name: getattr(record, name) for name in _FORWARDED_FIELDS}
            _forward({**fields, "msg": logging.Formatter().format(record)})
    return is_shown


@contextlib.contextmanager
def _library_warnings_in_file() -> Iterator[None]:
    show = warnings.showwarning

    def route(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        # TensorFlow attributes its deprecations to the caller's file.
        if _LIBRARY_FILE.search(filename) or re.search(r"`(tf|layer)\..*deprecated", str(message)):
            write_to_file(warnings.formatwarning(message, category, filename, lineno))
        else:
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = route  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
