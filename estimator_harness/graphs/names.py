"""The names by which the harness knows its own ops. Loads without TensorFlow."""

import re

# A function renames a node that has the name of one of its outputs.
_COLLECTIVE = re.compile(r"(^|/)harness_(allreduce|allgather|broadcast|alltoall)_\d+(_0)?$")


def is_collective_op(name: str) -> bool:
    """Whether `name` is that of an op that waits for the other workers."""
    return bool(_COLLECTIVE.search(name))
