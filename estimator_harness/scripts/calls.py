"""A script's calls of Estimator, as the journal and the workers pass them around."""

import dataclasses
import math
import os
import pickle
from collections.abc import Callable
from typing import Any

from estimator_harness.compat.script_seams import Call


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainArguments:
    estimator: Any
    stock_train: Callable[..., Any]
    input_fn: Callable[..., Any]
    hooks: list[Any]
    listeners: list[Any]
    steps: float | None
    max_steps: float | None

    @classmethod
    def of(cls, call: Call) -> "TrainArguments":
        """Raises what stock raises for arguments that it refuses."""
        from estimator_harness.compat import estimators

        given = call.arguments
        lengths = [each for each in (given["steps"], given["max_steps"]) if each is not None]
        if len(lengths) > 1 or any(each <= 0 for each in lengths):
            call.run_as_stock()
        hooks, listeners = estimators.checked_callbacks(given["hooks"], given["saving_listeners"])
        return cls(
            estimator=call.estimator,
            stock_train=call.method,
            input_fn=given["input_fn"],
            hooks=hooks,
            listeners=listeners,
            steps=given["steps"],
            max_steps=given["max_steps"],
        )

    @property
    def stateful(self) -> list[Any]:
        """The script's objects that the call may change."""
        from estimator_harness.compat import estimators

        model_fn = estimators.given_model_fn(self.estimator)
        return [*self.hooks, *self.listeners, self.input_fn, self.estimator, model_fn]

    @property
    def signature(self) -> str:
        return f"train(steps={self.steps}, max_steps={self.max_steps})"

    def limit(self, first_step: int) -> int | None:
        """The global step at which the call ends."""
        last = self.max_steps if self.steps is None else first_step + self.steps
        return None if last is None or math.isinf(last) else math.ceil(last)


def stateful_of_evaluation(call: Call) -> list[Any]:
    call.arguments["hooks"] = list(call.arguments["hooks"] or ())
    return [*call.arguments["hooks"], call.arguments["input_fn"], call.estimator]


def signature_of(kind: str, call: Call) -> str:
    """Of an evaluation or an export: enough to notice that a script has taken another path."""
    given = call.arguments
    checkpoint = os.path.basename(os.fsdecode(given["checkpoint_path"] or ""))
    return f"{kind}(name={given.get('name')}, steps={given.get('steps')}, checkpoint={checkpoint})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainStart:
    """Where a call of `train` begins, which is the same at its first start and at a resume."""

    model_dir: str
    # The checkpoint that it began from, and that one's global step.
    prefix: str | None
    first_step: int
    # The state of `Randomness` at the call, and what the call's own seeds are derived from.
    random: bytes
    identity: tuple[int, ...]

    def with_paths(self, convert: Callable[[Any], Any]) -> "TrainStart":
        folder, prefix = convert(self.model_dir), convert(self.prefix)
        return dataclasses.replace(self, model_dir=folder, prefix=prefix)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """All that a call leaves behind in the script, so that it need not run again."""

    value: Any = None
    error: BaseException | None = None
    random: bytes
    # The changes to its hooks, listeners, input_fn, model_fn and Estimator.
    objects: dict[str, bytes] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Event:
    """One of rank 0's calls, as the other workers hear of it."""

    kind: str
    model_dir: str
    # None for a call of `train` that all workers are about to run.
    outcome: Outcome | None
    # The stand-ins for `checkpoint` files that the script was shown on its way to the call.
    views: dict[str, str]


def portable(error: BaseException) -> BaseException:
    """The error, or one with its text if it does not survive pickling."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
