"""TensorFlow's errors, whose layout differs between versions."""

from typing import Any

_NOISE = ("Graph execution error", "Detected at node", "Node: ", "Original stack trace")


def gist(error: Any) -> str:
    """An OpError's cause, without the graph's traceback that TensorFlow puts around it."""
    lines = [line for line in error.message.splitlines() if line[:1].strip()]
    cause = next((line for line in lines if not line.startswith(_NOISE)), "no cause given")
    return cause.strip().rstrip(".")
