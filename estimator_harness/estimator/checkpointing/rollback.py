"""Takes back what a failed step has changed, so that the steps before it can be saved.

Most of a step waits for its batch, or on many workers for their gradients, and so has not run if
the input fails. The rest, such as a step counter or batch norm's statistics, is copied first.
"""

from collections.abc import Collection

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts, strategies
from estimator_harness.compat.tf_types import Session
from estimator_harness.graphs import ancestry
from estimator_harness.graphs.names import is_collective_op

# A larger variable is not copied at each step.
_MAX_VALUES = 2**20


class Rollback:
    def __init__(self, ops: set[tf.Operation], batch: tf.Tensor) -> None:
        """`ops` are all those of a step, and `batch` is the number of the batch that it runs."""
        self._ops = ops
        self._collectives = {op for op in ops if is_collective_op(op.name)}
        self._writers = ancestry.state_writers(ops)
        held_up = ancestry.waiting_for(self._collectives or filter(ancestry.reads_input, ops), ops)
        variables = strategies.components(
            tf.compat.v1.global_variables() + tf.compat.v1.local_variables()
        )
        early = {
            variable.op: variable
            for variable in variables
            if held_up and not held_up.issuperset(self._writers.get(variable.op, ()))
        }
        at_start = ancestry.initializers() if early else set()
        copied = [variable for variable in early.values() if self._can_copy(variable, at_start)]
        self._copied = {variable.op for variable in copied}
        if copied:
            with batch.graph.name_scope(f"{ancestry.BOOKKEEPING}_rollback/"):
                self._build_copies(copied, batch)

    def _can_copy(self, variable: tf.Variable, at_start: set[tf.Operation]) -> bool:
        """Not if a writer is in a loop, or also runs before there is anything to copy."""
        size, writers = variable.shape.num_elements(), self._writers[variable.op]
        can_wait = at_start.isdisjoint(writers) and not any(map(op_facts.is_in_v1_loop, writers))
        return size is not None and size <= _MAX_VALUES and can_wait

    def _build_copies(self, variables: list[tf.Variable], batch: tf.Tensor) -> None:
        def store(dtype: tf.DType) -> tf.Tensor:
            name = tf.compat.v1.get_default_graph().unique_name("copy")
            return tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=name)

        copies, restores = [], []
        for variable in variables:
            dtype = variable.dtype.base_dtype
            handle, value = store(dtype), tf.raw_ops.DeepCopy(x=variable.read_value())
            copies.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
            restores.append(
                variable.assign(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
            )
        stamp = store(tf.int64)
        with tf.control_dependencies(copies):
            copied = tf.raw_ops.AssignVariableOp(resource=stamp, value=batch)
        for variable in variables:
            for writer in self._writers[variable.op]:
                graph_edits.add_control_input(writer, copied)
        self._has_copies = tf.raw_ops.VarIsInitializedOp(resource=stamp)
        self._copied_batch = tf.raw_ops.ReadVariableOp(resource=stamp, dtype=tf.int64)
        self._restore = tf.group(restores)
        self._forget = tf.raw_ops.DestroyResourceOp(resource=stamp)

    @property
    def has_copies(self) -> bool:
        return bool(self._copied)

    def covers(self, failed_ops: Collection[tf.Operation]) -> bool:
        """Whether all is copied that any worker can have changed in a step where these failed."""
        if not self._ops.issuperset(failed_ops):
            return False
        not_run = ancestry.waiting_for(failed_ops, self._ops)
        if self._collectives:  # The others have gone on until they needed this worker.
            not_run = ancestry.waiting_for(not_run & self._collectives, self._ops)
        not_run.difference_update(failed_ops)  # Which may have done a part of their work.
        return all(
            state in self._copied or not_run.issuperset(writers)
            for state, writers in self._writers.items()
        )

    def restore(self, session: Session, batch: int) -> None:
        """Undoes the given batch. If it has made no copies, it has not changed anything either."""
        if (
            self._copied
            and session.run(self._has_copies)
            and session.run(self._copied_batch) == batch
        ):
            session.run(self._restore)

    def forget(self, session: Session) -> None:
        """Drops the copies, which don't belong to weights that have been loaded since."""
        if self._copied:
            session.run(self._forget)
