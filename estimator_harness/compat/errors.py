"""TensorFlow's errors, whose layout differs between versions."""

import re
from typing import Any

# The name of an Assert op whose data is a message of ours.
OWN_CHECK = "harness_check"

_NOISE = ("Graph execution error", "Detected at node", "Node: ", "Original stack trace")


def gist(error: Any) -> str:
    """An OpError's cause, without the graph's traceback that TensorFlow puts around it."""
    lines = [line for line in error.message.splitlines() if line[:1].strip()]
    cause = next((line for line in lines if not line.startswith(_NOISE)), "no cause given")
    if is_own_check(error):
        cause = " ".join(re.findall(r"\[(.*?)\]", cause)).replace("\\'", "'")
    return cause.strip().rstrip(".")


def is_own_check(error: Any) -> bool:
    return "assertion failed" in error.message and OWN_CHECK in error.message
