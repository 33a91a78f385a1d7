"""The private state of stock hooks."""

import os
import time
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator import early_stopping, training

from estimator_harness.compat.patches.patching import override, overriding
from estimator_harness.compat.tf_types import Hook

Timer = tf.compat.v1.train.SecondOrStepTimer


def is_stock(hook: Hook) -> bool:
    return type(hook).__module__.startswith(("tensorflow.", "tensorflow_estimator."))


def is_callback(value: Any) -> bool:
    """Whether it is one of the objects that Estimator calls while it trains, or a part of one."""
    train = tf.compat.v1.train
    kinds = train.SessionRunHook, train.CheckpointSaverListener, tf.estimator.Exporter, Timer
    return isinstance(value, (*kinds, training._TrainingExecutor._Evaluator))


def is_saver(hook: Hook) -> bool:
    return isinstance(hook, tf.compat.v1.train.CheckpointSaverHook)


def listeners_in(hooks: Collection[Hook]) -> list[Any]:
    return [listener for hook in filter(is_saver, hooks) for listener in hook._listeners]


def add_listeners(saver_hook: Hook, listeners: Collection[Any]) -> None:
    for listener in listeners:
        if listener not in saver_hook._listeners:
            saver_hook._listeners.append(listener)


def would_stop_after_save(hook: Hook, step_before: int) -> bool:
    """Asks an early-stopping hook again, if it has asked just before this step's evaluation.

    With stock Estimator the save, and so the evaluation, comes before a hook's `after_run`.
    """
    asked_at = hook._timer.last_triggered_step() if stops_on_predicate(hook) else None
    return asked_at is not None and asked_at >= step_before and bool(hook._should_stop_fn())


def timers_of(hook: Hook) -> dict[str, Any]:
    return {name: value for name, value in vars(hook).items() if isinstance(value, Timer)}


def has_clock_timer(hook: Hook) -> bool:
    return any(timer._every_secs is not None for timer in timers_of(hook).values())


def timer_state(timer: Any) -> list[float] | None:
    """The step at which it last fired, and the seconds since."""
    if timer._last_triggered_step is None:
        return None
    return [int(timer._last_triggered_step), time.time() - timer._last_triggered_time]


def set_timer_state(timer: Any, state: list[float] | None) -> None:
    timer.reset()
    if state is not None:
        step, seconds = state
        override(timer, _last_triggered_step=step, _last_triggered_time=time.time() - seconds)


def stops_on_predicate(hook: Hook) -> bool:
    kinds = early_stopping._StopOnPredicateHook, early_stopping._MultiWorkerEarlyStoppingHook
    return isinstance(hook, kinds)


def stops_on_metric(hook: Hook) -> bool:
    """Whether it is one of the `stop_if_*` hooks."""
    module = stops_on_predicate(hook) and getattr(hook._should_stop_fn, "__module__", None)
    return module == early_stopping.__name__


def stop_on_metric_hook(stock: Hook, eval_dir: str | None, ignored_steps: Collection[int]) -> Hook:
    """A `stop_if_*` hook like `stock` that reads the run's validations, and has no clock.

    Args:
        eval_dir: Replaces the folder that the hook took when it was made.
        ignored_steps: The steps that only a continued run has validated. The hook won't see them.
    """
    predicate, read_all = stock._should_stop_fn, early_stopping.read_eval_metrics
    folder = predicate.__closure__[predicate.__code__.co_freevars.index("eval_dir")]
    own_name = os.path.basename(os.path.normpath(folder.cell_contents))
    if eval_dir and own_name == os.path.basename(eval_dir):
        override(folder, cell_contents=eval_dir)

    def read(path: str) -> dict[int, Any]:
        return {step: row for step, row in read_all(path).items() if step not in ignored_steps}

    def should_stop() -> bool:
        with overriding(early_stopping, read_eval_metrics=read):
            return predicate()

    hook = early_stopping._StopOnPredicateHook(should_stop, None, stock._timer._every_steps or 1)
    if has_clock_timer(stock):
        override(hook, _timer=_NewEventsTimer(folder.cell_contents))
    return hook


class _NewEventsTimer:
    """Fires whenever a folder's events have changed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}

    def should_trigger_for_step(self, step: int) -> bool:
        entries = list(os.scandir(self._folder)) if os.path.isdir(self._folder) else []
        former, self._sizes = self._sizes, {file.name: file.stat().st_size for file in entries}
        return self._sizes != former

    def update_last_triggered_step(self, step: int) -> None:
        pass


def count_from(hook: Hook, first_step: int) -> None:
    """Fixes the last step of a `StopAtStepHook(num_steps)`, which would count anew on a restart."""
    if isinstance(hook, tf.compat.v1.train.StopAtStepHook) and hook._num_steps is not None:
        override(hook, _last_step=first_step + hook._num_steps)


def last_step(hook: Hook) -> int | None:
    return hook._last_step if type(hook) is tf.compat.v1.train.StopAtStepHook else None


def step_limit(hook: Hook) -> str | None:
    """The limit of a stock `StopAtStepHook`, written as its argument."""
    if not isinstance(hook, tf.compat.v1.train.StopAtStepHook):
        return None
    return f"num_steps={hook._num_steps}" if hook._num_steps else f"last_step={hook._last_step}"


def awaited_step(hook: Hook) -> int:
    """The global step that a hook waits for other processes to reach."""
    is_waiter = isinstance(hook, tf.compat.v1.train.GlobalStepWaiterHook)
    return hook._wait_until_step if is_waiter else 0
