"""A search on the screen: a live table on a terminal, and a line for each trial anywhere else."""

import contextlib
import sys
import time

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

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
        self._live = None
        if sys.stderr.isatty():
            console = Console(file=sys.stderr)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
            console.show_cursor()  # A second Ctrl-C would leave it hidden.

    def announce(self, draw: Draw) -> None:
        if draw.error:
            logger.info(
                "Trial %s failed (%s): %s", draw.number, draw.describe(), cause_in_short(draw.error)
            )
        elif self._live is None:
            result = f"{draw.state} at step {draw.step}, {self._config.metric}={draw.score:.5g}"
            logger.info("Trial %s %s (%s)", draw.number, result, draw.describe())

    def refresh(self) -> None:
        if self._live is not None and time.monotonic() > self._refreshed_at + _REFRESH_SECS:
            self._refreshed_at = time.monotonic()
            with contextlib.suppress(OSError):  # A closed terminal must not end the search.
                self._live.update(self._table(self._live.console.height), refresh=True)

    def _table(self, height: int) -> Table:
        trials = trial_statuses(self._directory, self._record, self._config, is_running=True)
        ended = sum(each["state"] != states.RUNNING for each in trials)
        table = Table(box=None, caption=f"{ended} of {self._config.search.max_trials} trials ended")
        for title in ("trial", "state", "step", self._config.metric):
            table.add_column(Text(title), no_wrap=True, min_width=len(title))
        table.add_column("hyperparameters", overflow="ellipsis")
        draws = {draw.number: draw for draw in self._record.trials}
        trials.sort(key=lambda each: each["state"] != states.RUNNING)  # Then the best first.
        for each in trials[: max(1, height - _ROWS_AROUND_THE_TABLE)]:
            score = "" if each["score"] is None else f"{each['score']:.5g}"
            cells = each["number"], each["state"], each["step"], score
            described = Text(draws[each["number"]].describe(), no_wrap=True)
            table.add_row(*(Text(str(cell)) for cell in cells), described)
        return table

    def close(self) -> None:
        if self._live is not None:
            with contextlib.suppress(OSError):
                self._live.stop()
