"""Recognizes the job of several tasks that another launcher has started this process in."""

import contextlib
import dataclasses
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from estimator_harness.cluster import environment
from estimator_harness.cluster.launch.placement import LOOPBACK
from estimator_harness.errors import UsageError

HOROVODRUN = "horovodrun"
MPIRUN = "mpirun"
SRUN = "srun"
TF_CONFIG = "TF_CONFIG"

_RANKED_TYPES = ("chief", "master", "worker")
# Below the ports that Linux gives to outgoing connections.
_PORTS = range(20_000, 30_000)
# The keys of TF_CONFIG, and of its `task`, that give a process its place in a cluster.
_CLUSTER_KEYS = ("cluster", "sparseCluster", "task", "session_master", "eval_session_master")
_PLACE_KEYS = ("type", "index")
PARAMETER_SERVER, EVALUATOR = "ps", "evaluator"

Address = tuple[str, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    launcher: str
    rank: int
    size: int
    # Whether the tasks train together whatever `workers` says.
    is_always_joined: bool = False
    # Whether the launcher has given the tasks what MPI needs to start.
    has_mpi: bool = False
    # Whether the launcher offers PMI-1 or PMI-2, which MPICH can use but most Open MPIs can't.
    has_old_pmi: bool = False
    # Where rank 0 can wait for the others, and what tells them from another job's tasks.
    chief: Address | None = None
    name: str = ""
    # False for a `sparseCluster` that lists only some tasks. `size` is then the least it can be.
    is_size_known: bool = True

    def describe(self) -> str:
        if not self.is_size_known:
            return "a task of a sparseCluster in TF_CONFIG, which does not list all the others"
        source = "the cluster in TF_CONFIG" if self.launcher == TF_CONFIG else self.launcher
        return f"one of the {self.size} tasks of {source}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster:
    """The cluster in TF_CONFIG, as one of its tasks sees it."""

    task_type: str
    own_address: Address | None
    # Whether this is the first of the tasks that train.
    is_first: bool
    # The addresses of the `ps` tasks.
    servers: tuple[Address, ...]
    # The same for all tasks of the job.
    name: str


def find_cluster() -> Cluster | None:
    values = _parsed_tf_config(os.environ)
    job = _tf_config(os.environ)  # Which refuses a TF_CONFIG that makes no sense.
    if not (tasks := _cluster_in(values)):
        return None
    kind, index = str(values["task"]["type"]), str(values["task"].get("index", 0))
    own = {str(number): address for number, address in _numbered(tasks.get(kind) or [], kind)}
    listed = _numbered(tasks.get(PARAMETER_SERVER) or [], PARAMETER_SERVER)
    servers = tuple(filter(None, (_address(text) for _, text in listed)))
    return Cluster(
        task_type=kind,
        own_address=_address(own.get(index, "")),
        is_first=job is not None and job.rank == 0,
        servers=servers,
        name=",".join(str(port) for _, port in servers),
    )


def find() -> Job | None:
    """Returns the innermost launcher's job, since mpirun may itself run in a Slurm step."""
    for read in (_horovodrun, _open_mpi, _other_mpi, _tf_config, _srun):
        job = read(os.environ)
        if job and (job.size > 1 or not job.is_size_known):
            return job
    return None


def resolve(values: Mapping[str, Any]) -> tuple[dict[str, Any], Job | None, list[str]]:
    """Returns the config's `values` with `workers` resolved, the job to join, and notes to log."""
    values = dict(values)
    job = find()
    if job is None and (cluster := find_cluster()) and not cluster.is_first:
        # A `ps` or `evaluator` task has the workers' command, but starts and joins none.
        return {key: values[key] for key in values if key not in ("workers", "hosts")}, None, []
    if is_auto := str(values.get("workers")).strip().lower() == "auto":
        del values["workers"]
    workers = values.get("workers")
    notes = list(_notes(job, is_auto))
    if job is None:
        return values, None, notes
    if job.launcher == SRUN and not (job.is_always_joined or is_auto or "workers" in values):
        raise UsageError(
            f"This process is {job.describe()}, and the config does not say whether they train "
            "together. Set workers=auto to train one model on all of them, or workers=1 to have "
            "each train its own."
        )
    is_apart = workers == 1 if job.launcher == TF_CONFIG else not is_auto
    if is_apart and not job.is_always_joined:
        alone = f"This process is {job.describe()}, but it works apart from the others."
        return values, None, [f"{alone} To train one model on all of them, {_how_to_join(job)}."]
    if not job.is_size_known:
        job = _with_size(job, workers)
    if workers not in (None, 1, job.size):
        raise UsageError(
            f"Config key 'workers' is {workers}, but this process is {job.describe()}. Leave the "
            "key out, or set it to auto."
        )
    values.pop("hosts", None)
    # The size is part of the name, so that rank 0 refuses a task that expects another size.
    job = dataclasses.replace(job, name=f"{job.name} of {job.size}")
    return {**values, "workers": job.size}, job, notes


def _with_size(job: Job, workers: Any) -> Job:
    if not isinstance(workers, int) or workers < job.size:
        raise UsageError(f"This process is {job.describe()}. To join them, {_how_to_join(job)}.")
    if job.chief is None:
        raise UsageError(
            "The sparseCluster in TF_CONFIG does not tell the address of worker 0. List that "
            "worker too, or turn the TFJob's enableDynamicWorker off."
        )
    return dataclasses.replace(job, size=workers, is_size_known=True)


def _how_to_join(job: Job) -> str:
    return "set workers=auto" if job.is_size_known else "set `workers` to the number of tasks"


def _notes(job: Job | None, is_auto: bool) -> Iterator[str]:
    tasks = os.environ.get("SLURM_NTASKS", "1")
    if is_auto and job is None and tasks != "1" and "SLURM_STEP_NUM_TASKS" not in os.environ:
        yield (
            f"This Slurm job has {tasks} tasks, but its batch script has started only this "
            "process. To train on all of them, put `srun` before the command."
        )


def advice_for_a_taken_directory() -> str:
    job = find()
    if job is None or job.size == 1 or job.is_always_joined:
        return ""
    return f" This process is {job.describe()}: to train one model on all, {_how_to_join(job)}."


def without_cluster() -> contextlib.AbstractContextManager[None]:
    """Keeps Estimator from reading the cluster in TF_CONFIG, and starting servers of its own.

    The rest stays, such as `task.trial`, by which the trials of a tuning service keep apart.
    """
    values = _parsed_tf_config(os.environ)
    if not _cluster_in(values):
        return contextlib.nullcontext()
    kept = {key: value for key, value in values.items() if key not in _CLUSTER_KEYS}
    task = values["task"] if isinstance(values.get("task"), dict) else {}
    if rest_of_task := {key: value for key, value in task.items() if key not in _PLACE_KEYS}:
        kept["task"] = rest_of_task
    return environment.using({TF_CONFIG: json.dumps(kept)})


def _horovodrun(variables: Mapping[str, str]) -> Job | None:
    if "HOROVOD_SIZE" not in variables:
        return None
    rank, size = int(variables.get("HOROVOD_RANK", 0)), int(variables["HOROVOD_SIZE"])
    return Job(launcher=HOROVODRUN, rank=rank, size=size, is_always_joined=True)


def _open_mpi(variables: Mapping[str, str]) -> Job | None:
    if (size := variables.get("OMPI_COMM_WORLD_SIZE")) is None:
        return None
    name = variables.get("PMIX_NAMESPACE", "")
    is_on_one_host = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE") == size
    return Job(
        launcher=MPIRUN,
        rank=int(variables.get("OMPI_COMM_WORLD_RANK", 0)),
        size=int(size),
        is_always_joined=True,
        has_mpi=True,
        chief=(LOOPBACK, _port_of(name)) if is_on_one_host else None,
        name=name,
    )


def _other_mpi(variables: Mapping[str, str]) -> Job | None:
    """Reads the job of MPICH, Intel MPI or `srun --mpi=pmi2`."""
    if "PMI_SIZE" not in variables:
        return None
    step = _srun(variables)
    pmi_place = (variables.get("PMI_RANK"), variables["PMI_SIZE"])
    if step and (str(step.rank), str(step.size)) == pmi_place:
        return dataclasses.replace(step, is_always_joined=True, has_mpi=True, has_old_pmi=True)
    rank, size = int(variables.get("PMI_RANK", 0)), int(variables["PMI_SIZE"])
    return Job(launcher=MPIRUN, rank=rank, size=size, is_always_joined=True, has_mpi=True)


def _srun(variables: Mapping[str, str]) -> Job | None:
    """Reads a Slurm step. SLURM_NTASKS won't do: a batch script has it too, but runs only once."""
    if not variables.keys() >= {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}:
        return None
    name = f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
    nodes = variables.get("SLURM_STEP_NODELIST", "")
    is_on_one_host = variables.get("SLURM_STEP_NUM_NODES", "1") == "1"
    reserved = re.match(r"\d+", variables.get("SLURM_STEP_RESV_PORTS", ""))
    port = int(reserved[0]) if reserved else _port_of(name)
    return Job(
        launcher=SRUN,
        rank=int(variables["SLURM_PROCID"]),
        size=int(variables["SLURM_STEP_NUM_TASKS"]),
        has_mpi="PMIX_RANK" in variables,
        chief=(LOOPBACK if is_on_one_host else _first_node(nodes), port),
        name=name,
    )


def _first_node(nodes: str) -> str:
    """Returns the first node of a Slurm list such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _port_of(name: str) -> int:
    return _PORTS[zlib.crc32(name.encode()) % len(_PORTS)]


def _parsed_tf_config(variables: Mapping[str, str]) -> dict[str, Any]:
    try:
        values = json.loads(variables.get(TF_CONFIG, "").strip() or "{}")
    except ValueError as error:
        raise _bad_tf_config(f"is not JSON ({error})") from None
    if not isinstance(values, dict):
        raise _bad_tf_config("is not a JSON object")
    return values


def _cluster_in(values: dict[str, Any]) -> Any:
    """Kubeflow writes `sparseCluster` for a TFJob with `enableDynamicWorker`."""
    return values.get("cluster") or values.get("sparseCluster")


def _tf_config(variables: Mapping[str, str]) -> Job | None:
    values = _parsed_tf_config(variables)
    if not (cluster := _cluster_in(values)):
        return None
    task = values.get("task")
    if not isinstance(cluster, dict) or not isinstance(task, dict) or "type" not in task:
        raise _bad_tf_config("needs a `cluster` of addresses by type, and a `task` with its `type`")
    kind, index = str(task["type"]), str(task.get("index", 0))
    if kind in (PARAMETER_SERVER, EVALUATOR):
        return None
    if kind not in _RANKED_TYPES:
        raise UsageError(
            f"TF_CONFIG makes this process a task of type '{kind}', which has nothing to do here. "
            f"The types are {', '.join(_RANKED_TYPES)}, ps and evaluator, so remove such tasks."
        )
    addresses = {
        (role, str(number)): address
        for role in _RANKED_TYPES
        for number, address in _numbered(cluster.get(role) or [], role)
    }
    if (kind, index) not in addresses:
        raise _bad_tf_config(f"makes this process {kind} {index}, which its cluster does not list")
    rank = list(addresses).index((kind, index))
    size = len(addresses)
    first_role, first_index = next(iter(addresses))
    address = str(addresses[first_role, first_index])
    numbers = [number for role, number in addresses if role == "worker"]
    has_gaps = numbers != [str(number) for number in range(len(numbers))]
    is_partial = "sparseCluster" in values and not values.get("cluster") and (size == 1 or has_gaps)
    if is_partial and kind == "worker" and index.isdecimal():
        rank = size - len(numbers) + int(index)
        size = rank + 1
        if first_role == "worker" and first_index != "0":
            # The addresses of a TFJob's pods differ only in their numbers.
            pattern = rf"-worker-{re.escape(first_index)}(?=[.:])"
            address, count = re.subn(pattern, "-worker-0", address)
            if count != 1:
                address = ""
    return Job(
        launcher=TF_CONFIG,
        rank=rank,
        size=size,
        chief=_address(address),
        name=address,
        is_size_known=not is_partial,
    )


def _address(text: object) -> Address | None:
    host, _, port = str(text).rpartition(":")
    return (host, int(port)) if host and port.isdecimal() and int(port) < 2**16 else None


def _numbered(tasks: Any, kind: str) -> list[tuple[Any, Any]]:
    if isinstance(tasks, dict):  # Addresses by their index, in any order: Go puts 10 before 2.
        return sorted(tasks.items(), key=lambda task: (len(task[0]), task[0]))
    if not isinstance(tasks, list):
        raise _bad_tf_config(f"has no list of addresses for '{kind}'")
    return list(enumerate(tasks))


def _bad_tf_config(cause: str) -> UsageError:
    return UsageError(f"The environment variable TF_CONFIG {cause}. Correct it, or unset it.")
