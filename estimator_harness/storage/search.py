"""A search's directory: search.json, and an ordinary run directory for each trial."""

import dataclasses
import json
import os
import shlex
from typing import Any

from estimator_harness.loop import state
from estimator_harness.storage import files, migrations
from estimator_harness.storage import record as states
from estimator_harness.storage.directory import OwnedDirectory, RunDirectory
from estimator_harness.storage.record import ModelRecord

FORMAT = "estimator-harness search"

# A draw's states, besides those of a run.
PRUNED = state.PRUNED
REJECTED = "rejected"


@dataclasses.dataclass
class Draw:
    """One draw of hyperparameters: a trial, unless the model has rejected it."""

    number: int | None
    # Both by the range's name. `drawn` is what Optuna drew, which is an index for a list.
    hyperparameters: dict[str, Any]
    drawn: dict[str, Any]
    threads: int | None
    state: str = states.RUNNING
    # The step and the metric at each validation where it could have been pruned.
    rungs: list[list[Any]] = dataclasses.field(default_factory=list)
    pruned_at: int | None = None
    step: int = 0
    # The metric at its best validation.
    score: float | None = None
    error: str | None = None

    def describe(self) -> str:
        return describe(self.hyperparameters) or "no range"


@dataclasses.dataclass
class SearchRecord:
    model: ModelRecord
    versions: dict[str, str]
    state: str = states.RUNNING
    error: str | None = None
    seconds: float = 0.0
    draws: list[Draw] = dataclasses.field(default_factory=list)
    # What `seed: null` drew in format 1, where config.yaml has that number too.
    drawn_seed: int | None = None

    @property
    def trials(self) -> list[Draw]:
        kept = (draw for draw in self.draws if draw.number is not None)
        return sorted(kept, key=lambda draw: draw.number or 0)

    @property
    def has_succeeded(self) -> bool:
        return any(draw.state in (states.COMPLETED, PRUNED) for draw in self.draws)

    @property
    def flag_line(self) -> str:
        """The model's own flags, as they are typed."""
        return shlex.join(word for words in self.model.flags.values() for word in words)

    def ranking(self, mode: str) -> list[Draw]:
        """Best first. One that ran to its end comes before any that was pruned."""
        order = (states.COMPLETED, PRUNED, states.RUNNING, states.FAILED)
        sign = 1 if mode == "min" else -1
        return sorted(self.trials, key=lambda d: (order.index(d.state), sign * (d.score or 0)))

    def best(self, mode: str) -> Draw | None:
        first = next(iter(self.ranking(mode)), None)
        eligible = [states.COMPLETED, *([PRUNED] if self.state == states.COMPLETED else [])]
        return first if first is not None and first.state in eligible else None


class SearchDirectory(OwnedDirectory):
    record_name = "search.json"
    kind = "search"
    _replaced = (record_name, "config.yaml", "seed.yaml", "best_config.yaml")
    _apart = ("trials",)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.best_config = self.path / "best_config.yaml"

    def write_best_config(self, text: str) -> None:
        files.write_text(self.best_config, text)

    def trial(self, number: int | None) -> RunDirectory:
        return RunDirectory(self.path / "trials" / str(number))

    def remove_trial(self, number: int | None) -> None:
        self.store.remove(self.trial(number).path)

    def remove_all_trials(self) -> None:
        self.store.remove(self.path / "trials")

    def _remove_leftovers(self) -> None:
        super()._remove_leftovers()
        for name in migrations.OBSOLETE_IN_A_SEARCH:
            files.remove(self.path / name)
        for path in self.path.glob("trials/*") if self.store.is_local else ():
            trial = RunDirectory(path)
            if not trial.is_in_use():  # One that was killed counts as failed, and is not resumed.
                trial._remove_leftovers()
                trial.clear_staging()

    def find_record(self) -> SearchRecord | None:
        def build(values: dict[str, Any], version: int) -> SearchRecord:
            draws = [Draw(**draw) for draw in values["draws"]]
            return SearchRecord(
                **{**values, "model": ModelRecord(**values["model"]), "draws": draws}
            )

        return states.read_versioned(self.store, self._record, FORMAT, build)

    def write_record(self, record: SearchRecord) -> None:
        states.write_versioned(self._record, FORMAT, record)
        self.flush()


def describe(hyperparameters: dict[str, Any]) -> str:
    return ", ".join(f"{name}={show_value(value)}" for name, value in hyperparameters.items())


def show_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    is_plain_text = isinstance(value, str) and value.isprintable() and value.strip()
    return value if is_plain_text else json.dumps(value, ensure_ascii=False)


def cause_in_short(error: str) -> str:
    """The first line of an error, past any traceback."""
    lines = error.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line and not line[0].isspace()), "")[:300]
