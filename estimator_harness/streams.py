"""Standard streams whose reader may have gone, as after a closed terminal or `| head`."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator

import wrapt


class Tolerant(wrapt.ObjectProxy):
    """A stream that drops its text, and raises no error, once its terminal or pipe has closed."""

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
