"""Writes the branch that `tf.debugging` puts around an Assert out as that Assert alone.

One branch in a run slows TensorFlow's handling of every op, and a canned head has two.
"""

from typing import TypeAlias

import tensorflow as tf

from estimator_harness.compat.private import op_facts

NodeDef: TypeAlias = tf.compat.v1.NodeDef
_HARMLESS = ("Const", "Identity", "NoOp")


def without_branch(guard: NodeDef, graph: tf.Graph) -> list[NodeDef]:
    """Returns the nodes that do the same as `guard`, or `guard` itself if it is something else."""
    if guard.op != "If" or not guard.name.endswith("/AssertGuard"):
        return [guard]
    passed, failed = (
        op_facts.function_definition(graph, guard.attr[name].func.name)
        for name in ("then_branch", "else_branch")
    )
    others = [node for node in (*passed.node_def, *failed.node_def) if node.op not in _HARMLESS]
    if [node.op for node in others] != ["Assert"] or len(failed.signature.output_arg) != 1:
        return [guard]
    condition, *given = guard.input
    arguments = [argument.name for argument in failed.signature.input_arg]
    sources = dict(zip(arguments, given, strict=False))
    controls = given[len(arguments) :]

    def outside(node: NodeDef, inputs: list[str]) -> NodeDef:
        return NodeDef(name=f"{guard.name}/{node.name}", op=node.op, input=inputs, attr=node.attr)

    constants = {f"{n.name}:output:0": outside(n, []) for n in failed.node_def if n.op == "Const"}
    sources |= {name: node.name for name, node in constants.items()}
    inputs = [sources.get(name, "") for name in others[0].input]
    if not all(inputs) or inputs[0] != condition:
        return [guard]
    check = outside(others[0], [*inputs, *controls])
    result = NodeDef(name=guard.name, op="Identity", input=[condition, f"^{check.name}"])
    result.attr["T"].type = tf.bool.as_datatype_enum
    return [*constants.values(), check, result]
