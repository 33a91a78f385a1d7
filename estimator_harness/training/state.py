"""The one protocol for all that must survive a restart, besides the model's variables."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import tensorflow as tf

from estimator_harness.trial.hooks import RunHook


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """One checkpoint, as one worker sees it."""

    root: Path
    rank: int

    def harness_files(self, rank: int | None = None) -> Path:
        return self.root / "state" / str(self.rank if rank is None else rank)

    @property
    def hook_files(self) -> Path:
        return self.root / "workers" / str(self.rank) if self.rank else self.root

    @property
    def saved_workers(self) -> int:
        return len(os.listdir(self.root / "state"))


class Resumable(Protocol):
    """Every worker calls both methods, in the same order of parts."""

    def save(self, session: Any, folder: CheckpointFolder) -> None: ...

    def restore(self, session: Any, folder: CheckpointFolder) -> None: ...


class HookState:
    def __init__(self, hooks: Sequence[Any]) -> None:
        self.hooks = list({id(hook): hook for hook in hooks if isinstance(hook, RunHook)}.values())

    def save(self, session: Any, folder: CheckpointFolder) -> None:
        for hook in self.hooks:
            folder.hook_files.mkdir(parents=True, exist_ok=True)
            hook.on_checkpoint_end(str(folder.hook_files))

    def restore(self, session: Any, folder: CheckpointFolder) -> None:
        # A worker that wrote nothing, or that is new, reads what the first one wrote.
        has_own = folder.hook_files.is_dir() and any(folder.hook_files.iterdir())
        for hook in self.hooks:
            hook.on_checkpoint_load(str(folder.hook_files if has_own else folder.root))


class WorkerVariables:
    """Variables that the model's checkpoint lacks, or holds for the first worker alone."""

    def __init__(self, variables: Sequence[tf.Variable], workers: int) -> None:
        self._workers = workers
        self._saver = tf.compat.v1.train.Saver(variables, max_to_keep=None) if variables else None
        self._names = {variable.op.name for variable in variables}

    def save(self, session: Any, folder: CheckpointFolder) -> None:
        if self._saver:
            prefix = str(folder.harness_files() / "variables")
            self._saver.save(session, prefix, write_meta_graph=False, write_state=False)

    def restore(self, session: Any, folder: CheckpointFolder) -> None:
        prefix = folder.harness_files() / "variables"
        if self._saver and folder.saved_workers == self._workers:
            exists = prefix.with_suffix(".index").exists()
            saved = {name for name, _ in tf.train.list_variables(str(prefix))} if exists else set()
            if self._names <= saved:  # An edited model may have other local variables.
                self._saver.restore(session, str(prefix))
