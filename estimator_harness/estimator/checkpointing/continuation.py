"""The step of the checkpoint that a new run goes on from."""

import tensorflow as tf

from estimator_harness.compat.private import savers
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger

_GLOBAL_STEP = tf.compat.v1.GraphKeys.GLOBAL_STEP


def global_step_of(prefix: str) -> int | None:
    reader = tf.train.load_checkpoint(prefix)
    key = savers.checkpoint_keys(prefix).get(_GLOBAL_STEP, _GLOBAL_STEP)
    return int(reader.get_tensor(key)) if reader.has_tensor(key) else None


def first_step(prefix: str, source: str) -> int:
    step = global_step_of(prefix)
    if step is None:
        raise UsageError(
            f"The checkpoint in {source} has no global step, so `continue_from` can't go on from "
            "it. To start at step 0 with its weights, set warm_start instead."
        )
    return step


def announce(source: str, step: int) -> None:
    logger.info(
        "Continuing %s from step %d, with all its variables. The input starts anew.", source, step
    )
