"""Calls an input_fn as Estimator does, and keeps hold of the Dataset behind it."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.api.setup import InputCall, TrialSetup
from estimator_harness.compat.private import datasets, estimators
from estimator_harness.compat.tf_types import Coordinator, Estimator, Session
from estimator_harness.errors import UsageError
from estimator_harness.estimator.input.file_cache import FileCaches
from estimator_harness.graphs import ancestry, random_streams

_MAX_FILES_SHOWN = 3


class ModelInput(tf.compat.v1.train.SessionRunHook):
    """An input in the current graph, and the hook that starts it.

    It adds exactly the ops that Estimator would, so that the model's ops get the same seeds.
    """

    def __init__(
        self,
        estimator: Estimator,
        input_fn: Callable[..., Any],
        mode: str,
        setup: TrialSetup,
        call: InputCall,
    ):
        self.name = getattr(input_fn, "__qualname__", type(input_fn).__name__)
        self.caches = FileCaches.of_worker(mode, setup, is_sharded=call.is_sharded)
        with self.caches.active(), call.active():
            result = estimators.call_input_fn(estimator, input_fn, mode, call.input_context)
        self.wrap_calls = call.wrap_calls
        self.is_dealt = False
        self.dataset = self.iterator = self.initializer = None
        if isinstance(result, tf.data.Dataset):
            if op := datasets.dataset_op(result):
                random_streams.unshare_noisy_datasets(op)
            self.is_dealt = call.deals_batches and set(call.wrap_calls) == {True}
            if self.is_dealt:
                result = result.shard(setup.collective.size, setup.collective.rank)
            self.dataset = result
            self.iterator = datasets.make_iterator(result)
            self.initializer = self.iterator.initializer
            result = self.iterator.get_next()
        self.features, self.labels = estimators.split_features_and_labels(result)
        # The features and labels that each replica's model_fn gets.
        self.batches = [(self.features, self.labels)]
        # Taken now, because a model_fn may change the dict that it is given.
        parts = tf.nest.flatten(result, expand_composites=True)
        self.tensors = [part for part in parts if isinstance(part, tf.Tensor)]

    def batches_for(self, replicas: int, *, in_order: bool) -> list[tuple[Any, Any]]:
        """Returns each replica's features and labels. `in_order` is needless if they are fed."""
        batches, last = [(self.features, self.labels)], self.tensors
        while len(batches) < replicas:
            if self.iterator is None:
                raise UsageError(
                    "With a distribution strategy, the input_fn must return a Dataset."
                )
            readers = filter(ancestry.reads_input, ancestry.ancestors(last, control=False))
            with tf.control_dependencies(ancestry.in_order(readers) if in_order else []):
                batch = self.iterator.get_next()
            batches.append(estimators.split_features_and_labels(batch))
            last = tf.nest.flatten(batch, expand_composites=True)
        return batches

    def repeat(self) -> None:
        if self.dataset is not None and self.iterator is not None:
            self.initializer = datasets.make_initializer(self.iterator, self.dataset.repeat())

    def describe(self) -> str:
        """The input_fn's name, and the files that the graph shows it to read."""
        ops = ancestry.ancestors([*filter(None, [self.initializer]), *self.tensors])
        texts = [
            op.outputs[0] for op in ops if op.type == "Const" and op.outputs[0].dtype == tf.string
        ]
        values = {value for text in texts for value in np.ravel(tf.get_static_value(text))[:1000]}
        files = sorted(os.fsdecode(value) for value in values if os.path.isfile(value))
        num_hidden = len(files) - _MAX_FILES_SHOWN
        more = f" and {num_hidden} more" if num_hidden > 0 else ""
        reading = f" (which reads {', '.join(files[:_MAX_FILES_SHOWN])}{more})" if files else ""
        return self.name + reading

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        if self.initializer is not None:
            session.run(self.initializer)
