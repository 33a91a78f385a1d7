"""Going on from a checkpoint that stock Estimator wrote, with all its variables and its step."""

import tensorflow as tf

from estimator_harness.compat.private import savers
from estimator_harness.errors import UsageError
from estimator_harness.estimator.checkpointing.warm_start import some
from estimator_harness.estimator.train_graph import ModelGraph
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


def check_variables(prefix: str, source: str, model: ModelGraph) -> None:
    """Names all that is amiss, where Estimator's restore would fail on the first."""
    if model.spec.scaffold.saver or tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS):
        return  # It may leave variables out, or give them other names.
    reader, keys = tf.train.load_checkpoint(prefix), savers.checkpoint_keys(prefix)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    unfit = []
    for variable in model.variables:
        name = savers.saved_name(variable)
        key, expected = keys.get(name, name), savers.saved_shape(variable)
        if (shapes.get(key), dtypes.get(key)) != (expected, variable.dtype.base_dtype):
            unfit.append(name)
    if unfit:
        raise UsageError(
            f"`continue_from` needs every variable of the model, but {source} lacks these, or has "
            f"them with another shape or type: {some(unfit)}. Use the model and optimizer that "
            "wrote it, or set warm_start to start at step 0 with the weights that match."
        )
