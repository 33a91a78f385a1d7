"""Carries a Keras model, which lives in eager mode, into one of Estimator's graphs.

The model is traced with tf.function, just as `fit` traces it, and the traced ops are copied into
the graph with copies in place of its variables. So nothing is cloned from a config, which custom
layers and subclassed models may lack, and the ops lie open to the loop like any model_fn's.
"""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from estimator_harness.compat.patches import eager, secret_seeds
from estimator_harness.compat.private import keras_models
from estimator_harness.compat.tf_types import KerasModel
from estimator_harness.errors import UsageError
from estimator_harness.keras import copying

_Result = TypeVar("_Result")


def eagerly(function: Callable[[], _Result]) -> _Result:
    """Calls `function` outside Estimator's graph mode, which a new thread knows nothing of."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(secret_seeds.in_this_stream(function)).result()


def variables_of(model: KerasModel) -> list[tf.Variable]:
    """A model's weights, without the vocabularies that adapted lookup layers list among them."""
    return [weight for weight in model.weights if isinstance(weight, tf.Variable)]


class GraphVariables:
    """The current graph's copies of a model's variables and lookup tables."""

    def __init__(
        self, model: KerasModel, *, step: tf.Variable, of_optimizer: Sequence[tf.Variable]
    ) -> None:
        """The global step stands for `step`, and the optimizer's variables keep their names."""
        self._model = model
        self._of_optimizer = {id(variable.handle) for variable in of_optimizer}
        self._variables = {id(step.handle): tf.compat.v1.train.get_or_create_global_step()}
        self._names: set[str] = set()
        self._tables: dict[int, tf.lookup.StaticHashTable] = {}
        self._trainable: list[tf.Variable] = []
        self.initial_values: dict[tf.Tensor, Any] = {}

    def of(self, variable: tf.Variable) -> tf.Variable:
        return self._variables[id(variable.handle)]

    def __contains__(self, variable: tf.Variable) -> bool:
        return id(variable.handle) in self._variables

    @contextlib.contextmanager
    def named_as_in_model(self) -> Iterator[None]:
        """Names the copies as the model does, for an optimizer that knows weights by name.

        Those names are not unique within a model.
        """
        with contextlib.ExitStack() as stack:
            for weight in self._trainable:
                stack.enter_context(eager.identified_as(self.of(weight), weight))
            yield

    def add(self, variables: Sequence[tf.Variable]) -> None:
        model = self._model
        of_metrics = {id(var.handle): var for metric in model.metrics for var in metric.variables}
        # Eagerly, since in a graph a table's layer would list its shard too.
        weights = eagerly(lambda: variables_of(model))
        with keras_models.trainable_as_compiled(model):
            self._trainable = eagerly(lambda: model.trainable_variables)
        self._of_optimizer -= {id(weight.handle) for weight in weights}
        trainable = {id(weight.handle) for weight in self._trainable}
        by_key = {id(var.handle): var for var in (*weights, *of_metrics.values(), *variables)}
        new = {key: variable for key, variable in by_key.items() if key not in self._variables}
        values = eagerly(lambda: [variable.numpy() for variable in new.values()])
        with tf.compat.v1.get_default_graph().name_scope(None):
            for (key, variable), value in zip(new.items(), values, strict=True):
                initial: Any = value
                collections: list[str] | None = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
                if key not in of_metrics:
                    # Fed, since constants would be copied with the graph and count towards 2 GB.
                    initial = tf.compat.v1.placeholder(variable.dtype, variable.shape)
                    collections = None
                    self.initial_values[initial] = value
                self._variables[key] = tf.compat.v1.Variable(
                    initial,
                    name="keras_metric" if key in of_metrics else self._name_for(variable),
                    dtype=variable.dtype,
                    trainable=key in trainable,
                    collections=collections,
                    constraint=variable.constraint,
                    use_resource=True,
                )

    def _name_for(self, variable: tf.Variable) -> str:
        """Returns a name that, for a weight, is the same in every graph, whatever its other ops."""
        stem = variable.name.rpartition(":")[0]
        if id(variable.handle) in self._of_optimizer:
            return stem  # The graph makes it unique, as it would for the optimizer's constructor.
        stem = stem if "/" in stem else f"weights/{stem}"
        names = (f"{stem}_{number}" if number else stem for number in itertools.count())
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        return f"{name}/"

    def captured(self, tensor: tf.Tensor) -> tf.Tensor:
        """What stands in the graph for an eager tensor that a traced function uses."""
        if tensor.dtype != tf.resource:
            return tf.constant(eagerly(tensor.numpy), tensor.dtype)
        if id(tensor) in self._variables:
            return self._variables[id(tensor)].handle
        if id(tensor) not in self._tables:
            self._tables[id(tensor)] = self._copy_table(tensor)
        return self._tables[id(tensor)].resource_handle

    def _copy_table(self, handle: tf.Tensor) -> tf.lookup.StaticHashTable:
        # A feature column's table lies deep inside its layer.
        held = copying.reachable(self._model)
        for table in held:
            if isinstance(table, tf.lookup.StaticHashTable) and table.resource_handle is handle:
                keys, values = eagerly(functools.partial(_contents_of, table))
                pairs = tf.lookup.KeyValueTensorInitializer(
                    keys, values, table.key_dtype, table.value_dtype
                )
                # The default is an input of each lookup, so this one is never used.
                return tf.lookup.StaticHashTable(pairs, tf.zeros([], table.value_dtype))
        raise UsageError(
            "The Keras model uses a resource that is neither a variable nor a StaticHashTable that "
            "it holds, and so can't be carried into an Estimator. Do that step before the model."
        )


def _contents_of(table: tf.lookup.StaticHashTable) -> list[Any]:
    return [tensor.numpy() for tensor in table.export()]


class ImportedTrace:
    """A function of eager objects, traced and copied into the current graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        graph_variables: GraphVariables,
    ) -> None:
        specs = tf.nest.map_structure(
            lambda argument: None if argument is None else tf.type_spec_from_value(argument),
            list(arguments),
        )
        traced = eagerly(lambda: tf.function(function).get_concrete_function(*specs))
        graph_variables.add(traced.variables)
        given = tf.nest.flatten(list(arguments), expand_composites=True)
        inputs = [value for value in given if value is not None]
        inputs += map(graph_variables.captured, traced.captured_inputs)
        definition = traced.graph.as_graph_def()
        for node in definition.node:
            # It may tie the op to a placeholder that a graph variable replaces.
            node.attr.pop("_class", None)
        self._graph = tf.compat.v1.get_default_graph()
        self._inputs = dict(zip((tensor.name for tensor in traced.inputs), inputs, strict=True))
        with self._graph.name_scope("keras") as self._scope:
            pass
        tf.graph_util.import_graph_def(definition, self._inputs, name=self._scope)
        # Python functions in the model stay registered only while their trace lives.
        self._traced, self.source = traced, traced.graph
        self._graph.harness_traces = [*getattr(self._graph, "harness_traces", []), self]
        self.outputs = tf.nest.map_structure(
            self.copy_of, traced.graph.structured_outputs, expand_composites=True
        )

    def copy_of(self, tensor: tf.Tensor | None) -> tf.Tensor | None:
        if tensor is None:
            return None
        if tensor.name in self._inputs:
            return self._inputs[tensor.name]
        return self._graph.get_tensor_by_name(self._scope + tensor.name)
