"""Private parts of feature columns."""

from collections.abc import Callable
from typing import Any


def with_own_table(
    stock: Any, name: str, variable: Callable[[], Any], look_up: Callable[[Any, Any], Any]
) -> Any:
    """A stock embedding column, with another table behind it.

    Args:
        variable: Returns what an optimizer should train, if anything.
        look_up: Takes sparse ids and their weights, or None.
    """

    class EmbeddingColumn(type(stock)):  # type: ignore[misc]
        table_name = name

        def create_state(self, state_manager: Any) -> None:
            # Canned Estimators train the variables of the layer that holds the columns.
            if (trained := variable()) is not None:
                state_manager._layer._trainable_weights.append(trained)

        def _get_dense_tensor_internal(self, sparse_tensors: Any, *_: Any, **__: Any) -> Any:
            return look_up(sparse_tensors.id_tensor, sparse_tensors.weight_tensor)

        _old_get_dense_tensor_internal = _get_dense_tensor_internal

    return EmbeddingColumn._make(stock)
