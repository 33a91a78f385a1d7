"""One call on rank 0: what it is, whether it is the one in the journal, and what it reads."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from estimator_harness.compat.patches import file_events
from estimator_harness.compat.patches.script_calls import Call
from estimator_harness.objects.state import ObjectState
from estimator_harness.scripts import calls
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.replay.file_watch import FileWatch
from estimator_harness.scripts.replay.identity import CallIdentity, Identities
from estimator_harness.scripts.replay.journal import Entry
from estimator_harness.scripts.replay.outcomes import CallEffects
from estimator_harness.scripts.replay.results import ResultWriter


class LeaderCall:
    def __init__(
        self, process: Process, kind: str, call: Call, watch: FileWatch, identities: Identities
    ) -> None:
        self.kind, self.call, self.effects = kind, call, CallEffects(process, kind, call)
        self.process, self._watch, self._identities = process, watch, identities
        self.identity = identities.of(kind, call)
        # How its input differs from that of the journal's entry, once the two have been compared.
        self.difference: str | None = None
        self.has_probed = self._calls_python = False
        self._seen_count = 0
        self._objects_before: ObjectState | None = None

    @property
    def folder(self) -> str:
        return os.fspath(self.call.estimator.model_dir)

    def other_arguments(self, entry: Entry, is_same_folder: bool) -> str | None:
        difference = self.identity.other_arguments(CallIdentity(**entry.identity))
        if difference or is_same_folder:
            return difference
        return f"calls {self.identity.call} on another model_dir than"

    def expect(self) -> None:
        """Notes the script's objects before the input_fn is compared, for `has_side_effects`."""
        self._objects_before = self.effects.object_state()

    def has_side_effects(self) -> bool:
        """Whether calling the input_fn a second time would give another result."""
        return self._objects_before is not None and self._objects_before.has_changed()

    def probe(self, entry: Entry) -> str | None:
        """Calls the input_fn of a call that had finished, and returns how its input differs."""
        if not (entry.outcome or {}).get("has_called_input_fn"):
            return None
        randomness = self.process.randomness
        first_random = randomness.dump()
        if entry.start:
            randomness.load(entry.start["random"])
        self.expect()
        self.has_probed = True
        self.effects.probe(self._noting_identity)
        if self.compare_input(entry.identity):
            randomness.load(first_random)
        return self.difference

    def compare_input(self, recorded: dict[str, Any]) -> str | None:
        former = CallIdentity(**recorded)
        with self._watch.acting_as(call=True):
            self._identities.add_names(self.identity, self.call, former.opened)
        self.difference = self.identity.other_input(former)
        return self.difference

    def is_same_reading(self, record: dict[str, Any]) -> bool:
        """Whether a `predict` or a checkpoint read has the recorded arguments and input.

        Everything else in its result comes from the checkpoint.
        """
        first = record["first"]
        entry = Entry(kind=record["kind"], folder="", identity=record["identity"], outcome=first)
        return not (self.other_arguments(entry, True) or self.probe(entry))

    def watching_input(
        self, then: Callable[[], None] = lambda: None
    ) -> contextlib.AbstractContextManager[None]:
        """`then` is called once the input_fn has returned or raised."""

        def around(build: Callable[[], Any]) -> Any:
            try:
                return self._noting_identity(build)
            finally:
                then()

        return self.effects.watching_input(around)

    def _noting_identity(self, build: Callable[[], Any]) -> Any:
        result = None
        try:
            with self._watch.as_input_fn():
                result = build()
        except Exception as error:
            result = error
            raise
        finally:
            with self._watch.acting_as(call=True):
                self._calls_python = self._identities.add_input(self.identity, self.call, result)
            self._watch.opened.clear()
        return result

    def note_opened_files(self) -> bool:
        """Returns whether the input's Python has opened a file that it had not opened before."""
        seen = dict(self._watch.opened) if self._calls_python else {}
        if len(seen) == self._seen_count:
            return False
        self._seen_count = len(seen)
        with file_events.unobserved():
            return self._identities.add_opened(self.identity, self.call, seen)

    def final_identity(self) -> dict[str, Any]:
        self.note_opened_files()
        return dataclasses.asdict(self.identity)

    def rows(self, recording: ResultWriter | None, *, skipped: int) -> Iterator[Any]:
        """Runs `predict`, or a function that reads a checkpoint, whose value is its one row."""
        with contextlib.ExitStack() as cleanup:
            try:
                rows, first = self._first_row(recording, cleanup)
                # Hooks may have any side effect.
                if recording and self.call.arguments.get("hooks"):
                    recording.give_up()
                for row in itertools.islice(itertools.chain(first, rows), skipped, None):
                    if recording:
                        recording.add(row)
                    yield row
                if recording:
                    recording.note_outcome("last", self.effects)
            except Exception:
                if recording:
                    recording.give_up()
                raise
            finally:
                if recording and self.effects.has_input:
                    recording.record["identity"] = self.final_identity()

    def _first_row(
        self, recording: ResultWriter | None, cleanup: contextlib.ExitStack
    ) -> tuple[Iterator[Any], list[Any]]:
        """Stock builds its graph and restores the checkpoint when it is asked for this row."""
        with contextlib.ExitStack() as stack:
            if recording:
                stack.enter_context(self.watching_input())
                stack.enter_context(recording.opening_the_checkpoint())
            if self.kind == calls.READ:
                rows = iter([self.call.run_as_stock()])
            else:
                stack.enter_context(self.effects.as_stock(cleanup))
                rows = cleanup.enter_context(contextlib.closing(self.call.run_as_stock()))
            first = list(itertools.islice(rows, 1))
        if recording:
            recording.record["identity"] = dataclasses.asdict(self.identity)
            recording.note_outcome("first", self.effects)
        return rows, first
