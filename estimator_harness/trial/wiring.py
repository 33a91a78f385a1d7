"""The harness's side of a context."""

import dataclasses
from pathlib import Path
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.distributed.collective import Collective
from estimator_harness.loop.sync import StopRequest


@dataclasses.dataclass
class Wiring:
    config: Config
    collective: Collective
    run_path: Path
    # The step that this process starts from.
    first_step: int = 0
    # The run's step limit, from the config or the TrainSpec, once both are known.
    max_steps: int | None = None
    stop_request: StopRequest = dataclasses.field(default_factory=StopRequest)
    has_wrapped_optimizer: bool = False
    # Turned off while every worker is to read a whole input.
    shards_input: bool = True
    # The `shard_dataset` of each call of `wrap_dataset`, since the list was last cleared.
    wrapped_datasets: list[bool] = dataclasses.field(default_factory=list)
    # For `check`: a validation ends after this many batches at the latest.
    batches_to_check: int | None = None
    # The checkpoints that the model has opened while it was built, now or at an earlier start.
    opened_checkpoints: dict[str, Any] = dataclasses.field(default_factory=dict)
    # What `configure_fit` has set, for a Keras trial.
    fit_shuffle: bool | None = None
    fit_validation_steps: int | None = None
