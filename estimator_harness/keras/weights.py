"""Loads a run's weights back into a Keras model."""

import os
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.api import keras_compile
from estimator_harness.errors import UsageError
from estimator_harness.keras.tracing import GraphVariables, eagerly, variables_of
from estimator_harness.storage.status import Status, pinned_checkpoint, run_in

# The weights' names in the model's order, as UTF-8. A model that is built a second time in one
# process gets other names (dense_1 for dense), but has the same order.
_ORDER = "keras_weight_names"


def _weights(model: Any) -> list[tf.Variable]:
    of_metrics = {id(variable) for metric in model.metrics for variable in metric.variables}
    return [variable for variable in variables_of(model) if id(variable) not in of_metrics]


def record_order(graph_variables: GraphVariables, model: Any) -> None:
    names = "\n".join(
        graph_variables.of(weight).op.name for weight in eagerly(lambda: _weights(model))
    )
    tf.compat.v1.Variable(np.frombuffer(names.encode(), np.uint8), trainable=False, name=_ORDER)


def load_weights(
    model: tf.keras.Model, run: Status | str | os.PathLike[str], checkpoint: str | int = "latest"
) -> tf.keras.Model:
    """Gives a model the weights of a run's `best`, `latest` or kept step, and returns it.

    Args:
        model: One with the layers of the run's, and already built.
        run: An `eh.Run`, or a run directory.
    """
    keras_compile.check_model(model, "The model to load into")
    directory = run_in(run)
    with pinned_checkpoint(directory, checkpoint) as pinned:
        return _load(model, tf.train.load_checkpoint(pinned.prefix), directory.location)


def _load(model: Any, reader: Any, run_dir: str) -> Any:
    if not reader.has_tensor(_ORDER):
        raise UsageError(f"The run in {run_dir} did not train a model of the Keras bridge.")
    if not model.built:
        raise UsageError("The model has no weights yet. Call it on one batch first.")
    saved, variables = reader.get_tensor(_ORDER).tobytes().decode().split(), _weights(model)
    own = [variable.name.rpartition(":")[0] for variable in variables]
    if len(saved) != len(own):
        raise UsageError(f"The model has {len(own)} weights, and the run's had {len(saved)}.")
    names = own if sorted(own) == sorted(saved) else saved
    values = list(map(reader.get_tensor, names))
    for name, variable, value in zip(names, variables, values, strict=True):
        if variable.shape != np.shape(value):
            raise UsageError(
                f"The model's {variable.name} has the shape {variable.shape}, but the run's {name} "
                f"has {np.shape(value)}. Build the model with the run's hyperparameters."
            )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    for layer in model.submodules:
        if isinstance(layer, tf.keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its weights.
    return model
