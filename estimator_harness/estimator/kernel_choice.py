"""Chooses between the native kernels and TensorFlow's own, and holds a resumed run to that."""

import tensorflow as tf

from estimator_harness.errors import UsageError
from estimator_harness.estimator.plan import Plan
from estimator_harness.kernels import library
from estimator_harness.kernels import plan as kernel_plan
from estimator_harness.logs import logger


def settle(plan: Plan, step_ops: set[tf.Operation]) -> bool:
    """Returns whether the steps use the native kernels, and records that in the run's state."""
    state, is_wanted = plan.state, plan.config.native_kernels
    has_begun = state.step > state.first_step
    if has_begun and state.kernels and not is_wanted:
        plan.recorder.inexact([f"it has left the native kernels at step {state.step}"])
    is_wanted &= bool(state.kernels) if has_begun else kernel_plan.is_worthwhile(step_ops)
    own = is_wanted, library.cause_not_to_run() if is_wanted else None
    wishes, causes = zip(*plan.collective.all_gather_object("kernels", own), strict=True)
    cause = next(filter(None, causes), None)
    if cause and has_begun:
        raise UsageError(
            f"This run has used the native kernels so far, and they can't run now. {cause} To go "
            "on with TensorFlow's kernels, which may change the last bits of the result, set "
            "native_kernels to false."
        )
    if cause and not tf.config.get_visible_devices("GPU"):
        logger.info(
            "Embeddings use TensorFlow's slower kernels, and not the native ones. %s", cause
        )
    state.kernels = library.VERSION if all(wishes) and not cause else 0
    return bool(state.kernels)
