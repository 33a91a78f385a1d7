"""Gives each `dataset.cache(path)` files that only its own input writes.

TensorFlow refuses a cache that another iterator has begun, alive or dead, and reads a whole one
whatever it holds. So a file beside each cache says who wrote it, and is locked while they live.
An input that can't have `path` takes the first of `path.1`, `path.2`, ... that it can.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.api.setup import TrialSetup
from estimator_harness.compat.private import datasets
from estimator_harness.config import seeds
from estimator_harness.errors import UsageError
from estimator_harness.graphs import identity
from estimator_harness.logs import logger
from estimator_harness.objects.fingerprint import Fingerprints

_OWNER = ".owner"
# The last bytes of an index. TensorFlow writes that file in place, so a kill can cut it short.
_INDEX_END = (0xDB4775248B80FB57).to_bytes(8, "little")


class FileCaches:
    """The file caches of one input. Close it after the sessions that read the input."""

    def __init__(self, mode: str, *, seed: int, settings: object, suffix: str = "") -> None:
        """Takes what tells this input from others with the same ops.

        Args:
            settings: What the input_fn is told. It counts where the ops don't show all its effect.
            suffix: Ends the name of each cache.
        """
        self._mode, self._seed, self._settings, self._suffix = mode, seed, settings, suffix
        self._claimed: dict[str, str] = {}
        self._claiming = threading.Lock()
        self._locks = contextlib.ExitStack()

    @classmethod
    def of_worker(cls, mode: str, setup: TrialSetup, *, is_sharded: bool) -> "FileCaches":
        workers, config = setup.collective, setup.config
        suffix = ""
        if workers.size > 1:
            suffix = f".worker-{workers.rank}-of-{workers.size}{'' if is_sharded else '-unsharded'}"
        settings = config.hyperparameters, config.data, config.accumulate_steps
        return cls(mode, seed=config.seed, settings=settings, suffix=suffix)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The context in which to call the input_fn."""
        with datasets.renaming_caches(self._rename):
            yield
        _check_loads(tf.compat.v1.get_default_graph())

    def close(self) -> None:
        self._locks.close()

    def _rename(self, dataset: tf.data.Dataset, filename: Any) -> Any:
        known = tf.get_static_value(filename) if tf.is_tensor(filename) else filename
        if known is not None and not known:  # A cache in memory.
            return filename
        owner = {"mode": self._mode, "pipeline": self._identity_of(dataset)}

        def claim(value: Any) -> str:
            path = _text(value)
            with self._claiming:
                if path and path not in self._claimed:
                    self._claimed[path] = self._first_usable(path + self._suffix, owner)
            return self._claimed.get(path, "")

        if known is None:  # Such as a cache for each file, inside an interleave.
            name = tf.numpy_function(
                lambda x: os.fsencode(claim(x)), [filename], tf.string, stateful=False
            )
            return tf.ensure_shape(name, [])
        return filename if claim(known) == _text(known) else claim(known)

    def _identity_of(self, dataset: tf.data.Dataset) -> str:
        op = datasets.dataset_op(dataset)
        pipelines = [identity.of([op] if op else [])]
        graph = tf.compat.v1.get_default_graph()
        while graph.building_function:  # The function's arguments come from the graph around it.
            captured = filter(tf.is_symbolic_tensor, graph.external_captures)
            graph = graph.outer_graph
            sources = [outer for outer in graph.get_operations() if datasets.is_dataset(outer.type)]
            pipelines += [identity.of(sources), *(identity.of([tensor.op]) for tensor in captured)]
        functions = [function for pipeline in pipelines for function in pipeline.python_functions]
        parts = [[pipeline.digest for pipeline in pipelines], functions]
        if functions or op is None:
            parts.append([self._settings])
        if any(pipeline.has_unseeded_ops for pipeline in pipelines):
            parts.append([seeds.derive(self._seed, "cache")])
        return Fingerprints().of(parts)

    def _first_usable(self, path: str, owner: dict[str, Any]) -> str:
        names = itertools.chain([path], (f"{path}.{number}" for number in itertools.count(1)))
        name = next(name for name in names if self._try_claim(name, owner))
        if name != path:
            logger.info("The cache %s is another input's, so this one uses %s.", path, name)
        return name

    def _try_claim(self, name: str, owner: dict[str, Any]) -> bool:
        with contextlib.ExitStack() as stack:
            # Locked before anything is looked at, or a writer could finish in between.
            is_locked = is_taken = False
            try:
                lock = stack.enter_context(open(name + _OWNER, "a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
            except BlockingIOError:
                is_taken = True
            except OSError:  # An object store, or a folder that is read-only or has no locks.
                pass
            if _is_whole(name):
                return _read_owner(name) == owner
            leftovers = _leftovers(name)
            former_owner = _read_owner(name)
            # A free lock shows that an owner is dead. Leftovers with no owner may be in use.
            if is_taken or (leftovers and not (is_locked and former_owner)):
                return False
            if not is_locked and former_owner not in (None, owner):
                return False
            try:
                for file in leftovers:
                    Path(file).unlink(missing_ok=True)
            except PermissionError:
                return False
            # If the folder can't be written, TensorFlow says so.
            with (
                contextlib.suppress(tf.errors.OpError),
                tf.io.gfile.GFile(name + _OWNER, "w") as file,
            ):
                file.write(json.dumps(owner))
            self._locks.push(stack.pop_all())
            return True


def _check_loads(graph: tf.Graph) -> None:
    """Refuses what a killed `Dataset.save` has left, which `load` would take for the whole."""
    loads = (op for op in graph.get_operations() if op.type == "LoadDataset")
    for path in (tf.get_static_value(op.inputs[0]) for op in loads):
        if path is not None and datasets.is_unfinished_save(_text(path)):
            raise UsageError(
                f"The input loads {_text(path)}, which Dataset.save did not finish writing. "
                "Delete it, and save it again."
            )


def _text(value: Any) -> str:
    return os.fsdecode(value.item() if isinstance(value, np.ndarray) else value)


def _read_owner(name: str) -> dict[str, Any] | None:
    try:
        with tf.io.gfile.GFile(name + _OWNER) as file:
            return json.loads(file.read())
    except (tf.errors.OpError, ValueError):
        return None


def _is_whole(name: str) -> bool:
    try:
        with tf.io.gfile.GFile(f"{name}.index", "rb") as index:
            index.seek(max(index.size() - len(_INDEX_END), 0))
            return index.read() == _INDEX_END
    except tf.errors.NotFoundError:
        return False


def _leftovers(name: str) -> list[str]:
    """The files of an unfinished cache, lockfiles last: they tell its shards from other caches."""
    folder, base = os.path.split(name)
    try:
        files = tf.io.gfile.listdir(folder or ".")
    except tf.errors.NotFoundError:
        return []
    locks = [file for file in files if re.fullmatch(rf"{re.escape(base)}_\d+\.lockfile", file)]
    prefixes = "|".join(map(re.escape, [base, *(lock.removesuffix(".lockfile") for lock in locks)]))
    part = re.compile(rf"({prefixes})\.(index|data-\d+-of-\d+)(\.tempstate\d+)?")
    return [os.path.join(folder, file) for file in (*filter(part.fullmatch, files), *locks)]
