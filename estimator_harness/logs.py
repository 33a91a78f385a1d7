"""Decides what reaches the screen and what goes to the log file.

    with logs.capture() as log:      # TensorFlow's noise is held back from here on
        log.move_to(file)            # once there is a run directory
        logs.logger.info("...")      # on the screen and in the file

TensorFlow's C++ code writes straight to file descriptor 2, so that descriptor is pointed at
the file, while `sys.stderr` keeps leading to the screen.

The user's own handlers get the records too. One that writes to the screen does so in our place.
"""

import contextlib
import errno
import faulthandler
import functools
import logging
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import wrapt

logger = logging.getLogger("estimator_harness")

_TENSORFLOW = logging.getLogger("tensorflow")
_FORWARDED_FIELDS = (
    *("name", "levelno", "levelname", "created", "msecs", "process"),
    *("pathname", "filename", "module", "lineno", "funcName"),
)
_LIBRARY_FILE = re.compile(r"[/\\](tensorflow|tensorflow_estimator|tf_keras|keras|horovod)[/\\]")
_BASIC_FORMAT = logging.Formatter(logging.BASIC_FORMAT)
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
        """Once for each error, however many callers it passes on its way out."""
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
    """A capture does this as it ends. Call it where the log is needed before then."""
    if _active is not None:
        _active.write_failure(error)


