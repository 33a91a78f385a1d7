"""Lets a task see its real TF_CONFIG and RunConfig, and keeps TensorFlow from acting on them.

TensorFlow would start a server on the task's port, wait for the other tasks, and delay the later
workers. The harness's own workers do that job.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.tf_types import RunConfig
from estimator_harness.errors import UsageError

_TRAINING_TYPES = ("chief", "master", "worker")


@contextlib.contextmanager
def without_servers() -> Iterator[None]:
    coordinator = types.SimpleNamespace(init_run_config=_init_run_config)
    wrappers: dict[str, patching.Wrapper] = {
        "distribute_coordinator_training": lambda _: coordinator,
        "RunConfig._init_distributed_setting_from_environment_var": patching.around(_read_cluster),
        "_DELAY_SECS_PER_WORKER": lambda _: 0,
        "_TrainingExecutor._start_std_server": lambda _: lambda *_: None,
        "_TrainingExecutor.run": patching.around(_run_task),
        "CollectiveAllReduceExtended._initialize_multi_worker": patching.around(_count_workers),
        "_MultiWorkerEarlyStoppingHook.begin": patching.around(_begin_early_stopping),
    }
    with patching.wrapping(table.CLUSTER_TASKS, wrappers):
        yield


def _init_run_config(config: RunConfig, tf_config: dict[str, Any]) -> None:
    """Sets up a RunConfig that has a strategy like one that has none."""
    experimental = config._experimental_distribute
    patching.override(
        config,
        _train_distribute=config._train_distribute
        or (experimental and experimental.train_distribute),
        _eval_distribute=config._eval_distribute or (experimental and experimental.eval_distribute),
        _distribute_coordinator_mode=None,
    )
    config._init_distributed_setting_from_environment_var(tf_config)
    config._maybe_overwrite_session_config_for_distributed_training()


def _read_cluster(stock: Any, config: RunConfig, args: Any, kwargs: Any) -> None:
    """RunConfig refuses two kinds of cluster that other parts of TensorFlow take."""
    (tf_config,) = args
    cluster, task = tf_config.get("cluster") or {}, tf_config.get("task") or {}
    if not cluster:  # As with a `sparseCluster`, which does not list all tasks.
        stock({**tf_config, "task": {}})
    elif cluster.get("chief") or cluster.get("master") or not cluster.get("worker"):
        stock(tf_config)
    else:  # Worker 0 does a chief's work.
        first, *others = cluster["worker"]
        index = int(task.get("index", 0))
        as_chief = (
            {"type": "worker", "index": index - 1} if index else {"type": "chief", "index": 0}
        )
        is_worker = task.get("type") == "worker"
        with_chief = {**cluster, "chief": [first], "worker": others}
        stock({**tf_config, "cluster": with_chief, "task": as_chief if is_worker else task})
        if is_worker:
            spec = type(config.cluster_spec)(cluster)
            patching.override(config, _cluster_spec=spec, _task_type="worker", _task_id=index)
    patching.override(config, _master="", _evaluation_master="")  # No server is there.


def _run_task(stock: Any, executor: Any, args: Any, kwargs: Any) -> Any:
    """With no `ps` and no strategy, the tasks are the workers of one local run."""
    config = executor._estimator.config
    is_plain = not (config.num_ps_replicas or config.train_distribute)
    if is_plain and config.task_type in _TRAINING_TYPES:
        return executor.run_local()
    return stock(*args, **kwargs)


def _begin_early_stopping(stock: Any, hook: Any, args: Any, kwargs: Any) -> None:
    """Hooks begin outside the strategy's scope. The workers share a request to stop anyway."""
    import tensorflow as tf

    if tf.distribute.in_cross_replica_context():
        stock()
        return
    variable = hook._get_or_create_stop_var_with_aggregation()
    value = tf.compat.v1.placeholder_with_default(0, (), name="stop_value")
    patching.override(
        hook,
        _global_step_tensor=tf.compat.v1.train.get_global_step(),
        _stop_var=variable,
        _stop_placeholder=value,
        _stop_op=variable.assign_add(value),
    )


def _count_workers(stock: Any, extended: Any, args: Any, kwargs: Any) -> None:
    """Gives a MultiWorkerMirroredStrategy its true number of replicas, but no connections."""
    (resolver,) = args
    tasks = resolver.cluster_spec().as_dict()
    extended._initialize_local(resolver)
    if resolver.task_type in _TRAINING_TYPES:
        chiefs = len(tasks.get("chief", ())) + len(tasks.get("master", ()))
        rank = resolver.task_id + (chiefs if resolver.task_type == "worker" else 0)
        workers = chiefs + len(tasks.get("worker", ()))
        patching.override(extended, _num_workers=workers, _id_in_cluster=rank, _is_chief=rank == 0)
        if workers > 1:  # The harness builds an Estimator's replicas with a strategy of its own.
            patching.override(extended, _call_for_each_replica=_refuse_other_use)


def _refuse_other_use(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(
        "The script uses a MultiWorkerMirroredStrategy for something other than an Estimator's "
        "training, such as Keras's `fit`. That can't be managed, so run it without --managed."
    )
