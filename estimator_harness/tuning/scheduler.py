"""The search's loop: hands trials to free slots, answers their questions, and notes their ends."""

import dataclasses
import select
from typing import Any

from estimator_harness.cluster.launch import supervisor
from estimator_harness.errors import Interrupted, StorageError
from estimator_harness.logs import logger
from estimator_harness.signals import StopSignal
from estimator_harness.storage.search import Draw, SearchDirectory
from estimator_harness.trials.request import TrialRequest
from estimator_harness.tuning.display import Display
from estimator_harness.tuning.ledger import Ledger
from estimator_harness.tuning.sampler import first_rung
from estimator_harness.tuning.slot import Slot

_POLL_SECS = 0.05


@dataclasses.dataclass(kw_only=True)
class TrialScheduler:
    request: TrialRequest
    directory: SearchDirectory
    ledger: Ledger
    slots: list[Slot]
    stop: StopSignal
    display: Display
    _notes: set[str] = dataclasses.field(default_factory=set)

    def run(self) -> None:
        """After a signal, it waits for the trials to save, and raises Interrupted."""
        has_told_trials = False
        while True:
            if not self.stop.signal_number:
                self._fill_free_slots()
            busy = [slot for slot in self.slots if slot.draw]
            if not busy:
                break
            if self.stop.signal_number and not has_told_trials:
                has_told_trials = True
                for slot in busy:
                    slot.send(signal=self.stop.signal_number)
            for slot in select.select(busy, [], [], _POLL_SECS)[0]:
                self._hear(slot, slot.receive())
            self.display.refresh()
        if self.stop.signal_number:
            raise Interrupted(self.stop.signal_number)

    def _fill_free_slots(self) -> None:
        for slot in (candidate for candidate in self.slots if candidate.draw is None):
            draw = self.ledger.next_trial(slot.share.threads)
            if draw is None:
                return
            trial = dataclasses.replace(
                self.request,
                config=self.ledger.config_of(draw).replace(hosts=slot.share.hosts),
                directory=self.directory.trial(draw.number),
                can_be_pruned=bool(first_rung(self.request.config)),
            )
            slot.draw, slot.outcome = draw, None
            slot.send(trial=trial.to_json(), log=str(self.directory.log(f"trial-{draw.number}")))

    def _hear(self, slot: Slot, message: dict[str, Any]) -> None:
        slot.outcome = message.get("outcome", slot.outcome)
        self._tell_once(message.get("note"))
        assert slot.draw is not None
        if "question" in message:
            slot.send(verdict=self.ledger.stops(slot.draw, *message["question"]))
        if "exit_status" in message:
            draw, slot.draw = slot.draw, None
            how = supervisor.describe_exit(message["exit_status"])
            self._note_end(draw, slot.outcome or {"kind": "died", "text": f"Its process {how}."})

    def _note_end(self, draw: Draw, outcome: dict[str, Any]) -> None:
        for warning in outcome.get("warnings", ()):
            self._tell_once(f"Warning: {warning}")
        if outcome["kind"] == "interrupted":
            self.stop.signal_number = self.stop.signal_number or outcome["signal"]
        elif outcome["kind"] == "disk":
            raise StorageError(outcome["text"])
        elif outcome["kind"] == "invalid":
            self.ledger.reject(draw, outcome["text"])
        elif outcome["kind"] == "done":
            self.ledger.finish(draw)
            self.display.announce(draw)
        # A signal may have caused the failure, so such a trial is tried again on resume.
        elif not self.stop.signal_number:
            self.ledger.fail(draw, outcome["text"])
            self.display.announce(draw)

    def _tell_once(self, note: str | None) -> None:
        if note and note not in self._notes:
            self._notes.add(note)
            logger.info("%s", note)
