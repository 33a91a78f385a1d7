"""A search's decisions. Each is on the disk before anyone acts on it."""

import itertools
import math
import time

from estimator_harness.config import ranges, text
from estimator_harness.config.schema import Config, Search
from estimator_harness.errors import RunError, UsageError
from estimator_harness.logs import logger
from estimator_harness.storage import record as states
from estimator_harness.storage.search import (
    PRUNED,
    REJECTED,
    Draw,
    SearchDirectory,
    SearchRecord,
    show_value,
)
from estimator_harness.storage.status import read_status
from estimator_harness.tuning.sampler import Sampler

# If this many trials fail before any succeeds, their hyperparameters are probably not the cause.
FIRST_FAILURES = 3
MAX_REJECTIONS_IN_A_ROW = 100


class Ledger:
    def __init__(self, directory: SearchDirectory, config: Config, record: SearchRecord) -> None:
        self.record = record
        self._directory = directory
        self._config = config
        self._sampler = Sampler(config, record.draws)
        self._to_resume = [trial for trial in record.trials if trial.state == states.RUNNING]
        self._saved_at = time.monotonic()
        self._earlier_draws = len(record.draws)

    @property
    def has_trials_left(self) -> bool:
        return bool(self._to_resume) or self._may_draw()

    def next_trial(self, threads: int | None) -> Draw | None:
        if self._to_resume:
            return self._to_resume.pop(0)
        while self._may_draw():
            taken = {trial.number for trial in self.record.trials}
            number = next(candidate for candidate in itertools.count() if candidate not in taken)
            # Removes what a rejected draw has left under this number.
            self._directory.remove_trial(number)
            draw = self._sampler.draw(number, threads)
            self.record.draws.append(draw)
            try:
                self.config_of(draw)
            except UsageError as error:  # Such as a batch size that the workers can't share.
                self.reject(draw, str(error))
                continue
            self.save()
            return draw
        return None

    def config_of(self, draw: Draw) -> Config:
        # Recomputed, since JSON has turned the keys in `draw.hyperparameters` into strings.
        values = ranges.values_of(ranges.find(self._config.hyperparameters), draw.drawn)
        pinned = ranges.pin(self._config.hyperparameters, values)
        return self._config.replace(hyperparameters=pinned, threads=draw.threads, search=Search())

    def stops(self, draw: Draw, step: int, value: float) -> bool:
        """Whether to prune a trial. A resumed trial that asks again gets the same answer."""
        if draw.pruned_at is None and self._sampler.is_at_a_new_rung(draw, step):
            finite = value if math.isfinite(value) else None
            draw.rungs.append([step, finite])
            draw.pruned_at = step if self._sampler.prunes(draw, step, finite) else None
            self.save()
        return draw.pruned_at is not None and step >= draw.pruned_at

    def finish(self, draw: Draw) -> None:
        run, metric = read_status(self._directory.trial(draw.number)), self._config.metric
        draw.step = run.step
        if run.best_step is None or not math.isfinite(run.metrics[metric]):
            self.fail(draw, f"It diverged: its {metric} at step {run.step} is not a finite number.")
        else:
            draw.score = run.best_metrics[metric]
            self._end(draw, states.COMPLETED if draw.pruned_at is None else PRUNED)

    def fail(self, draw: Draw, cause: str) -> None:
        draw.error = cause
        if run := self._directory.trial(draw.number).find_record():
            draw.step = run.step
        self._end(draw, states.FAILED)

    def reject(self, draw: Draw, cause: str) -> None:
        logger.info("Rejected %s: %s", draw.describe(), cause)
        number, draw.number, draw.error = draw.number, None, cause
        self._end(draw, REJECTED)
        self._directory.remove_trial(number)

    def _end(self, draw: Draw, state: str) -> None:
        draw.state = state
        self._sampler.note_end(draw)
        self.save()

    def conclude(self) -> None:
        """Completes the search, or raises if it has failed. Call it after the last trial."""
        trials = self.record.trials
        if self._is_always_rejected() or not trials:
            raise UsageError(
                f"The model has rejected the last {self._rejections()} draws of hyperparameters. "
                f"Narrow the ranges, in a new search if this one has trials. "
                f"The last cause was: {self.record.draws[-1].error}"
            )
        if not self.record.has_succeeded:
            raise RunError(
                f"The first {len(trials)} trials all failed, so the search has stopped. Fix the "
                "cause, and run it again. If their values are the cause, narrow the ranges or have "
                f"the model raise eh.InvalidHP. Trial {trials[0].number} ({trials[0].describe()}):"
                f"\n{trials[0].error}"
            )
        self.record.state = states.COMPLETED
        self.save()

    def save(self) -> None:
        now = time.monotonic()
        self.record.seconds += now - self._saved_at
        self._saved_at = now
        if best := self.record.best(self._config.mode):
            values = self.config_of(best).to_public_mapping()
            del values["search"]
            flags = self.record.flag_line
            heading = f"# Give `train` these flags too: {show_value(flags)}\n" if flags else ""
            self._directory.write_best_config(heading + text.dump(values))
        self._directory.write_record(self.record)

    def _may_draw(self) -> bool:
        trials = self.record.trials
        failures = sum(trial.state == states.FAILED for trial in trials[:FIRST_FAILURES])
        is_hopeless = failures == FIRST_FAILURES and not self.record.has_succeeded
        is_full = len(trials) >= self._config.search.max_trials or self._sampler.is_exhausted
        return not (is_hopeless or is_full or self._is_always_rejected())

    def _rejections(self) -> int:
        """Counts the latest consecutive rejections in this process, so that a rerun tries again."""
        draws = reversed(self.record.draws[self._earlier_draws :])
        latest = itertools.takewhile(lambda draw: draw.state == REJECTED, draws)
        return len(list(latest))

    def _is_always_rejected(self) -> bool:
        is_grid = self._config.search.method == "grid"  # A grid ends by itself.
        return not is_grid and self._rejections() >= MAX_REJECTIONS_IN_A_ROW
