"""A script's calls of Estimator, as the journal and the workers pass them around."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

from estimator_harness.compat.patches.script_calls import Call
from estimator_harness.compat.tf_types import Estimator, Hook
from estimator_harness.scripts.randomness import RandomState
from estimator_harness.storage.record import RunRecord

TRAIN, EVALUATE, EXPORT = "train", "evaluate", "export"
# These only read a checkpoint. READ stands for `load_variable` and similar functions.
PREDICT, READ = "predict", "read"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainArguments:
    estimator: Estimator
    stock_train: Callable[..., Any]
    input_fn: Callable[..., Any]
    hooks: list[Hook]
    listeners: list[Any]
    steps: float | None
    max_steps: float | None

    @classmethod
    def of(cls, call: Call) -> "TrainArguments":
        """Raises what stock raises for arguments that it refuses."""
        from estimator_harness.compat.private import estimators

        given = call.arguments
        lengths = [given[name] for name in ("steps", "max_steps") if given[name] is not None]
        if len(lengths) > 1 or any(length <= 0 for length in lengths):
            call.run_as_stock()
        hooks, listeners = estimators.checked_callbacks(given["hooks"], given["saving_listeners"])
        given.update(hooks=hooks, saving_listeners=listeners)
        return cls(
            estimator=call.estimator,
            stock_train=call.method,
            input_fn=given["input_fn"],
            hooks=hooks,
            listeners=listeners,
            steps=given["steps"],
            max_steps=given["max_steps"],
        )

    def limit(self, first_step: int) -> int | None:
        """The global step at which the call ends."""
        last = self.max_steps if self.steps is None else first_step + self.steps
        return None if last is None or math.isinf(last) else math.ceil(last)


def stateful_objects(call: Call) -> list[Any]:
    """The script's objects that the call may change."""
    from estimator_harness.compat.private import estimators

    given = call.arguments
    if "input_fn" not in given:
        return []
    given["hooks"] = list(given["hooks"] or ())  # It may be an iterator.
    callbacks = [*given["hooks"], *given.get("saving_listeners", ()), given["input_fn"]]
    return [*callbacks, call.estimator, estimators.given_model_fn(call.estimator)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainStart:
    """Where a call of `train` begins, which is the same at its first start and at a resume."""

    model_dir: str
    # The checkpoint that the call began from, and that checkpoint's global step.
    prefix: str | None
    first_step: int
    # The state of `Randomness` at the call, and what the call's own seeds are derived from.
    random: RandomState
    identity: tuple[int, ...]

    def with_paths(self, convert: Callable[[Any], Any]) -> "TrainStart":
        folder, prefix = convert(self.model_dir), convert(self.prefix)
        return dataclasses.replace(self, model_dir=folder, prefix=prefix)


class Chief(Protocol):
    """What rank 0 alone does in a call of `train`."""

    record: RunRecord
    may_repeat_steps: bool

    def accepts_input(self) -> bool: ...

    def mark_checkpoint(self) -> int | None: ...

    def publishing(self) -> contextlib.AbstractContextManager[None]: ...


class OtherCall(BaseException):
    """Raised on every worker when the input differs from that of the call being resumed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """A call's effects on the script, as JSON, so that the call need not run again."""

    random: RandomState
    # What it returned or raised, as `objects.encoding` writes it.
    value: Any = None
    error: Any = None
    # Changes to the script's objects after the input_fn returned. The input_fn's own changes are
    # not kept, since a replay or a follower calls the input_fn too.
    objects: list[Any] = dataclasses.field(default_factory=list)
    has_called_input_fn: bool = False
    # In place of `objects`, format 1 has the pickle of each changed value, by its path.
    pickles: dict[str, bytes] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """The recorded result of `predict` or a checkpoint read, which a replay returns instead."""

    # Its encoded rows, each as a line of JSON.
    rows: list[str]
    # The outcomes after the first row, and after the last row if the script read them all.
    first: Outcome
    last: Outcome | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """Tells the other workers of one of rank 0's calls."""

    kind: str
    model_dir: str
    # None for a call of `train` that all workers are about to run.
    outcome: Outcome | None
    # Whether rank 0 waits at this call until the others have come to it.
    is_waiting: bool = False
    # The results that rank 0 replayed before this call, with None where it read a checkpoint.
    results: list[tuple[str, Result | None]] = dataclasses.field(default_factory=list)
    # The files that rank 0 read in place of `checkpoint` files before this call, under format 1.
    views: dict[str, str] = dataclasses.field(default_factory=dict)
