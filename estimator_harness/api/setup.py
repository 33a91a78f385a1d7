"""The harness's side of a trial's context."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator_harness.cluster.collective import Collective
from estimator_harness.config import seeds
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.loop.sync import StopRequest


@dataclasses.dataclass
class TrialCalls:
    """What a trial has told its context."""

    has_wrapped_optimizer: bool = False
    # Outside any input_fn.
    has_wrapped_dataset: bool = False
    # The arguments of `configure_fit`.
    fit_shuffle: bool | None = None
    fit_validation_steps: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialSetup:
    """What is settled before a trial is built."""

    config: Config
    collective: Collective
    run_path: Path
    # Its URL, if `run_path` is the working copy of a run in a bucket.
    run_location: str | None = None
    # The step that this process starts from.
    first_step: int
    # The checkpoints that the model has opened while it was built, now or at an earlier start.
    opened_checkpoints: dict[str, Any]
    # If it is not None, the context adds each key of `data` that the model looks up.
    read_data_keys: set[Any] | None = None
    stop_request: StopRequest = dataclasses.field(default_factory=StopRequest)
    calls: TrialCalls = dataclasses.field(default_factory=TrialCalls)

    @property
    def trial_seed(self) -> int:
        """The seed that the model's code gets, which suits `np.random.seed`."""
        if self.config.seed == seeds.UNKNOWN:
            raise UsageError(
                "The model asks for its seed, but the run's seed.yaml is missing, damaged or "
                "readable by its owner alone. Run this as that user, or restore the file."
            )
        return seeds.narrow(self.config.seed, "trial")


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputCall:
    """One call of an input_fn."""

    # False where every worker is to read the whole input.
    is_sharded: bool = True
    # Whether, if it calls `wrap_dataset`, the workers then take turns at the batches that it gives.
    deals_batches: bool = False
    # Whether a Dataset that it returns will be repeated.
    is_repeated: bool = False
    # What a distribution strategy tells the input_fn.
    input_context: Any = None
    # The `shard_dataset` of each `wrap_dataset` in it.
    wrap_calls: list[bool] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _input_call.set(self)
        try:
            yield
        finally:
            _input_call.reset(token)


_input_call: contextvars.ContextVar[InputCall | None] = contextvars.ContextVar(
    "input_call", default=None
)


def active_input_call() -> InputCall | None:
    return _input_call.get()
