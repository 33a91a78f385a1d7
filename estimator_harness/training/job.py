"""What the parts of one worker's training share."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from estimator_harness.config.schema import Config
from estimator_harness.distributed.collective import Collective
from estimator_harness.loop.exports import ExportPlan
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.runs.progress import Progress, Validation
from estimator_harness.signals import StopSignal
from estimator_harness.training.recorder import SilentRecorder
from estimator_harness.training.state import CheckpointFolder
from estimator_harness.trial.definition import Definition
from estimator_harness.trial.wiring import Wiring


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingJob:
    definition: Definition
    wiring: Wiring
    directory: RunDirectory
    state: Progress
    # The checkpoint that `state` is from, if the run has one.
    saved_step: int | None
    # The steps at which the run has been resumed.
    restarts: list[int]
    recorder: SilentRecorder
    export_plan: ExportPlan
    export: Callable[[str, Validation], None]
    # A search's verdict. Every worker asks for it.
    should_prune: Callable[[Validation], bool]
    signal: StopSignal
    stopwatch: Stopwatch

    @property
    def config(self) -> Config:
        return self.wiring.config

    @property
    def collective(self) -> Collective:
        return self.wiring.collective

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
