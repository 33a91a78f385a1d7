"""Calls an input_fn as Estimator does, and keeps hold of the Dataset behind it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.compat import datasets, estimators
from estimator_harness.graphs import random_streams
from estimator_harness.training.file_cache import FileCaches
from estimator_harness.trial.wiring import Wiring


class ModelInput(tf.compat.v1.train.SessionRunHook):
    """An input in the current graph, and the hook that starts it.

    It adds the very ops that Estimator would, so that the model's ops get the same seeds.
    """

    def __init__(self, estimator: Any, input_fn: Callable[..., Any], mode: str, wiring: Wiring):
        self.name = getattr(input_fn, "__qualname__", type(input_fn).__name__)
        calls_before = len(wiring.wrapped_datasets)
        self.caches = FileCaches(mode, wiring)
        with self.caches.active():
            result = estimators.call_input_fn(estimator, input_fn, mode)
        self.wrap_calls = wiring.wrapped_datasets[calls_before:]
        del wiring.wrapped_datasets[calls_before:]
        self.dataset = self.iterator = self.initializer = None
        if isinstance(result, tf.data.Dataset):
            if op := datasets.dataset_op(result):
                random_streams.unshare_noisy_datasets(op)
            self.dataset = result
            self.iterator = datasets.make_iterator(result)
            self.initializer = self.iterator.initializer
            result = self.iterator.get_next()
        self.features, self.labels = estimators.split_features_and_labels(result)
        # Taken now, because a model_fn may change the dict that it is given.
        parts = tf.nest.flatten(result, expand_composites=True)
        self.tensors = [part for part in parts if isinstance(part, tf.Tensor)]

    def repeat(self) -> None:
        if self.dataset is not None and self.iterator is not None:
            self.initializer = datasets.make_initializer(self.iterator, self.dataset.repeat())

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self.initializer is not None:
            session.run(self.initializer)
