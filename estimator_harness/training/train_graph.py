"""Checks the training graph that the model_fn has built, and adds the loop's ops to it."""

import math
from typing import Any

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.config.schema import Config
from estimator_harness.distributed.gradients import GradientPath
from estimator_harness.errors import RunError
from estimator_harness.graphs import ancestry, random_ops
from estimator_harness.precision import policy
from estimator_harness.training import gradient_checks

NEVER_ADVANCES = (
    "The model's train_op does not advance the global step. Pass "
    "global_step=tf.compat.v1.train.get_global_step() to minimize, or, with a Keras optimizer, "
    "set optimizer.iterations to it."
)


class TrainGraph:
    def __init__(self, spec: Any, path: GradientPath, config: Config, rank: int) -> None:
        self.accumulate_steps = config.accumulate_steps
        self.loss = spec.loss
        self.global_step = tf.compat.v1.train.get_global_step()
        self.idle_op = tf.no_op()
        summaries = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
        self.summary_tags = {summary.op.name for summary in summaries}
        self.summary = spec.scaffold.summary_op
        if self.summary is None and summaries:
            self.summary = tf.compat.v1.summary.merge(summaries)

        model_op = ancestry.op_of(spec.train_op)
        self.ops = ancestry.ancestors([model_op, self.loss.op])
        self._written = ancestry.writers(self.ops)
        self._from_own_data = path.local_writers(self.ops)
        gradient_checks.check(path, config, self.ops, self.loss)
        policy.warn_if_idle(ancestry.ancestors([self.loss.op], control=False))
        # With a loss scale: how many steps in a row have overflowed, which also adjusts it.
        self.overflows = path.count_overflows(model_op, self.ops)
        self.loss_scale = path.reported_scale
        self.loss_for_estimator = self.loss
        if self.overflows is not None:  # Estimator would end the run at a NaN that is skipped.
            self.loss_for_estimator = tf.where(
                tf.math.is_nan(self.loss), tf.cast(math.inf, self.loss.dtype), self.loss
            )

        self._batch = tf.compat.v1.Variable(
            0, False, collections=[], dtype=tf.int64, use_resource=True, name="harness_batch"
        )
        batch = self._batch.read_value()
        with tf.control_dependencies([batch]):
            count = self._batch.assign_add(1, read_value=False)
        with tf.control_dependencies([model_op]):
            self.train_op = tf.group(count, path.accumulator.clear())
        self.accumulate_op = None
        if config.accumulate_steps > 1:
            self.accumulate_op = tf.group(path.accumulate_op(self.ops), count)
        self._reset = tf.compat.v1.variables_initializer(path.accumulator.variables)
        unreached = random_ops.key_on_batch(self.ops, batch, rank)
        self.inexact_causes = []
        if unreached:
            self.inexact_causes.append(
                f"the model has random ops whose state can't be saved ({', '.join(unreached)}), "
                "such as samplers and those in a tf.function, a tf.cond or a loop; use "
                "tf.random.stateless_* ops keyed on the global step there"
                + (", and on the rank, since all workers draw alike" if config.workers > 1 else "")
            )
        in_model = (op for op in self.ops if not ancestry.reads_input(op))
        if ancestry.op_types(in_model) & ancestry.PYTHON_OPS:
            self.inexact_causes.append(
                "the model calls a Python function, whose state can't be saved (if it has none, "
                "use tf.numpy_function with stateful=False)"
            )
        if any(op.type == "Placeholder" for op in self.ops):
            self.inexact_causes.append(
                "a hook feeds the model, and only the state of an eh.RunHook is saved"
            )

    def start(self, session: Any, batches: int) -> None:
        session.run(self._reset)
        session.run(self._batch.initializer, {self._batch.initializer.inputs[1]: batches})

    def check_advances_global_step(self) -> None:
        if self.global_step.op not in self._written:
            raise RunError(NEVER_ADVANCES)

    def worker_variables(self, rank: int) -> list[tf.Variable]:
        """The variables that training changes and the first worker's checkpoint doesn't hold."""
        variables = [each for each in tf.compat.v1.local_variables() if each.op in self._written]
        if rank:
            shared = tf.compat.v1.global_variables()
            variables += [each for each in shared if each.op in self._from_own_data]
        return list({variable.op: variable for variable in variables}.values())


def variable_signature() -> dict[str, str]:
    return {
        internals.saved_name(each): f"{each.dtype.base_dtype.name}{internals.saved_shape(each)}"
        for each in tf.compat.v1.global_variables()
    }
