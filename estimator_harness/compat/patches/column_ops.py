"""The private functions in which feature columns build most of their ops."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.feature_column import feature_column as columns_v1
from tensorflow.python.feature_column import feature_column_v2 as columns_v2
from tensorflow.python.ops import embedding_ops
from tensorflow.python.training import optimizer as optimizer_v1
from tensorflow_estimator.python.estimator.canned import linear

from estimator_harness.compat.patches.patching import overriding, overriding_methods
from estimator_harness.compat.private import internals
from estimator_harness.compat.restore.module_view import ModuleView

# Takes a stock function's arguments, and returns None to leave the call to that function.
Shortcut = Callable[..., Any]


@contextlib.contextmanager
def taking_shortcuts(
    *,
    lookup: Shortcut,
    sparse_reshape: Shortcut,
    bucket_ids: Shortcut,
    indicator: Shortcut,
    flatten: Shortcut,
    sum_repeated: Shortcut,
    fraction_of_zeros: Shortcut,
) -> Iterator[None]:
    """In the default graph alone, and not in its control flow or under a GradientTape."""
    graph = tf.compat.v1.get_default_graph()

    def trying(shortcut: Shortcut, owner: Any, name: str) -> dict[str, Any]:
        stock = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            is_plain = tf.compat.v1.get_default_graph() is graph and not (
                internals.is_in_control_flow() or record.could_possibly_record()
            )
            result = shortcut(*args, **kwargs) if is_plain else None
            return stock(*args, **kwargs) if result is None else result

        return {name: call}

    def view(module: Any, name: str, shortcut: Shortcut) -> ModuleView:
        """Other callers of these public functions pass arguments that no column does."""
        seen = ModuleView(module.__name__, module)
        vars(seen).update(trying(shortcut, module, name))
        return seen

    legacy_keras = sys.modules[tf.keras.optimizers.legacy.Optimizer.__module__]
    features_layer = tf.compat.v1.keras.layers.DenseFeatures.__base__
    with contextlib.ExitStack() as stack:
        for module in (columns_v1, columns_v2):
            lookups = view(module.embedding_ops, "safe_embedding_lookup_sparse", lookup)
            sparse_ops = view(module.sparse_ops, "sparse_reshape", sparse_reshape)
            stack.enter_context(overriding(module, embedding_ops=lookups, sparse_ops=sparse_ops))
        for module, name, shortcut in (
            (optimizer_v1, "_deduplicate_indexed_slices", sum_repeated),
            (legacy_keras, "_deduplicate_indexed_slices", sum_repeated),
            (linear, "_compute_fraction_of_zero", fraction_of_zeros),
        ):
            stack.enter_context(overriding(module, **trying(shortcut, module, name)))
        for cls, name, shortcut in (
            (columns_v2.BucketizedColumn, "_get_sparse_tensors_for_input_tensor", bucket_ids),
            (columns_v2.IndicatorColumn, "_transform_id_weight_pair", indicator),
            (features_layer, "_process_dense_tensor", flatten),
        ):
            stack.enter_context(overriding_methods(cls, **trying(shortcut, cls, name)))
        yield


def without_weights(ids: tf.SparseTensor) -> Any:
    """What a categorical column returns."""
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
    """The core of the stock lookup. The ids are valid and in order, and no row is empty."""
    return embedding_ops.embedding_lookup_sparse_impl(
        params=[each if _is_resource(each) else tf.convert_to_tensor(each) for each in parts],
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


def _is_resource(variable: Any) -> bool:
    return embedding_ops.resource_variable_ops.is_resource_variable(variable)


def parts_of(table: Any) -> list[Any] | None:
    """The variables of a table, or None if it is anything else."""
    if isinstance(table, embedding_ops.variables.PartitionedVariable):
        return list(table)
    return [table] if isinstance(table, tf.Variable) else None


def set_gradient(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    """For `tf.gradients`. It leaves no trace in the GraphDef."""
    op._gradient_function = gradient
