"""Private parts of distribution strategies, and a strategy whose replicas span the workers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf
from tensorflow.python.distribute import cross_device_ops, distribute_utils, mirrored_strategy
from tensorflow.python.distribute import ps_values as central_values
from tensorflow.python.distribute import values as mirrored_values

from estimator_harness.compat.tf_types import RunConfig, Variable

Strategy: TypeAlias = Any


def for_training(config: RunConfig) -> Strategy | None:
    experimental = config._experimental_distribute
    return config.train_distribute or (experimental and experimental.train_distribute) or None


def for_evaluation(config: RunConfig) -> Strategy | None:
    """None also for a strategy that spans tasks, since one task evaluates."""
    strategy = config.eval_distribute
    return strategy if strategy and getattr(strategy.extended, "_num_workers", 1) == 1 else None


def has_remote_cluster(config: RunConfig) -> bool:
    """Whether this process is to drive a cluster of servers that run no script."""
    return bool(config._experimental_distribute and config._experimental_distribute.remote_cluster)


def is_for_tpus(strategy: Strategy) -> bool:
    return type(strategy).__name__.startswith("TPUStrategy")


def is_for_parameter_servers(strategy: Strategy) -> bool:
    return type(strategy).__name__.startswith("ParameterServerStrategy")


def is_multi_worker_mirrored(strategy: Strategy) -> bool:
    return type(strategy.extended).__name__ == "CollectiveAllReduceExtended"


def is_for_one_device(strategy: Strategy) -> bool:
    return type(strategy).__name__.startswith("OneDeviceStrategy")


def local_devices(strategy: Strategy) -> list[str]:
    """The devices of one task's replicas, without the task's name."""
    specs = [tf.DeviceSpec.from_string(name) for name in strategy.extended.worker_devices]
    first_task = specs[0].job, specs[0].task
    own = [spec for spec in specs if (spec.job, spec.task) == first_task]
    return [_without_task(spec.to_string()) for spec in own]


def _without_task(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return spec.replace(job=None, replica=None, task=None).to_string()


def components(variables: Iterable[Variable]) -> list[Variable]:
    """The ordinary variables behind those that a strategy has made."""
    found = []
    for variable in variables:
        if isinstance(variable, mirrored_values.DistributedVariable):
            found += variable.values
        elif isinstance(variable, central_values.AggregatingVariable):
            found.append(variable.get())
        else:
            found.append(variable)
    return found


def is_per_replica(variable: Variable) -> bool:
    """Whether each replica keeps a value of its own, as with batch norm's moving averages."""
    return isinstance(variable, mirrored_values.SyncOnReadVariable)


def per_replica(values: Sequence[Any]) -> Any:
    """Takes one structure for each replica, and returns what `call_for_each_replica` takes."""
    return distribute_utils.regroup(values)


@contextlib.contextmanager
def outside_scope() -> Iterator[None]:
    """Leaves the current graph's strategy for a block, where variables are ordinary ones."""
    graph = tf.compat.v1.get_default_graph()
    stacks = [graph._distribution_strategy_stack, graph._variable_creator_stack]
    entries = [list(stack) for stack in stacks]
    if tf.distribute.has_strategy():
        for stack in stacks:
            stack.clear()
    try:
        yield
    finally:
        for stack, former in zip(stacks, entries, strict=True):
            stack[:] = former


def place_on_this_task(graph: tf.Graph) -> None:
    """Moves every op that names a task of a cluster to the same device of this process."""
    for op in graph.get_operations():
        if "/job:" in op.device or "/task:" in op.device:
            op._set_device(_without_task(op.device))


def on_this_task(device_fn: Callable[[tf.Operation], Any]) -> Callable[[tf.Operation], str]:
    return lambda op: _without_task(_as_string(device_fn(op)))


def _as_string(device: Any) -> str:
    return device.to_string() if isinstance(device, tf.DeviceSpec) else device or ""


class Reducer(Protocol):
    rank: int
    size: int

    def reduce(self, values: Sequence[Sequence[Any]], *, is_mean: bool) -> list[Any]:
        """Takes each value with one part for each local replica, and reduces over all replicas."""

    def gather(self, parts: Sequence[tf.Tensor], axis: int) -> tf.Tensor: ...


class WorkersStrategy(tf.compat.v1.distribute.Strategy):
    """Mirrors variables on this worker's devices, and reduces over all workers' replicas."""

    _collective_key_base = 0

    def __init__(self, devices: Sequence[str], reducer: Reducer) -> None:
        super().__init__(_WorkersExtended(self, devices, reducer))

    def __deepcopy__(self, memo: dict[int, Any]) -> "WorkersStrategy":
        return self  # Estimator copies its RunConfig at each read.


class _WorkersExtended(mirrored_strategy.MirroredExtended):
    def __init__(self, strategy: Strategy, devices: Sequence[str], reducer: Reducer) -> None:
        self._reducer = reducer
        super().__init__(strategy, list(devices), tf.distribute.ReductionToOneDevice())

    @property
    def _num_replicas_in_sync(self) -> int:
        return len(self.worker_devices) * self._reducer.size

    def _get_replica_id_in_sync_group(self, replica_id: int) -> int:
        return self._reducer.rank * len(self.worker_devices) + replica_id

    def _get_local_replica_id(self, replica_id_in_sync_group: int) -> int:
        return replica_id_in_sync_group - self._reducer.rank * len(self.worker_devices)

    def _gather_to_implementation(
        self, value: Any, destinations: Any, axis: int, options: Any
    ) -> Any:
        joined = self._reducer.gather(self._parts_of(value), axis)
        return cross_device_ops.simple_broadcast(joined, destinations, always_mirrored=True)

    def _parts_of(self, value: Any) -> Sequence[Any]:
        is_distributed = isinstance(value, tf.distribute.DistributedValues)
        return value.values if is_distributed else [value] * len(self.worker_devices)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        if distribute_utils.is_mirrored(value) and reduce_op == tf.distribute.ReduceOp.MEAN:
            return value
        if is_per_replica(value):  # A Saver reads it on rank 0 alone, where no other could answer.
            return self._cross_device_ops.reduce(reduce_op, value, destinations)
        return self._batch_reduce_to(reduce_op, [(value, destinations)], options)[0]

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> list[Any]:
        parts = [self._parts_of(value) for value, _ in pairs]
        reduced = self._reducer.reduce(parts, is_mean=reduce_op == tf.distribute.ReduceOp.MEAN)
        return [
            cross_device_ops.simple_broadcast(result, destinations, always_mirrored=True)
            for result, (_, destinations) in zip(reduced, pairs, strict=True)
        ]
