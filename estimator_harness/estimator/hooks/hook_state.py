"""The state of hooks in a checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from estimator_harness.api.hooks import RunHook
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Hook, Session
from estimator_harness.storage.checkpoint_folder import CheckpointFolder

_FILE = "hooks.json"


class RunHookState:
    """Lets each `eh.RunHook` save and load its own state in the checkpoint."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = list({id(hook): hook for hook in hooks if isinstance(hook, RunHook)}.values())

    def overriding(self, method: Callable[..., None]) -> list[RunHook]:
        """The hooks that have their own version of a RunHook's method."""
        bound = ((hook, getattr(hook, method.__name__)) for hook in self.hooks)
        return [hook for hook, own in bound if getattr(own, "__func__", None) is not method]

    @property
    def sees_checkpoints(self) -> bool:
        """Whether any hook reads the checkpoint's folder, where it may expect the weights."""
        return bool(self.overriding(RunHook.on_checkpoint_end))

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        for hook in self.hooks:
            hook.on_checkpoint_end(folder.folder_for_hooks())

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        for hook in self.hooks:
            hook.on_checkpoint_load(folder.folder_of_hooks())


class StockHookState:
    """The timers and counters of stock hooks, and of the user's that have a stock timer.

    A timer may count steps by one of the hook's own counters, so the two are saved together.
    """

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks: dict[str, Hook] = {}
        for hook in hooks:
            is_known = stock_hooks.is_stock(hook) or stock_hooks.timers_of(hook)
            if is_known and not isinstance(hook, RunHook):
                kind = type(hook).__name__
                number = sum(type(other).__name__ == kind for other in self._hooks.values())
                self._hooks[f"{kind}:{number}"] = hook
        # Numbers that never change are settings, which an edited model may give other values.
        self._settings = {key: _numbers(hook) for key, hook in self._hooks.items()}

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        states = {}
        for key, hook in self._hooks.items():
            timers, settings = stock_hooks.timers_of(hook), self._settings[key]
            numbers = _numbers(hook).items()
            changed = {name: number for name, number in numbers if settings.get(name) != number}
            states[key] = {
                "timers": {name: stock_hooks.timer_state(timer) for name, timer in timers.items()},
                "numbers": changed,
            }
        if states:
            folder.write_json(_FILE, states)

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        states = folder.read_json(_FILE)
        for key in states.keys() & self._hooks.keys():
            hook, state = self._hooks[key], states[key]
            for name, timer in stock_hooks.timers_of(hook).items():
                stock_hooks.set_timer_state(timer, state["timers"].get(name))
            for name, (value, dtype) in state["numbers"].items():
                setattr(hook, name, np.dtype(dtype).type(value) if dtype else value)


def _numbers(hook: Hook) -> dict[str, tuple[Any, str | None]]:
    """Returns the hook's numeric attributes, each with its NumPy dtype if it has one."""
    return {
        name: (value.item(), value.dtype.name) if isinstance(value, np.generic) else (value, None)
        for name, value in vars(hook).items()
        if isinstance(value, int | float | np.integer | np.floating | np.bool_)
    }
