"""What a trial or a managed script tells the trainer about one call of `Estimator.train`.

Estimator builds its graph and its session in stages, and each stage is planned once the one
before it is there. So every plan is complete when it is made, and names the callback for the next:

    Plan        before the call
    ModelPlan   once the model_fn has returned
    OnSession   once the hooks have added their ops, while the graph can still be changed
    LoopPlan    once the hooks have seen the session, before the run's own state is restored
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private.optimizers import ScaleSetting
from estimator_harness.compat.tf_types import Estimator, Hook, Session
from estimator_harness.config.schema import Config
from estimator_harness.estimator.distribution import Distribution
from estimator_harness.estimator.reporting.recorder import NullRecorder
from estimator_harness.loop.actions import Action
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import RunState
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.signals import StopSignal
from estimator_harness.storage.checkpoint_folder import CheckpointFolder
from estimator_harness.storage.directory import RunDirectory

if TYPE_CHECKING:
    from estimator_harness.estimator.checkpointing.checkpointer import Checkpointer, SavePolicy
    from estimator_harness.estimator.hooks.hook_session import HookSession
    from estimator_harness.estimator.loop_ops import LoopOps

Save: TypeAlias = Callable[[RunState], None]
OnSession: TypeAlias = "Callable[[Session], LoopPlan]"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    estimator: Estimator
    input_fn: Callable[..., object]
    hooks: Sequence[Hook]
    # Their state is saved with that of the training hooks.
    validation_hooks: Sequence[Hook] = ()
    setup: TrialSetup
    directory: RunDirectory
    state: RunState
    # The step up to which the input is repeated. None lets the input end.
    max_steps: int | None
    # The checkpoint that `state` is from, if the run has one.
    saved_step: int | None
    # Until it has, the checkpoint that the weights come from, if there is one.
    initial_prefix: str | None
    # Whether an input that ends before the first step is an error.
    needs_steps: bool = True
    # Gives the loss scale that the gradient path is to apply.
    scale_setting: Callable[[], ScaleSetting | None] = lambda: None
    distribution: Distribution = dataclasses.field(default_factory=Distribution)
    recorder: NullRecorder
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

    def with_config(self, config: Config) -> Plan:
        return dataclasses.replace(self, setup=dataclasses.replace(self.setup, config=config))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelPlan:
    # With the config keys that only the built model could settle.
    plan: Plan
    # The hooks that this worker runs. Estimator runs the chief's before the others.
    chief_hooks: Sequence[Hook]
    hooks: Sequence[Hook]
    # The harness's own, which go before all of those.
    first_hooks: Sequence[Hook] = ()
    # The saving listeners that the user has given.
    listeners: Sequence[Any] = ()
    # Its ExitStack is closed when the training has ended.
    on_graph: Callable[[LoopOps, HookSession, contextlib.ExitStack], OnSession]

    @property
    def all_hooks(self) -> list[Hook]:
        return [*self.chief_hooks, *self.hooks]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopPlan:
    saving: SavePolicy
    # Gives the actions that follow those of `action_lists.for_any_run`.
    actions: Callable[[Schedule, Checkpointer, Save], list[Action]]
    # Called after the hooks' `end`.
    on_end: Callable[[], None] = lambda: None
