"""The control hook, which is the last of all hooks and hands Estimator's session to the loop.

Estimator builds the graph, calls each hook's `begin`, restores a checkpoint and calls each
`after_create_session`. The control hook's comes last, and runs all the steps. Estimator then
finds nothing left to do, and calls each hook's `end`.
"""

from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from estimator_harness.compat.private import estimators
from estimator_harness.compat.tf_types import Coordinator, Session
from estimator_harness.errors import RunError

_Hook = tf.compat.v1.train.SessionRunHook


class SessionUser(Protocol):
    def open(self, session: Session, coordinator: Any) -> None:
        """Called before any hook of the user's sees the session."""

    def run(self, session: Session, coordinator: Any) -> None:
        """Called once all of them have."""

    def end(self, session: Session) -> None:
        """Called after their `end`."""


class ControlHook(_Hook):  # type: ignore[misc,valid-type]
    def __init__(self, build: Callable[[], SessionUser]) -> None:
        """`build` is called when the user's hooks have added their ops to the graph."""
        self._build = build
        # To go before all other hooks.
        self.opening_hook = _OpeningHook(lambda *args: self._user.open(*args))

    def begin(self) -> None:
        self._user = self._build()

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        try:
            self._user.run(session, coord)
        except (tf.errors.AbortedError, tf.errors.UnavailableError) as error:
            # Estimator would start again with the last checkpoint's weights, but not its input.
            raise RunError(f"{error}\nRun the same command to resume.") from error
        estimators.end_training(coord)

    def end(self, session: Session) -> None:
        self._user.end(session)


class _OpeningHook(_Hook):  # type: ignore[misc,valid-type]
    def __init__(self, on_session: Callable[[Session, Coordinator], None]) -> None:
        self._on_session = on_session
        self._has_had_session = False

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        if self._has_had_session:
            raise RunError("TensorFlow aborted the session. Run the same command to resume.")
        self._has_had_session = True
        self._on_session(session, coord)
