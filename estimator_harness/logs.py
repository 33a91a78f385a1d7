"""Decides what reaches the screen and what goes to the log file.

    with logs.capture() as log:      # TensorFlow's noise is held back from here on
        log.move_to(file)            # once there is a run directory
        logs.logger.info("...")      # on the screen and in the file

TensorFlow's C++ code writes straight to file descriptor 2, so that descriptor is pointed at
the file, while `sys.stderr` keeps leading to the screen.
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
import warnings
from collections.abc import Iterable, Iterator
from typing import IO, Any

import wrapt

logger = logging.getLogger("estimator_harness")

_LIBRARY_FILE = re.compile(r"[/\\](tensorflow|tensorflow_estimator|tf_keras|keras|horovod)[/\\]")
_FILE_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")


class Log:
    """The file behind descriptor 2 during a capture."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.warnings: list[str] = []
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

    def close(self) -> None:
        self._early_output.close()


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


@contextlib.contextmanager
def capture(*, to_screen: bool = True) -> Iterator[Log]:
    """Holds back library output. A capture inside another one shares it."""
    global _active
    if _active is not None:
        yield _active
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(_screen_on_its_own_descriptor())
        log = stack.enter_context(contextlib.closing(Log()))
        ours = [_FileHandler(), _WarningsHandler(log), *([_ScreenHandler()] if to_screen else [])]
        stack.enter_context(_routed(logger, ours, logging.INFO))
        stack.enter_context(_routed(logging.getLogger("tensorflow"), [_FileHandler()]))
        stack.enter_context(_library_warnings_in_file())
        _active = log
        try:
            yield log
        finally:
            _active = None


def beside_other_output() -> contextlib.AbstractContextManager[None]:
    """Shows the harness's messages, and leaves a script's output and TensorFlow's as they are."""
    return _routed(logger, [_ScreenHandler()], logging.INFO)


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
def _routed(
    source: logging.Logger, handlers: list[logging.Handler], level: int | None = None
) -> Iterator[None]:
    """Sends a logger's records to `handlers`, and not to the screen by any other way."""

    def divert(record: logging.LogRecord) -> bool:
        for handler in handlers:
            handler.handle(record)
        # A filter, unlike a change of handlers, also silences those added later.
        return False

    previous_level = source.level
    source.addFilter(divert)
    if level is not None:
        source.setLevel(level)
    try:
        yield
    finally:
        source.removeFilter(divert)
        if level is not None:
            source.setLevel(previous_level)


@contextlib.contextmanager
def _library_warnings_in_file() -> Iterator[None]:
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
            _FileHandler().handle(record)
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
