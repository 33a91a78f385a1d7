"""Divides the cores, GPUs and hosts among the trials that run at the same time."""

import collections
import dataclasses
import os
import shutil
import subprocess

from estimator_harness.cluster import environment
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Share:
    # The threads of each of a trial's workers. None leaves that to TensorFlow and the launcher.
    threads: int | None
    hosts: str | None
    variables: dict[str, str]


def divide(config: Config) -> list[Share]:
    count = min(config.search.parallel, config.search.max_trials)
    if count == 1:
        return [Share(config.threads, config.hosts, {})]
    if config.hosts:
        return [Share(config.threads, hosts, {}) for hosts in _divide_hosts(config, count)]
    threads = config.threads or max(1, environment.core_count() // (count * config.workers))
    gpus = _gpus()
    per_trial = max(1, len(gpus) // count)
    return [
        Share(
            threads,
            None,
            _using([gpus[(index * per_trial + n) % len(gpus)] for n in range(per_trial)]),
        )
        if gpus
        else Share(threads, None, {})
        for index in range(count)
    ]


def _using(gpus: list[str]) -> dict[str, str]:
    # Memory grows on demand, since trials share a GPU if there are too few.
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def _divide_hosts(config: Config, count: int) -> list[str]:
    entries = (entry.split(":") for entry in str(config.hosts).split(","))
    places = [host for host, slots in entries for _ in range(int(slots))]
    if len(places) < count * config.workers:
        raise UsageError(
            f"search.parallel={count} trials of workers={config.workers} need "
            f"{count * config.workers} places, but 'hosts' has {len(places)}. Set 'workers' to the "
            "number for one trial, or lower search.parallel."
        )
    parts = (places[index * config.workers :][: config.workers] for index in range(count))
    return [",".join(f"{h}:{n}" for h, n in collections.Counter(part).items()) for part in parts]


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
        return [] if "-1" in names else names
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return [] if done.returncode else done.stdout.split()
