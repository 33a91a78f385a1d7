"""Lets a stock optimizer train tables, beside a wrapped one for the other variables."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.embedding.table import EmbeddingVariable
from estimator_harness.gradients import optimizers


def split_embedding_variable_from_others(
    variables: Iterable[tf.Variable],
) -> tuple[list[EmbeddingVariable], list[tf.Variable]]:
    """Returns the tables' variables and the others, each in their order."""
    variables = list(variables)
    shards = [each for each in variables if isinstance(each, EmbeddingVariable)]
    return shards, [each for each in variables if not isinstance(each, EmbeddingVariable)]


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
        self._shards = {id(each) for each in split_embedding_variable_from_others(variables)[0]}
        self._undo: list[contextlib.ExitStack] = []

    def __enter__(self) -> "OptimizerScope":
        self._undo.append(undo := contextlib.ExitStack())
        for family in optimizers.families() if self._shards else ():
            for name, adapted in optimizers.adapters(family).items():
                if name in vars(family):
                    undo.callback(setattr, family, name, vars(family)[name])
                else:
                    undo.callback(delattr, family, name)
                setattr(family, name, self._choosing(adapted, getattr(family, name)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.pop().close()

    def _choosing(self, adapted: Any, stock: Any) -> Any:
        def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            # Pairs often come as a zip, which can be read only once.
            args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
            kwargs = {k: list(v) if isinstance(v, Iterator) else v for k, v in kwargs.items()}
            named = [
                each for each in tf.nest.flatten([args, kwargs]) if isinstance(each, tf.Variable)
            ]
            # With no variables named, a v1 optimizer takes all.
            is_ours = not named or any(id(each) in self._shards for each in named)
            return (adapted if is_ours else stock)(optimizer, *args, **kwargs)

        return method
