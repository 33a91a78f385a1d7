"""Runs a step between the `before_run` and `after_run` of the user's hooks, as Estimator does."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.api.hooks import RunHook
from estimator_harness.compat.tf_types import Hook, Session, SessionRunContext
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.loop.state import STOP_REQUESTED
from estimator_harness.loop.sync import StopRequest

_train = tf.compat.v1.train


def overrides(hook: Hook, method: str) -> bool:
    stock = getattr(_train.SessionRunHook, method)
    return getattr(getattr(hook, method), "__func__", None) is not stock


def watches_steps(hook: Hook) -> bool:
    return overrides(hook, "before_run") or overrides(hook, "after_run")


class HookRunner:
    def __init__(self, hooks: Sequence[Hook], watcher: HookSession, request: StopRequest) -> None:
        # Whether the last call of `run` got past every `before_run`.
        self.has_run_batch = False
        self._hooks = hooks
        self._watcher = watcher
        self._request = request
        self._changes_at_last_step = 0
        # A RunHook that has seen half a step would save a state that is ahead of the model's.
        self._saves_state_midway = any(
            isinstance(hook, RunHook) and overrides(hook, "before_run") for hook in hooks
        )
        self._has_begun_step = False
        self._has_lost_work = False

    def run(
        self, session: Session, original_fetches: list[Any], run_step: Callable[..., Any]
    ) -> None:
        """`run_step` is like a session's `run`, and adds the step's own fetches."""
        context = _train.SessionRunContext(_train.SessionRunArgs(original_fetches), session)
        if not self._has_begun_step:
            self._has_begun_step = True
            self._changes_at_last_step = self._watcher.changes
        self.has_run_batch = False
        with self._watcher.watching(session):
            requests, feeds, options = self._before_run(context)
        self.has_run_batch = True
        metadata = tf.compat.v1.RunMetadata()
        results = run_step(requests, feeds, options=options, run_metadata=metadata)
        self.note_step_end()
        try:
            with self._watcher.watching(session):
                self._after_run(context, results, options, metadata)
        finally:
            if context.stop_requested:
                self._request.reason = STOP_REQUESTED

    def note_step_end(self) -> None:
        self._has_begun_step = False

    @property
    def have_changed_state(self) -> bool:
        return any(id(hook) in self._watcher.changing_hooks for hook in self._hooks)

    @property
    def are_between_steps(self) -> bool:
        """Whether the hooks have finished the last step, and changed nothing for the next."""
        has_acted = self._saves_state_midway or self._watcher.changes != self._changes_at_last_step
        return not (self._has_lost_work or (self._has_begun_step and has_acted))

    def _before_run(
        self, context: SessionRunContext
    ) -> tuple[dict[str, Any], dict[Any, Any], tf.compat.v1.RunOptions]:
        feeds: dict[Any, Any] = {}
        fetches = {}
        options = tf.compat.v1.RunOptions()
        for index, hook in enumerate(self._hooks):
            self._watcher.hook = hook
            request = hook.before_run(context)
            if request is None:
                continue
            self._watcher.note_request(request)
            if request.fetches is not None:
                fetches[str(index)] = request.fetches
            if request.feed_dict:
                self._check_feeds(request.feed_dict, feeds)
                feeds.update(request.feed_dict)
            if request.options:
                level = max(options.trace_level, request.options.trace_level)
                options.MergeFrom(request.options)
                options.trace_level = level
        return fetches, feeds, options

    def _check_feeds(self, new: dict[Any, Any], earlier: dict[Any, Any]) -> None:
        if both := set(new) & set(earlier):
            raise RuntimeError(f"Same tensor is fed by two hooks. Conflict(s): {list(both)}")
        self._watcher.note_feed()

    def _after_run(
        self,
        context: SessionRunContext,
        results: dict[str, Any],
        options: tf.compat.v1.RunOptions,
        metadata: tf.compat.v1.RunMetadata,
    ) -> None:
        """Calls each hook's `after_run`.

        If a hook that only watches raises, the others still run, so that the step can be saved.
        """
        first_error = None
        for index, hook in enumerate(self._hooks):
            self._watcher.hook = hook
            try:
                values = _train.SessionRunValues(results.get(str(index)), options, metadata)
                hook.after_run(context, values)
            except BaseException as error:
                first_error = first_error or error
                if not self._only_watches(hook):
                    self._has_lost_work = True
                    break
        if first_error is not None:
            raise first_error

    def _only_watches(self, hook: Hook) -> bool:
        """Whether the hook has changed nothing so far, and holds no variable or op to do so."""
        if isinstance(hook, RunHook) or id(hook) in self._watcher.changing_hooks:
            return False
        held = [
            item
            for value in vars(hook).values()
            for item in (value if isinstance(value, list | tuple) else [value])
        ]
        return not any(map(self._watcher.could_write, held))
