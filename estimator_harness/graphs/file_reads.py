"""Finds the reads of files that a session makes only once.

TensorFlow takes `read_file` and `matching_files` for pure functions. Given a constant path, it
replaces them with their first result, which a session that is kept would go on using.
"""

from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from estimator_harness.compat.private import op_facts
from estimator_harness.graphs import ancestry

_READS = frozenset({"MatchingFiles", "ReadFile"})


def constant_paths(ops: Iterable[tf.Operation]) -> list[tf.Tensor]:
    """The constants that make up the paths. A run that feeds them reads the files again."""
    sources = ancestry.ancestors((op for op in ops if op.type in _READS), control=False)
    constants = (op.outputs[0] for op in ancestry.in_order(sources) if op.type == "Const")
    return [constant for constant in constants if constant.dtype == tf.string]


def may_go_stale(ops: Collection[tf.Operation], *, fed: Collection[tf.Operation] = ()) -> bool:
    """`fed` are those of `ops` that run with their `constant_paths` fed."""
    reads = [op for op in ops if op.type in _READS and op not in fed]
    of_constants = (not any(map(ancestry.reads_input, ancestry.ancestors([op]))) for op in reads)
    return any(of_constants) or any(_reads_a_constant(op_facts.nodes_in_functions(o)) for o in ops)


def _reads_a_constant(nodes: Sequence[tf.compat.v1.NodeDef]) -> bool:
    reads = {node.name for node in nodes if node.op in _READS}
    constants: set[str] = set()
    while reads.isdisjoint(constants):
        found = {node.name for node in nodes if reads and _sources(node) <= constants}
        if found == constants:
            return False
        constants = found
    return True


def _sources(node: tf.compat.v1.NodeDef) -> set[str]:
    return {name.partition(":")[0] for name in node.input if not name.startswith("^")}
