"""TensorFlow's errors, whose layout differs between versions."""

import contextlib
import errno
import os
import re
import sys
from typing import Any

from estimator_harness.errors import RunError

# The name of an Assert op whose data is a message of ours.
OWN_CHECK = "harness_check"

_NOISE = ("Graph execution error", "Detected at node", "Node: ", "Original stack trace")
# The type that TensorFlow gives each errno of a write that found no room.
_NO_ROOM = {
    errno.ENOSPC: "ResourceExhaustedError",
    errno.EDQUOT: "ResourceExhaustedError",
    errno.EFBIG: "OutOfRangeError",
}
# Its Python functions raise built-in types, so only their own sentences tell them apart.
_NEEDS_A_SEED = re.compile(
    r'(tf\.[\w.]+ requires|Random ops require|"\w+" cannot be called) .*determinism is enabled.*'
)


def gist(error: Any) -> str:
    """An OpError's cause, without the graph's traceback that TensorFlow puts around it."""
    lines = [line for line in error.message.splitlines() if line[:1].strip()]
    cause = next((line for line in lines if not line.startswith(_NOISE)), "no cause given")
    if is_own_check(error):
        cause = " ".join(re.findall(r"\[(.*?)\]", cause)).replace("\\'", "'")
    return cause.strip().rstrip(".")


def cause(error: Any) -> str:
    """`gist`, with the traceback of the user's Python function if one has raised."""
    found = re.search(r"^Traceback \(most recent.*?(?=^\s*\[\[|\Z)", error.message, re.M | re.S)
    lines = filter(str.strip, found[0].splitlines() if found else ())
    return "\n".join([f"{gist(error)}.", *lines])


def behind_undecodable(error: BaseException) -> BaseException | None:
    """The OpError that TensorFlow could not raise, because its message quotes a binary record."""
    if not (isinstance(error, UnicodeDecodeError) and b"[[{{node " in error.object):
        return None
    message = error.object.decode("ascii", errors="backslashreplace")
    return sys.modules["tensorflow"].errors.InvalidArgumentError(None, None, message)


def is_own_check(error: Any) -> bool:
    return "assertion failed" in error.message and OWN_CHECK in error.message


def no_room_errno(error: Any) -> int | None:
    """The errno, if this is Python's or TensorFlow's error for a full disk, quota or file."""
    if isinstance(error, OSError):
        return error.errno if error.errno in _NO_ROOM else None
    for code, kind in _NO_ROOM.items():
        if _is_from_kernel(error, kind) and f"; {os.strerror(code)}" in error.message:
            return code
    return None


def determinism_refusal(error: Exception) -> str | None:
    """TensorFlow's words, if it has refused an op because op determinism is on."""
    if _is_from_kernel(error, "UnimplementedError", "FailedPreconditionError"):
        return f"{gist(error)}." if re.search("[Dd]eterminis", gist(error)) else None
    found = isinstance(error, ValueError | RuntimeError) and _NEEDS_A_SEED.search(str(error))
    return found[0].strip() if found else None


def _is_from_kernel(error: Any, *kinds: str) -> bool:
    """Whether it is such an OpError, and not the error of a Python function that an op called."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    is_such = any(isinstance(error, getattr(errors, kind, ())) for kind in kinds)
    return is_such and "Traceback (most recent call last)" not in error.message


def failed_nodes(error: BaseException | None) -> list[str]:
    """The names of the op that has raised an OpError, and of those that called its function."""
    return re.findall(r"\[\[(?:\{\{node )?([^\s\]{}]+)", getattr(error, "message", ""))


def failed_op(error: BaseException | None, graph: Any) -> Any:
    """The op of `graph` that has raised an OpError, or None if that isn't known."""
    for name in reversed(failed_nodes(error)):
        with contextlib.suppress(KeyError, ValueError):
            return graph.get_operation_by_name(name)
    # The error of an op in a branch names only the branch's function.
    functions = re.findall(r"\[\[\{\{function_node (\S+)\}\}", getattr(error, "message", ""))
    callers = [
        op
        for op in (graph.get_operations() if functions else ())
        if op.type != "Const" and any(v.func.name in functions for v in op.node_def.attr.values())
    ]
    return callers[0] if len(callers) == 1 else None


def explained(error: Any, text: str) -> RunError:
    """A RunError that handlers of the OpError's own type still catch."""
    members = {"__init__": Exception.__init__, "__str__": lambda _: text}
    both = type(type(error).__name__, (RunError, type(error)), members)(text)
    vars(both).update(vars(error))
    return both
