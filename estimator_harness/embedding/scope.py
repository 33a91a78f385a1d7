"""Lets a stock optimizer train tables, beside a wrapped one for the other variables."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.tf_types import Optimizer
from estimator_harness.embedding.table import EmbeddingVariable
from estimator_harness.gradients import optimizers


def split_embedding_variable_from_others(
    variables: Iterable[tf.Variable],
) -> tuple[list[EmbeddingVariable], list[tf.Variable]]:
    """Returns the tables' variables and the others, each in their order."""
    variables = list(variables)
    shards = [variable for variable in variables if isinstance(variable, EmbeddingVariable)]
    others = [variable for variable in variables if not isinstance(variable, EmbeddingVariable)]
    return shards, others


class OptimizerScope:
    """Inside it, a stock optimizer applies gradients to the tables among `variables`.

    For as long as it lasts, the optimizers' base classes lead calls that name one of those
    tables into the gradient path, as `wrap_optimizer` would.
    """

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        if not isinstance(variables, list | tuple):
            raise RuntimeError(
                f"OptimizerScope takes a list or a tuple, not a {type(variables).__name__}."
            )
        self._shards = {id(shard) for shard in split_embedding_variable_from_others(variables)[0]}
        self._undo: list[contextlib.ExitStack] = []

    def __enter__(self) -> "OptimizerScope":
        self._undo.append(undo := contextlib.ExitStack())
        for family in optimizers.families() if self._shards else ():
            methods = {
                name: self._choosing(adapted, getattr(family, name))
                for name, adapted in optimizers.adapters(family).items()
            }
            undo.enter_context(patching.overriding(family, table.OPTIMIZER_SCOPE, **methods))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.pop().close()

    def _choosing(self, adapted: Any, stock: Any) -> Any:
        def method(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            args = tuple(map(_rereadable, args))
            kwargs = {name: _rereadable(value) for name, value in kwargs.items()}
            given = tf.nest.flatten([args, kwargs])
            named = [value for value in given if isinstance(value, tf.Variable)]
            # With no variables named, a v1 optimizer takes all.
            is_ours = not named or any(id(variable) in self._shards for variable in named)
            return (adapted if is_ours else stock)(optimizer, *args, **kwargs)

        return method


def _rereadable(argument: Any) -> Any:
    """Pairs often come as a zip, which can be read only once."""
    return list(argument) if isinstance(argument, Iterator) else argument
