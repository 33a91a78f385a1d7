"""All that the search asks of Optuna: what to try next, and which trials to stop.

The study lives in memory. After a restart it is told the draws again, in their order.
"""

import math
import warnings
import zlib
from typing import Any

import optuna
from optuna import distributions, pruners, samplers
from optuna.trial import TrialState

from estimator_harness.config import ranges, seeds
from estimator_harness.config.schema import Config
from estimator_harness.storage import record as states
from estimator_harness.storage.search import PRUNED, Draw


class Sampler:
    def __init__(self, config: Config, draws: list[Draw]) -> None:
        self._search, self._seed = config.search, seeds.narrow(config.seed, "search")
        self._ranges = {
            value_range.name: value_range for value_range in ranges.find(config.hyperparameters)
        }
        self._distributions = {
            name: _distribution(value_range) for name, value_range in self._ranges.items()
        }
        self._first_rung = first_rung(config)
        self._is_grid = config.search.method == "grid"
        self._grid_size = ranges.grid_size(list(self._ranges.values())) if self._is_grid else None
        pruner: pruners.BasePruner = pruners.NopPruner()
        if self._first_rung:
            pruner = pruners.SuccessiveHalvingPruner(
                self._first_rung, self._search.reduction_factor
            )
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # It would announce the study.
        self._study = optuna.create_study(
            direction="minimize" if config.mode == "min" else "maximize",
            sampler=self._grid_sampler() if self._is_grid else samplers.RandomSampler(),
            pruner=pruner,
        )
        optuna.logging.set_verbosity(verbosity)
        self._trials: dict[int, optuna.Trial] = {}
        for draw in draws:
            self._replay(draw)

    @property
    def is_exhausted(self) -> bool:
        return self._grid_size is not None and len(self._trials) >= self._grid_size

    def draw(self, number: int, threads: int | None) -> Draw:
        if not self._is_grid:
            # Seeded for each draw, so that none depends on what this process has drawn before.
            seed = zlib.crc32(f"{self._seed} {len(self._trials)}".encode())
            self._study.sampler = _sampler(self._search.method, seed)
        trial = self._study.ask(self._distributions)
        values = ranges.values_of(self._ranges.values(), trial.params)
        draw = Draw(number, values, trial.params, threads)
        self._trials[id(draw)] = trial
        return draw

    def is_at_a_new_rung(self, draw: Draw, step: int) -> bool:
        last_step = draw.rungs[-1][0] if draw.rungs else 0
        return self._rungs_below(step) > self._rungs_below(last_step)

    def prunes(self, draw: Draw, step: int, value: float | None) -> bool:
        trial = self._trials[id(draw)]
        trial.report(math.nan if value is None else value, step)
        return trial.should_prune()

    def note_end(self, draw: Draw) -> None:
        # GridSampler needs no results, and would call `study.stop()` outside of Optuna's own loop.
        if self._is_grid:
            return
        trial = self._trials[id(draw)]
        if draw.state == states.COMPLETED:
            self._study.tell(trial, draw.score)
        else:
            self._study.tell(
                trial, None, TrialState.PRUNED if draw.state == PRUNED else TrialState.FAIL
            )

    def _rungs_below(self, step: int) -> int:
        count = 0
        while self._first_rung and self._first_rung * self._search.reduction_factor**count <= step:
            count += 1
        return count

    def _replay(self, draw: Draw) -> None:
        self._study.enqueue_trial(draw.drawn)
        self._trials[id(draw)] = self._study.ask(self._distributions)
        for step, value in draw.rungs:
            self.prunes(draw, step, value)  # The pruner records a rung only when it is asked.
        if draw.state != states.RUNNING:
            self.note_end(draw)

    def _grid_sampler(self) -> samplers.GridSampler:
        points = {
            name: range(value_range.grid_size)
            if value_range.values
            else value_range.points(value_range.grid_size)
            for name, value_range in self._ranges.items()
        }
        return samplers.GridSampler(points, self._seed)


def first_rung(config: Config) -> int | None:
    """The step from which trials may be stopped, or None if none will be."""
    if config.search.method != "asha" or not config.validate_every:
        return None
    return config.search.min_steps or config.validate_every


def _sampler(method: str, seed: int) -> samplers.BaseSampler:
    if method != "tpe":
        return samplers.RandomSampler(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # `constant_liar` steers a new trial away from the values of those that are still running.
        return samplers.TPESampler(seed=seed, constant_liar=True)


def _distribution(value_range: ranges.Range) -> Any:
    if value_range.type == ranges.CATEGORICAL:
        # Indices, since Optuna takes no list or mapping as a choice.
        return distributions.CategoricalDistribution(range(len(value_range.values)))
    if value_range.type == ranges.INT:
        return distributions.IntDistribution(int(value_range.min), int(value_range.max))
    return distributions.FloatDistribution(
        value_range.min, value_range.max, log=value_range.type == ranges.LOG
    )