def write_to_file(text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk is reported where it matters: on a save.
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


class Tolerant(wrapt.ObjectProxy):
    """A stream that drops its text once its terminal or pipe has closed, and so costs no work."""

    def write(self, text: str) -> int:
        with self._dropping():
            self.__wrapped__.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._dropping():
            self.__wrapped__.flush()

    @contextlib.contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_terminal = stat.S_ISCHR(os.fstat(self.fileno()).st_mode)  # `isatty` fails by now.
            if not (
                isinstance(error, ConnectionError) or (error.errno == errno.EIO and is_terminal)
            ):
                raise
            with open(os.devnull, "wb") as nowhere:  # Or Python's last flush would fail too.
                os.dup2(nowhere.fileno(), self.fileno(), os.get_inheritable(self.fileno()))


@contextlib.contextmanager
def tolerant_stdout() -> Iterator[None]:
    """Keeps a `print` from failing because no one reads it any more."""
    if sys.stdout is None or sys.stdout is not sys.__stdout__:
        yield
        return
    original, tolerant = sys.stdout, Tolerant(sys.stdout)
    sys.stdout = tolerant
    try:
        yield
    finally:
        if sys.stdout is tolerant:
            sys.stdout = original
        with contextlib.suppress(OSError, ValueError):
            tolerant.flush()


def print_to_stderr(text: str) -> None:
    print(text, file=Tolerant(sys.stderr), flush=True)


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
# Those of `also_to_file`.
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
        stack.enter_context(_tensorflow_records(to_screen))
        stack.enter_context(_library_warnings_in_file(to_screen))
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
    """For a launched worker, whose user has their handlers, and their `level`, in the launcher."""
    global _forward
    _forward = send
    if level != tensorflow_level():
        _TENSORFLOW.setLevel(level)


def handle_forwarded(fields: dict[str, Any]) -> None:
    """The worker has seen to the screen."""
    record = logging.makeLogRecord(fields)
    for handler in _users_handlers(record):
        if not _writes_to_screen(handler):
            try:
                handler.handle(record)
            except Exception:  # This thread also hears the worker's heartbeat.
                handler.handleError(record)


@functools.cache
def _screen_descriptor() -> int:
    """One for all captures, never closed: the user's progress bar or handler may still hold it."""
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
    if sys.stderr is old:
        sys.stderr = new
    loggers = (logging.root, *logging.root.manager.loggerDict.values())
    handlers = [handler for each in loggers for handler in getattr(each, "handlers", ())]
    if "absl.logging" in sys.modules:
        handlers.append(sys.modules["absl.logging"].get_absl_handler().python_handler)
    for handler in handlers:
        if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
            handler.stream = new


@contextlib.contextmanager
def _own_records(handlers: list[logging.Handler], to_screen: bool) -> Iterator[None]:
    global _users_level
    screen, previous_level, outer_users_level = _ScreenHandler(), logger.level, _users_level

    def route(record: logging.LogRecord) -> None:
        for handler in (*handlers, *_copies):
            handler.handle(record)
        is_shown = _pass_to_user(record, to_screen)
        if to_screen and not is_shown:
            screen.handle(record)

    if outer_users_level is None:
        _users_level = previous_level
    logger.setLevel(logging.INFO)
    try:
        with _diverted(logger, route):
            yield
    finally:
        logger.setLevel(previous_level)
        _users_level = outer_users_level


def _tensorflow_records(to_screen: bool) -> contextlib.AbstractContextManager[None]:
    return _diverted(_TENSORFLOW, lambda record: _route_library_record(record, to_screen))


def _route_library_record(record: logging.LogRecord, to_screen: bool) -> None:
    _FileHandler().handle(record)
    _pass_to_user(record, to_screen)


@contextlib.contextmanager
def _diverted(source: logging.Logger, route: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Sends a logger's records to `route`, and nowhere else."""

    def divert(record: logging.LogRecord) -> bool:
        route(record)
        # A filter, unlike a change of handlers, also silences those added later.
        return False

    source.addFilter(divert)
    try:
        yield
    finally:
        source.removeFilter(divert)


def _pass_to_user(record: logging.LogRecord, to_screen: bool) -> bool:
    """Returns whether one of the user's handlers has put the record on the screen."""
    is_shown = is_kept = False
    for handler in _users_handlers(record):
        if not _writes_to_screen(handler):
            is_kept = bool(handler.handle(record)) or is_kept
        elif to_screen:
            is_shown = bool(handler.handle(record)) or is_shown
    # If the model's import has added a handler here, it has added the same one in the launcher.
    if _forward and not is_kept:
        with contextlib.suppress(TypeError, ValueError):  # A library's malformed message.
            fields = {name: getattr(record, name) for name in _FORWARDED_FIELDS}
            _forward({**fields, "msg": logging.Formatter().format(record)})
    return is_shown


def _users_handlers(record: logging.LogRecord) -> Iterator[logging.Handler]:
    """Those that `logging` would give a record to, at the levels that the user has set."""
    is_ours = record.name == logger.name
    source: logging.Logger | None = logging.getLogger(record.name)
    while source is not None:
        inherited_level = source.level if source is logging.root else logging.NOTSET
        if is_ours and record.levelno < (_users_level or inherited_level):
            return
        for handler in source.handlers:
            if record.levelno >= handler.level and not _is_library_default(handler, source):
                yield handler
        source = source.parent if source.propagate else None


def _writes_to_screen(handler: logging.Handler) -> bool:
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
    return owner is _TENSORFLOW or (is_on_stderr and owner.level == logging.WARNING)


def _is_absl_on_screen() -> bool:
    """False if it writes to the user's log file alone, as with `--log_dir`."""
    from absl import flags
    from absl import logging as absl_logging

    if not flags.FLAGS.is_parsed() or flags.FLAGS.logtostderr or flags.FLAGS.alsologtostderr:
        return True
    return absl_logging.get_absl_handler().python_handler.stream in (sys.stderr, sys.__stderr__)


@contextlib.contextmanager
def _library_warnings_in_file(to_screen: bool) -> Iterator[None]:
    show = warnings.showwarning

    def route(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        # TensorFlow attributes its deprecations to the caller's file.
        if _LIBRARY_FILE.search(filename) or re.search(r"`(tf|layer)\..*deprecated", str(message)):
            write_to_file(warnings.formatwarning(message, category, filename, lineno))
        else:
            show(message, category, filename, lineno, *rest)

    def divert_deprecation(record: logging.LogRecord) -> bool:
        from_library = bool(_LIBRARY_FILE.search(record.pathname))
        if from_library:
            _route_library_record(record, to_screen)
            if str(record.msg).startswith("`lr` is deprecated"):
                logger.warning("A Keras optimizer ignores its `lr`. Write learning_rate instead.")
        return not from_library

    absl_logger = _absl_logger()
    warnings.showwarning = route  # type: ignore[assignment]
    absl_logger.addFilter(divert_deprecation)
    try:
        yield
    finally:
        absl_logger.removeFilter(divert_deprecation)
        warnings.showwarning = show


def _absl_logger() -> logging.Logger:
    from absl import logging as absl_logging

    return absl_logging.get_absl_logger()
