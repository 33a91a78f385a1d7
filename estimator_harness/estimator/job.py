"""What the parts of one worker's training share."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster.collective import Collective
from estimator_harness.config.schema import Config
from estimator_harness.estimator.exports import Exports
from estimator_harness.estimator.recorder import NullRecorder
from estimator_harness.loading.definition import Definition
from estimator_harness.loop.state import RunState, Validation
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.signals import StopSignal
from estimator_harness.storage.checkpoint_folder import CheckpointFolder
from estimator_harness.storage.directory import RunDirectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingJob:
    definition: Definition
    setup: TrialSetup
    directory: RunDirectory
    state: RunState
    # From the config or the TrainSpec.
    max_steps: int | None
    # The checkpoint that `state` is from, if the run has one.
    saved_step: int | None
    # The steps at which the run has been resumed.
    restarts: list[int]
    # For `check`, which only tries a validation.
    max_validation_batches: int | None
    recorder: NullRecorder
    exports: Exports
    # A search's verdict. Every worker asks for it.
    should_prune: Callable[[Validation], bool]
    signal: StopSignal
    stopwatch: Stopwatch

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def collective(self) -> Collective:
        return self.setup.collective

    @property
    def saved_folder(self) -> CheckpointFolder | None:
        if self.saved_step is None:
            return None
        folder = self.directory.checkpoints.folder(self.saved_step)
        return CheckpointFolder(folder, self.collective.rank)

    @property
    def eval_dir(self) -> Path:
        name = self.definition.eval_spec.name
        return self.directory.path / (f"eval_{name}" if name else "eval")
