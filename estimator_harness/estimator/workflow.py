"""What differs between the two ways into the loop: a trial, and a managed script's `train`.

A `Workflow` has its say while Estimator builds the graph. It then makes a `WorkflowSession`, which
gives the loop its actions.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from estimator_harness.compat.private.optimizers import ScaleSetting
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.estimator.checkpointing.checkpointer import Checkpointer
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.seeding import TrainingPython
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.loop.actions import Action
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import RunState
from estimator_harness.storage.checkpoint_folder import Resumable


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphParts:
    model: ModelGraph
    tables: TrainingTables
    hooks: Sequence[Any]
    python: TrainingPython
    watcher: HookSession
    # Closed when the training has ended.
    cleanup: contextlib.ExitStack


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopParts:
    session: Any
    schedule: Schedule
    checkpointer: Checkpointer
    # Takes a checkpoint of the current step.
    save: Callable[[RunState], None]


class WorkflowSession(Protocol):
    # More state for each checkpoint.
    parts: Sequence[Resumable]
    # Those that are called around every new checkpoint.
    listeners: Sequence[Any]
    # Whether the user's code can count on a checkpoint's files as soon as it is taken.
    has_readers: bool
    # Whether checkpoints need the `.meta` file that stock Estimator writes.
    writes_meta_graph: bool
    checkpoint_every_secs: float | None

    def inexact_causes(self) -> Iterable[str]: ...

    def restore(self, session: Any) -> None:
        """Called once the hooks have seen the session, before the run's own state is restored."""

    def publisher(self, step: int) -> Callable[[], None]:
        """What has TensorFlow find the checkpoint of `step` in the model_dir, after its commit."""

    def actions(self, loop: LoopParts) -> list[Action]:
        """What happens between steps, after the training loss has been reported."""

    def has_event(self) -> bool:
        """Whether an action is due after this step, although the schedule does not say so."""

    def end(self, session: Any) -> None:
        """Called after the hooks' `end`."""


class Workflow(Protocol):
    estimator: Any
    hooks: Sequence[Any]
    validation_hooks: Sequence[Any]
    # Whether an input that ends before the first step is an error.
    needs_steps: bool

    def scale_setting(self) -> ScaleSetting | None:
        """The loss scale that the gradient path is to apply."""

    def call_train(self) -> None:
        """Calls `Estimator.train` with the input_fn alone. A second call builds the same graph."""

    def build_input(self, build: Callable[[Callable[..., Any]], ModelInput]) -> ModelInput:
        """Calls `build` with the input_fn."""

    def adapt_hooks(self, hooks: Sequence[Any]) -> list[Any]: ...

    def check(self, model: ModelGraph, hooks: Sequence[Any]) -> None: ...

    def first_hooks(self, cleanup: contextlib.ExitStack) -> list[Any]:
        """Hooks of its own, to go before the user's."""

    def begin(self, graph: GraphParts) -> WorkflowSession:
        """Called after the hooks' `begin`, while the graph can still be changed."""

    def is_finished(self) -> bool:
        """Whether a resume would have nothing left to do in the loop."""
