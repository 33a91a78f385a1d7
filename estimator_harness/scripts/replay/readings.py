"""Serves the rows of `predict` and of checkpoint reads from the journal, or records them there.

They get no entries of their own, since a script may read a few rows, train, and then read on.
"""

import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from estimator_harness.compat.patches import file_events
from estimator_harness.scripts.calls import Result
from estimator_harness.scripts.replay.file_watch import FileWatch
from estimator_harness.scripts.replay.journal import Journal

if TYPE_CHECKING:
    from estimator_harness.scripts.replay.recorded_call import LeaderCall
    from estimator_harness.scripts.replay.results import ResultWriter


class LeaderReadings:
    def __init__(self, watch: FileWatch, *, has_followers: bool) -> None:
        self._watch, self._has_followers = watch, has_followers
        # The results since the last call, and those whose rows the script may go on reading.
        self._results: list[ResultWriter] = []
        self._open_results: weakref.WeakSet[ResultWriter] = weakref.WeakSet()
        self._replayed_count = 0
        self._served: list[tuple[str, Result | None]] = []

    def rows(
        self, begin: Callable[[], "LeaderCall"], journal: Journal | None
    ) -> Generator[Any, None, None]:
        from estimator_harness.scripts.replay import results

        own, result = begin(), None
        if journal and (entry := journal.upcoming):
            records = entry.results[self._replayed_count : self._replayed_count + 1]
            self._replayed_count += 1
            with file_events.unobserved():
                result = results.read(journal, records[0]) if records else None
            if result and not own.is_same_reading(records[0]):
                own, result = begin(), None
        if journal and self._has_followers:
            self._served.append((own.kind, result))
        count = 0
        if result:
            for count, row in enumerate(results.rows_of(result, own.effects), 1):  # noqa: B007
                yield row
            if result.last:
                return
            own = begin()  # The script reads more rows than it did before.
        recording = None
        if journal and not journal.upcoming and not count:
            recording = results.ResultWriter(journal, self._watch, own.kind)
            self._results.append(recording)
            self._open_results.add(recording)
            journal.provisional = lambda: [
                v for writer in self._open_results for v in writer.contents
            ]
        yield from own.rows(recording, skipped=count)

    def pass_call(self) -> None:
        """Call it after each replayed call, since the next entry has its own list of results."""
        self._replayed_count = 0

    def seal(self) -> list[dict[str, Any]]:
        """Returns the records of the results since the last call."""
        sealed, self._results, self._replayed_count = self._results, [], 0
        for writer in sealed:
            writer.seal()
        return [writer.record for writer in sealed]

    def take_served(self) -> list[tuple[str, Result | None]]:
        """Returns and clears the results that the other workers must get at the same readings."""
        served, self._served = self._served, []
        return served
