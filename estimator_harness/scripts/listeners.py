"""Calls a script's saving listeners on rank 0, and gives all workers what they have changed."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Hook, Session
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.python_state import PythonState


@dataclasses.dataclass(frozen=True)
class Answer:
    wants_to_stop: bool
    has_changed_variables: bool
    # What the listeners have left behind in Python, as `PythonState.dump` gives it.
    python_state: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Listeners:
    listeners: Sequence[Any]
    # Whether rank 0 has listeners. In a cluster, the other tasks may have none.
    exist: bool
    # False where each task keeps the state of its own hooks, as in a stock cluster.
    shares_python_state: bool
    hooks: Sequence[Hook]
    # By how much a step advances the global step, at most.
    step_increment: int
    process: Process
    # The seeds of each call of a listener are derived from it.
    call_identity: tuple[int, ...]
    session: Session
    watcher: HookSession
    python: PythonState
    # Gives every worker rank 0's variables.
    broadcast: tf.Operation

    def __bool__(self) -> bool:
        return self.exist

    def call(self, method: str, global_step: int) -> Answer:
        """Calls a method of each listener on rank 0. Every worker must call this."""
        work = functools.partial(self._call_here, method, global_step)
        answer: Answer = self.process.turns.on_rank_0(work)
        if self.process.collective.rank and self.shares_python_state:
            self.python.load(answer.python_state)
        if answer.has_changed_variables:
            self.session.run(self.broadcast)
        return answer

    def _call_here(self, method: str, global_step: int) -> Answer:
        identity, randomness = (self.call_identity, method, global_step), self.process.randomness
        randomness.move_to(identity)
        changes = self.watcher.changes
        with (
            self.python.apart_from_the_input(randomness.seed_for(identity)),
            self.watcher.watching(self.session),
        ):
            stops = [
                getattr(listener, method)(self.session, global_step) for listener in self.listeners
            ]
        if method == "after_save":
            before = global_step - self.step_increment
            stops += [stock_hooks.would_stop_after_save(hook, before) for hook in self.hooks]
        # No step and no checkpoint comes after `end`, so its changes stay on rank 0.
        has_changed = self.watcher.changes != changes and method != "end"
        return Answer(any(stops), has_changed, self.python.dump())
