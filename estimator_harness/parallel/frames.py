"""Lets ops that were added to a loop use tensors from outside it, which need an Enter."""

import tensorflow as tf

from estimator_harness.compat.private import graph_edits
from estimator_harness.parallel.flat_graph import ENTERS, EXITS

# For each loop from the outermost, its name and how many of its turns may run at once.
_Frame = tuple[tuple[bytes, int], ...]


class Frames:
    def __init__(self) -> None:
        self._frames: dict[tf.Operation, _Frame] = {}
        self._entered: dict[tuple[tf.Tensor, _Frame], tf.Tensor] = {}

    def connect(self, new_ops: list[tf.Operation]) -> None:
        """Takes ops in the order of their creation. Each is in the innermost loop of its inputs."""
        for op in new_ops:
            inputs = list(op.inputs)
            parents = (*(tensor.op for tensor in inputs), *op.control_inputs)
            frame = max((self._frames.get(parent, ()) for parent in parents), key=len, default=())
            for index, tensor in enumerate(inputs):
                if len(self._frames.get(tensor.op, ())) < len(frame):
                    graph_edits.replace_input(op, index, self._enter(tensor, frame))
            if op.type in ENTERS:
                frame = (*frame, (op.get_attr("frame_name"), op.get_attr("parallel_iterations")))
            self._frames[op] = frame[:-1] if op.type in EXITS else frame

    def _enter(self, tensor: tf.Tensor, frame: _Frame) -> tf.Tensor:
        if len(self._frames.get(tensor.op, ())) == len(frame):
            return tensor
        if (tensor, frame) not in self._entered:
            name, parallel_iterations = frame[-1]
            entered = tf.raw_ops.Enter(
                data=self._enter(tensor, frame[:-1]),
                frame_name=name,
                is_constant=True,
                parallel_iterations=parallel_iterations,
            )
            self._frames[entered.op] = frame
            self._entered[tensor, frame] = entered
        return self._entered[tensor, frame]
