"""What the parts of one worker's training share."""

import dataclasses

from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster.collective import Collective
from estimator_harness.config.schema import Config
from estimator_harness.estimator.reporting.recorder import NullRecorder
from estimator_harness.loop.state import RunState
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.signals import StopSignal
from estimator_harness.storage.checkpoint_folder import CheckpointFolder
from estimator_harness.storage.directory import RunDirectory


@dataclasses.dataclass(kw_only=True)
class TrainingJob:
    setup: TrialSetup
    directory: RunDirectory
    state: RunState
    # The step up to which the input is repeated. None lets the input end.
    max_steps: int | None
    # The checkpoint that `state` is from, if the run has one.
    saved_step: int | None
    recorder: NullRecorder
    signal: StopSignal
    stopwatch: Stopwatch

    @property
    def config(self) -> Config:
        return self.setup.config

    def use_config(self, config: Config) -> None:
        """For the keys that the model settles, once its graph is built and before the loop is."""
        self.setup = dataclasses.replace(self.setup, config=config)

    @property
    def collective(self) -> Collective:
        return self.setup.collective

    @property
    def saved_folder(self) -> CheckpointFolder | None:
        if self.saved_step is None:
            return None
        folder = self.directory.checkpoints.folder(self.saved_step)
        return CheckpointFolder(folder, self.collective.rank)
