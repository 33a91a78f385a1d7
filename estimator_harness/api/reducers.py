"""Metrics that are reduced in Python, over all batches and all workers."""

import abc
import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.errors import UsageError

_by_graph: "weakref.WeakKeyDictionary[tf.Graph, list[ReducedMetric]]" = weakref.WeakKeyDictionary()


class MetricReducer(abc.ABC):
    """Reduces a metric batch by batch. Each validation starts from a fresh copy of the object."""

    @abc.abstractmethod
    def accumulate(self, metric: Any) -> Any:
        """Takes one batch's value, and returns this worker's state so far, which must pickle."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """Takes the last state of each worker that had a batch, and returns the metric."""


class _KeepAll(MetricReducer):
    def __init__(self, reduce: Callable[[list[Any]], Any]) -> None:
        self._reduce = reduce
        self._values: list[Any] = []

    def accumulate(self, metric: Any) -> list[Any]:
        self._values.append(metric)
        return self._values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        return self._reduce([value for values in per_slot_metrics for value in values])


class ReducedMetric:
    """The Python state behind one `make_metric`."""

    def __init__(self, reducer: MetricReducer) -> None:
        self._pristine = reducer
        # Names, because an op would keep its graph alive.
        self.op_names: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._reducer = copy.deepcopy(self._pristine)
        self._states: list[Any] = []

    def update(self, value: Any) -> None:
        self._states = [self._reducer.accumulate(value)]

    def merge(self, collective: Collective) -> None:
        everyone = collective.all_gather_object("metric reducer", self._states)
        self._states = [state for states in everyone for state in states]

    def result(self) -> Any:
        return self._reducer.cross_slot_reduce(self._states)


def in_graph(graph: tf.Graph) -> list[ReducedMetric]:
    return _by_graph.setdefault(graph, [])


def make_metric(
    metric: Any, reducer: Any, numpy_dtype: npt.DTypeLike
) -> tuple[tf.Tensor, tf.Operation]:
    if not isinstance(reducer, MetricReducer):
        if isinstance(reducer, type) or not callable(reducer):
            raise UsageError(
                "make_metric takes a function or an instance of eh.MetricReducer as its reducer, "
                f"but got {reducer!r}."
            )
        function = reducer  # Behind a lambda, which a deep copy leaves alone.
        reducer = _KeepAll(lambda values: function(values))
    state = ReducedMetric(reducer)
    layout = tf.nest.map_structure(lambda _: None, metric)
    dtype = tf.as_dtype(numpy_dtype)

    def update(*values: Any) -> None:
        # Copied, since TensorFlow reuses the memory; `[()]` turns a 0-d array into a scalar.
        state.update(tf.nest.pack_sequence_as(layout, [np.array(value)[()] for value in values]))

    update_op = tf.numpy_function(update, tf.nest.flatten(metric), [])
    value = tf.numpy_function(lambda: np.asarray(state.result(), dtype.as_numpy_dtype), [], dtype)
    state.op_names = {update_op.name, value.op.name}
    in_graph(value.graph).append(state)
    return value, update_op
