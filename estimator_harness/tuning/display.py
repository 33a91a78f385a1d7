"""A search on the screen: a live table on a terminal, and a line for each trial anywhere else."""

import contextlib
import os
import sys
import time

from tqdm import tqdm

from estimator_harness.config.schema import Config
from estimator_harness.logs import logger
from estimator_harness.storage import record as states
from estimator_harness.storage.search import Draw, SearchDirectory, SearchRecord, cause_in_short
from estimator_harness.storage.status import trial_statuses

_REFRESH_SECS = 0.5
_ROWS_AROUND_THE_TABLE = 6


class Display:
    def __init__(self, directory: SearchDirectory, record: SearchRecord, config: Config) -> None:
        self._directory = directory
        self._record = record
        self._config = config
        self._refreshed_at = 0.0
        self._is_live = sys.stderr.isatty()
        # Each line of the table is a bar with only text, so that log lines pass above it.
        self._lines: list[tqdm] = []

    def announce(self, draw: Draw) -> None:
        if draw.error:
            logger.info(
                "Trial %s failed (%s): %s", draw.number, draw.describe(), cause_in_short(draw.error)
            )
        elif not self._is_live:
            result = f"{draw.state} at step {draw.step}, {self._config.metric}={draw.score:.5g}"
            logger.info("Trial %s %s (%s)", draw.number, result, draw.describe())

    def refresh(self) -> None:
        if self._is_live and time.monotonic() > self._refreshed_at + _REFRESH_SECS:
            self._refreshed_at = time.monotonic()
            with contextlib.suppress(OSError):  # A closed terminal must not end the search.
                self._show(self._table(os.get_terminal_size(sys.stderr.fileno()).lines))

    def _table(self, height: int) -> list[str]:
        trials = trial_statuses(self._directory, self._record, self._config, is_running=True)
        ended = sum(trial["state"] != states.RUNNING for trial in trials)
        draws = {draw.number: draw for draw in self._record.trials}
        trials.sort(key=lambda trial: trial["state"] != states.RUNNING)  # Then the best first.
        rows = [["trial", "state", "step", self._config.metric, "hyperparameters"]]
        for trial in trials[: max(1, height - _ROWS_AROUND_THE_TABLE)]:
            score = "" if trial["score"] is None else f"{trial['score']:.5g}"
            number, state, step = trial["number"], trial["state"], trial["step"]
            rows.append([str(number), state, str(step), score, draws[number].describe()])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return [*lines, f"{ended} of {self._config.search.max_trials} trials ended"]

    def _show(self, texts: list[str]) -> None:
        while len(self._lines) < len(texts):
            self._lines.append(tqdm(bar_format="{desc}", dynamic_ncols=True, leave=False))
        while len(self._lines) > len(texts):
            self._lines.pop().close()
        for line, text in zip(self._lines, texts, strict=True):
            line.set_description_str(text)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            while self._lines:
                self._lines.pop().close()
