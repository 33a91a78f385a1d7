"""Reports how a model uses its feature columns, whichever layer or function it builds them with."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.tf_types import FeatureColumn

Listener = Callable[[FeatureColumn, Any], None]


def reported(on_output: Listener, on_weights: Listener) -> contextlib.AbstractContextManager[None]:
    """`on_output` gets a column with its dense tensor, and `on_weights` with its linear weights."""

    def in_layer(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        tensor = stock(*args, **kwargs)
        on_output(args[-2], tensor)
        return tensor

    def in_input_layer(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if given.get("cols_to_output_tensors") is None:
            given["cols_to_output_tensors"] = {}
        result = stock(**given)
        for column, tensor in given["cols_to_output_tensors"].items():
            on_output(column, tensor)
        return result

    def in_linear_model(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if given.get("weight_var") is not None:
            on_weights(given["column"], given["weight_var"])
        return stock(*args, **kwargs)

    calls = {
        "_BaseFeaturesLayer._process_dense_tensor": in_layer,
        "_internal_input_layer": in_input_layer,
        "_create_weighted_sum": in_linear_model,
    }
    wrappers = {name: patching.around(call) for name, call in calls.items()}
    return patching.wrapping(table.COLUMN_USES, wrappers)


def bucket_count(column: FeatureColumn) -> int:
    """Also for a column of TensorFlow 1's classes."""
    return column.num_buckets if hasattr(type(column), "num_buckets") else column._num_buckets
