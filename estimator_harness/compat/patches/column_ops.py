"""The private functions in which feature columns build most of their ops."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.feature_column import feature_column_v2 as columns_v2
from tensorflow.python.ops import embedding_ops

from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.private import op_facts
from estimator_harness.compat.restore.module_view import ModuleView
from estimator_harness.compat.tf_types import Variable

# Takes a stock function's arguments, and returns None to leave the call to that function.
Shortcut = Callable[..., Any]


def taking_shortcuts(
    *,
    lookup: Shortcut,
    sparse_reshape: Shortcut,
    bucket_ids: Shortcut,
    indicator: Shortcut,
    flatten: Shortcut,
    sum_repeated: Shortcut,
    fraction_of_zeros: Shortcut,
) -> contextlib.AbstractContextManager[None]:
    """Offers the default graph's calls to the shortcuts, except in control flow or under a tape."""
    graph = tf.compat.v1.get_default_graph()

    def with_shortcut(shortcut: Shortcut, stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_plain = tf.compat.v1.get_default_graph() is graph and not (
                op_facts.is_in_control_flow() or record.could_possibly_record()
            )
            result = shortcut(*args, **kwargs) if is_plain else None
            return stock(*args, **kwargs) if result is None else result

        return call

    def view(name: str, shortcut: Shortcut, module: ModuleType) -> ModuleView:
        """Only the columns get this view, since other callers pass arguments that they don't."""
        function = with_shortcut(shortcut, getattr(module, name))
        return ModuleView(module.__name__, module, computed={name: lambda: function})

    shortcuts = {
        "BucketizedColumn._get_sparse_tensors_for_input_tensor": bucket_ids,
        "IndicatorColumn._transform_id_weight_pair": indicator,
        "_BaseFeaturesLayer._process_dense_tensor": flatten,
        "_deduplicate_indexed_slices": sum_repeated,
        "_compute_fraction_of_zero": fraction_of_zeros,
    }
    wrappers = {name: functools.partial(with_shortcut, call) for name, call in shortcuts.items()}
    views = {
        "embedding_ops": functools.partial(view, "safe_embedding_lookup_sparse", lookup),
        "sparse_ops": functools.partial(view, "sparse_reshape", sparse_reshape),
    }
    return patching.wrapping(table.FAST_COLUMNS, {**wrappers, **views})


def without_weights(ids: tf.SparseTensor) -> Any:
    """Returns the ids as a categorical column does."""
    return columns_v2.CategoricalColumn.IdWeightPair(ids, None)


def combine(
    parts: list[Any],
    ids: tf.Tensor,
    rows: tf.Tensor,
    weights: tf.SparseTensor | None,
    *,
    combiner: str,
    max_norm: Any,
) -> tf.Tensor:
    """Runs the core of the stock lookup. The ids must be valid and in order, with no row empty."""
    return embedding_ops.embedding_lookup_sparse_impl(
        params=[part if _is_resource(part) else tf.convert_to_tensor(part) for part in parts],
        segment_ids=rows,
        sp_weights=weights,
        ids=ids,
        combiner=combiner,
        ignore_weights=weights is None,
        max_norm=max_norm,
        allow_fast_lookup=False,
        partition_strategy="div",
        name=None,
    )


def _is_resource(variable: Variable) -> bool:
    return embedding_ops.resource_variable_ops.is_resource_variable(variable)


def parts_of(weights: Any) -> list[Variable] | None:
    """The variables of an embedding table, or None if it is anything else."""
    if isinstance(weights, embedding_ops.variables.PartitionedVariable):
        return list(weights)
    return [weights] if isinstance(weights, tf.Variable) else None


def set_gradient(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    """Sets the function that `tf.gradients` uses for the op. The GraphDef does not show it."""
    patching.override(op, _gradient_function=gradient)
