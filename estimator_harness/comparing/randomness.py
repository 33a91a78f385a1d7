"""Finds the random ops in a training graph, which draw other numbers on another stack."""

import re
from typing import Any

_INITIALIZER = re.compile(r"(^|/)Initializer(_\d+)?/")
_DRAWS = re.compile(
    r"Random(?!.*(Queue|Dataset|SeedGenerator|GetKey|GetAlg))|TruncatedNormal|Multinomial|Sample(r|Dist)"
)
_SHUFFLES = re.compile(r"Shuffle.*Dataset|RandomShuffleQueue|RandomDataset")

INITIAL_VALUES = "random initial values"


def kinds_in(graph_def: Any) -> dict[str, str]:
    """Each kind of randomness that the graph has, with the name of an op as its example."""
    found: dict[str, str] = {}
    in_functions = [node for function in graph_def.library.function for node in function.node_def]
    for node in (*graph_def.node, *in_functions):
        if _SHUFFLES.search(node.op):
            found.setdefault("a shuffled input", node.name)
        elif _DRAWS.search(node.op):
            kind = INITIAL_VALUES if _INITIALIZER.search(node.name) else "draws in each step"
            found.setdefault(kind, node.name)
    return found
