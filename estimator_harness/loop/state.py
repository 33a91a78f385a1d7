"""How far a run has come. The same on every worker, and saved in every checkpoint."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

from estimator_harness.config.schema import Config

# Why a run ended.
MAX_STEPS = "max_steps"
EARLY_STOPPING = "early_stopping"
STOP_REQUESTED = "stop_requested"
INPUT_ENDED = "input_ended"
PRUNED = "pruned"

# What a step means, where it is not one global batch that the workers share out.
# Each task reads its own input, and a step is that of one worker on the joined batches.
JOINED_BATCHES = "joined_batches"
# Each replica computes gradients on a batch of its own, and a strategy combines them.
REPLICAS = "replicas"
# Each task is one replica, and a SyncReplicasOptimizer combines their gradients.
SYNC_REPLICAS = "sync_replicas"


@dataclasses.dataclass
class Validation:
    step: int
    metrics: dict[str, Any]


@dataclasses.dataclass
class TrainProgress:
    """A managed script's call of `train`: where it ends, and its last stock save."""

    # The global step at which `steps` or `max_steps` ends it.
    limit: int | None = None
    # Where stock Estimator would last have saved, as a step of the loop and as a global step.
    stock_step: int | None = None
    stock_global_step: int | None = None
    # Whether the saving listeners have yet to hear of that save.
    after_save_is_due: bool = False
    # What they left behind when they did, since that was after the checkpoint's files.
    python_state: str | None = None
    # The mark of the script's files to which a resume from this checkpoint takes them back.
    files_mark: int | None = None


def _of_this_process(default: Any) -> Any:
    """A field that no checkpoint holds."""
    return dataclasses.field(default=default, compare=False, metadata={"is_saved": False})


@dataclasses.dataclass
class RunState:
    step: int = 0
    # Where the input began, which is past 0 if the weights came from a model_dir.
    first_step: int = 0
    # The training losses since the last report.
    loss_sum: float = 0.0
    loss_count: int = 0
    last_validation: Validation | None = None
    # The best validations, best first: as many as `keep_best`, and at least one.
    best: list[Validation] = dataclasses.field(default_factory=list)
    # What each BestExporter has chosen so far, by its name.
    chosen_for_export: dict[str, Validation] = dataclasses.field(default_factory=dict)
    # Early stopping: the score to beat, and how many validations in a row have failed to.
    score_to_beat: float | None = None
    stale_validations: int = 0
    stop_reason: str | None = None
    # The step limit under which the run ended; only a higher one continues it.
    stop_limit: int | None = None
    # The step of each export's last call, and of its last call as the final export.
    exported: dict[str, int] = dataclasses.field(default_factory=dict)
    exported_at_end: dict[str, int] = dataclasses.field(default_factory=dict)
    call: TrainProgress | None = None
    # The steps that were saved only because of a signal or a failure.
    interim_steps: list[int] = dataclasses.field(default_factory=list, compare=False)
    # The steps that `keep_every_hours` keeps.
    hourly_steps: list[int] = dataclasses.field(default_factory=list)

    # One of the three meanings above, and the numbers of tasks and of replicas in each.
    distribution: str | None = None
    replicas: list[int] = dataclasses.field(default_factory=list)
    # The version of the native kernels that the steps use, or 0 for TensorFlow's own.
    kernels: int = 0

    signal_number: int | None = _of_this_process(None)
    checkpoint_is_old: bool = _of_this_process(False)
    checkpoint_is_written: bool = _of_this_process(True)
    last_loss: float | None = _of_this_process(None)
    # The step of the last save, and the state at that time as JSON.
    saved_step: int | None = _of_this_process(None)
    _saved_json: str | None = _of_this_process(None)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "RunState":
        last, chosen = values["last_validation"], values["chosen_for_export"]
        nested = {
            "call": values["call"] and TrainProgress(**values["call"]),
            "last_validation": last and Validation(**last),
            "best": [Validation(**fields) for fields in values["best"]],
            "chosen_for_export": {name: Validation(**fields) for name, fields in chosen.items()},
        }
        state = cls(**{**values, **nested})
        state.mark_saved()
        return state

    def to_json(self) -> dict[str, Any]:
        values, fields = dataclasses.asdict(self), dataclasses.fields(self)
        return {f.name: values[f.name] for f in fields if f.metadata.get("is_saved", True)}

    @property
    def step_increment(self) -> int:
        """By how much an update advances `step`. A script goes by its own global step instead."""
        return self.replicas[0] if self.distribution == JOINED_BATCHES and self.call is None else 1

    @property
    def is_validated(self) -> bool:
        return self.last_validation is not None and self.last_validation.step == self.step

    @property
    def is_over(self) -> bool:
        """Whether this process runs no more steps."""
        return bool(self.stop_reason or self.signal_number)

    @property
    def has_unsaved_changes(self) -> bool:
        return self._saved_json != json.dumps(self.to_json())  # As text, NaN equals itself.

    def mark_saved(self) -> None:
        self.saved_step, self._saved_json = self.step, json.dumps(self.to_json())

    def advance(self, step: int, losses: Sequence[float]) -> None:
        self.step = step
        # One by one, so that the sum doesn't depend on when the workers sync.
        for loss in losses:
            self.last_loss = loss
            if not math.isnan(loss):  # Which marks a step that was skipped.
                self.loss_sum += loss
                self.loss_count += 1

    def stop(self, reason: str, max_steps: int | None) -> None:
        if self.stop_reason is None:
            self.stop_reason, self.stop_limit = reason, max_steps

    def record_validation(self, metrics: dict[str, Any], config: Config) -> None:
        self.last_validation = Validation(self.step, metrics)
        score = _score(self.last_validation, config)
        if score is not None:
            # A stable sort: of equal scores, the earlier stays best.
            ranked = sorted(
                [*self.best, self.last_validation], key=lambda other: _score(other, config) or 0.0
            )
            self.best = ranked[: max(config.keep_best, 1)]
        # A last step off the cadence is left out, so that a continued run stops where one that
        # went straight through would have.
        if config.validate_every and self.step % config.validate_every < self.step_increment:
            margin = config.early_stopping.min_delta
            if score is not None and (
                self.score_to_beat is None or score < self.score_to_beat - margin
            ):
                self.score_to_beat, self.stale_validations = score, 0
            else:
                self.stale_validations += 1

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.stale_validations >= patience

    def steps_to_keep(self, config: Config) -> set[int]:
        """The steps whose checkpoints stay, however old they are."""
        kept = (*self.best[: config.keep_best], *self.chosen_for_export.values())
        return {validation.step for validation in kept}

    def has_more_to_do(self, config: Config, max_steps: int | None) -> bool:
        """Whether a run that has ended would continue under this config and step limit."""
        is_at_limit = max_steps is not None and self.step >= max_steps
        if is_at_limit or self.is_out_of_patience(config.early_stopping.patience):
            return False
        if self.stop_reason in (STOP_REQUESTED, INPUT_ENDED):
            return max_steps is not None and max_steps > (self.stop_limit or self.step)
        return True


def _score(validation: Validation, config: Config) -> float | None:
    """The chosen metric with lower as better, or None if it is not a finite number."""
    value = validation.metrics.get(config.metric)
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return value if config.mode == "min" else -value
