"""Calls an input_fn as Estimator does, and keeps hold of the Dataset behind it."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.api.setup import InputCall, TrialSetup
from estimator_harness.compat.private import datasets, estimators, op_facts
from estimator_harness.compat.private import errors as tf_errors
from estimator_harness.compat.tf_types import Coordinator, Estimator, Session
from estimator_harness.errors import UsageError
from estimator_harness.estimator.input import damage
from estimator_harness.estimator.input.file_cache import FileCaches
from estimator_harness.graphs import ancestry, batching, identity, random_streams

_MAX_FILES_SHOWN = 3
_MAX_TEXTS = 10_000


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
        self.named_tensors = dict(_named({"features": self.features, "labels": self.labels}, ""))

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

    @property
    def may_end(self) -> bool:
        if self.dataset is None:
            return False
        op = datasets.dataset_op(self.dataset)
        return op is None or not batching.is_endless(op)

    def repeat(self, count: int | None = None) -> None:
        if self.dataset is not None and self.iterator is not None:
            self.initializer = datasets.make_initializer(self.iterator, self.dataset.repeat(count))

    def file_texts(self) -> set[str]:
        """The input's string constants, among which are its files, if it reads any."""
        ops = ancestry.ancestors([*filter(None, [self.initializer]), *self.tensors])
        if not any(map(identity.READS_FILES.search, ancestry.op_types(ops))):
            return set()
        constants = (op.outputs[0] for op in ops if op.type == "Const")
        arrays = [tf.get_static_value(value) for value in constants if value.dtype == tf.string]
        nodes = (node for op in ops for node in op_facts.nodes_in_functions(op))
        arrays += [node.attr["value"].tensor.string_val[:] for node in nodes if node.op == "Const"]
        return {os.fsdecode(text) for array in arrays for text in np.ravel(array)[:_MAX_TEXTS]}

    def describe(self) -> str:
        """The input_fn's name, and the files that the graph shows it to read."""
        files = sorted(
            text for text in self.file_texts() if "\0" not in text and os.path.isfile(text)
        )
        num_hidden = len(files) - _MAX_FILES_SHOWN
        more = f" and {num_hidden} more" if num_hidden > 0 else ""
        reading = f" (which reads {', '.join(files[:_MAX_FILES_SHOWN])}{more})" if files else ""
        return self.name + reading

    def cause_of(self, error: tf.errors.OpError) -> str:
        """The error's cause, with the file if a record is damaged."""
        place = damage.find(error, self.file_texts())
        return " ".join(filter(None, [tf_errors.cause(error), place]))

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        if self.initializer is not None:
            session.run(self.initializer)


def _named(value: Any, path: str) -> Iterator[tuple[str, tf.Tensor]]:
    """Yields each tensor with a name such as `features/words/values`."""
    if isinstance(value, tf.Tensor):
        yield path, value
        return
    if isinstance(value, tf.SparseTensor):
        value = {name: getattr(value, name) for name in ("indices", "values", "dense_shape")}
    elif not isinstance(value, Mapping):
        parts = tf.nest.flatten(value, expand_composites=True)
        value = {n: part for n, part in enumerate(parts) if isinstance(part, tf.Tensor)}
    for key, part in value.items():
        yield from _named(part, f"{path}/{key}" if path else str(key))
