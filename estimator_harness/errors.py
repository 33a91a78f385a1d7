"""The errors that the harness raises on purpose. Each message gives the cause and the fix."""

import contextlib
import difflib
import os
import traceback
from collections.abc import Iterable

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep


class HarnessError(Exception):
    """Base of the harness's errors. Errors in the user's own code are never turned into one."""

    exit_status = 1
    # AutoGraph keeps the type of an error only if it can see that this is its constructor.
    __init__ = Exception.__init__


class UsageError(HarnessError, ValueError):
    """The command, the config or the model definition is wrong."""

    exit_status = 2


class InvalidHP(UsageError):
    """Raised by a model to reject its hyperparameters. A search draws others in their place."""


class RunError(HarnessError, RuntimeError):
    """The run could not continue."""


class InconsistentState(RunError):
    """The model's state is not worth saving, as after a NaN loss."""


class NanLoss(InconsistentState):
    """The loss is NaN. A managed script gets Estimator's own error instead."""


class WorkerLost(RunError):
    """A collective call has failed because another worker has left it."""


class StorageError(RunError):
    """The storage has failed. That is no fault of the model, so it stops a whole search."""


class DiskFull(StorageError):
    pass


class Interrupted(BaseException):
    """A signal stopped the run. Not an Exception, so that no handler on the way swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns ' Did you mean ...?' with the nearest choice, or '' if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def user_traceback(error: BaseException) -> str:
    """Formats an error without the harness's frames that lead up to the user's code."""
    start = error.__traceback__
    while start is not None and start.tb_frame.f_code.co_filename.startswith(
        (_PACKAGE_FOLDER, "<frozen", contextlib.__file__)
    ):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
