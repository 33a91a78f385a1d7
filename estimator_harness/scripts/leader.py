"""Takes a managed script's calls on rank 0, the only worker that runs all of the script."""

import contextlib
import dataclasses
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator_harness.compat.patches.path_arguments import Use
from estimator_harness.compat.patches.script_calls import Call
from estimator_harness.compat.tf_types import Estimator
from estimator_harness.errors import Interrupted, NanLoss, RunError, StorageError
from estimator_harness.logs import logger
from estimator_harness.scripts import calls, ending
from estimator_harness.scripts.calls import Event, OtherCall, Outcome, TrainArguments, TrainStart
from estimator_harness.scripts.managed_dir import ManagedDir
from estimator_harness.scripts.process import Process, Restart
from estimator_harness.scripts.replay import file_watch
from estimator_harness.scripts.replay.journal import Entry
from estimator_harness.scripts.replay.readings import LeaderReadings
from estimator_harness.scripts.replay.resumption import Resumption
from estimator_harness.storage.scripts import model_dir as model_dirs
from estimator_harness.storage.scripts.model_dir import ModelDir
from estimator_harness.storage.scripts.portable_paths import as_location, in_working_copy, key_of

if TYPE_CHECKING:
    from estimator_harness.scripts.replay.identity import Identities
    from estimator_harness.scripts.replay.recorded_call import LeaderCall
    from estimator_harness.scripts.reuse.evaluator import Evaluator
    from estimator_harness.scripts.reuse.training import TrainingReuse

_END = object()


class Leader:
    def __init__(self, process: Process, restart: Restart) -> None:
        self._process = process
        self._resumption = Resumption(process, restart)
        self.watch = self._resumption.watch
        self._thread = threading.current_thread()
        self._is_in_call = self._was_interrupted = self._has_had_call = False
        # The model_dir that is being trained, if any. Its record has the loop's current step.
        self._training: ManagedDir | None = None
        # The events not yet sent to the other workers, and the views for the next event.
        self._events: list[Event] = []
        self._views: dict[str, str] = {}
        self._readings = LeaderReadings(self.watch, has_followers=process.collective.size > 1)

    def start(self) -> None:
        self._resumption.before_first_line()

    @functools.cached_property
    def _identities(self) -> "Identities":
        from estimator_harness.scripts.replay.identity import Identities

        return Identities(self.watch)

    @functools.cached_property
    def _evaluator(self) -> "Evaluator":
        from estimator_harness.scripts.reuse.evaluator import Evaluator

        return Evaluator(self._process)

    @functools.cached_property
    def _training_reuse(self) -> "TrainingReuse":
        from estimator_harness.scripts.reuse.training import TrainingReuse

        return TrainingReuse(self._process)

    def _begin(self, kind: str, call: Call) -> "LeaderCall":
        from estimator_harness.scripts.replay.recorded_call import LeaderCall

        return LeaderCall(self._process, kind, call, self.watch, self._identities)

    def train(self, call: Call) -> Any:
        if self._is_inner():
            logger.warning(
                "The script calls `train` from a hook or a thread. That call is not managed: it "
                "runs on one worker, and a resume repeats it."
            )
            return call.run_as_stock()
        self.check_estimator(call.estimator)
        arguments, resumption = TrainArguments.of(call), self._resumption
        with self._in_call():
            managed = resumption.dir(call.estimator.model_dir)
            resumption.open_format_1(managed, must_lock=True)
            resumption.before_train(managed)
            own = self._begin(calls.TRAIN, call)
            if arguments.max_steps is not None and arguments.max_steps <= self._step_in(managed):
                logger.info("Not training: %s has reached max_steps.", managed.model_dir.location)
                self._tell(calls.TRAIN, call, Outcome(random=self._process.randomness.dump()))
            elif outcome := self._replay(own, managed):
                self._take_over(own, outcome, managed)
            else:
                self._train(managed, call, arguments)
        return call.estimator

    def _step_in(self, managed: ManagedDir) -> int:
        """The global step that a call of `train` starts from, at this point of the script."""
        journal = self._resumption.journal
        if managed.format_1 and (entry := managed.format_1.upcoming_train()):
            return entry["start"]["first_step"]
        step = journal.replayed_step(str(managed.model_dir.path)) if journal else None
        return managed.latest()[1] if step is None else step

    def _replay(self, own: "LeaderCall", managed: ManagedDir | None) -> Outcome | None:
        """Returns the journal's outcome if this same call had finished before, or else None."""
        resumption, call = self._resumption, own.call
        if managed and managed.format_1 and (outcome := managed.format_1.replay(own.kind, call)):
            managed.resume()
            if own.kind == calls.TRAIN:
                self._tell(own.kind, call, outcome)
            return outcome
        journal = resumption.journal
        if journal is None or (entry := journal.upcoming) is None:
            return None
        difference = own.other_arguments(entry, resumption.same_folder(entry, own.folder))
        if own.kind == calls.TRAIN and managed and not difference and not managed.is_in_use:
            managed.lock()
            if managed.model_dir is not journal.home and resumption.was_trained_by_another(
                managed, journal
            ):
                difference = f"finds another checkpoint in {managed.model_dir.location} than"
        if not difference and entry.outcome is None:
            return None
        difference = difference or own.probe(entry)
        if difference and self.watch.is_before_first_call:
            resumption.step_aside()
        elif difference:
            resumption.diverge(difference, has_side_effects=own.has_side_effects())
        if difference:
            return None
        if own.kind == calls.TRAIN and managed:
            managed.resume()
            self._let_followers_come(own.call, Outcome(**entry.outcome or {}))
        if own.kind == calls.EXPORT and self.watch.rewind:
            base = in_working_copy(os.fsdecode(call.arguments["export_dir_base"]))
            self.watch.rewind.allow(os.path.realpath(base))
        self._readings.pass_call()
        return journal.pass_call()

    def _let_followers_come(self, call: Call, outcome: Outcome | None) -> None:
        """Waits while the followers run the script up to this call, on the current files."""
        process = self._process
        if outcome is not None and process.collective.size == 1:
            return
        self._tell(calls.TRAIN, call, outcome, is_waiting=True)
        process.paths.upload()
        process.turns.pass_on((process.config, self._events))
        self._events = []
        process.turns.wait(process.collective.size - 1)
        if outcome is not None:
            process.turns.take()

    def _take_over(self, own: "LeaderCall", outcome: Outcome, managed: ManagedDir | None) -> Any:
        try:
            return own.effects.take_over(outcome)
        finally:
            if managed:
                managed.note_unsaved(own.effects.unsaved)

    def _train(self, managed: ManagedDir, call: Call, arguments: TrainArguments) -> None:
        while True:
            own = self._begin(calls.TRAIN, call)
            first_random = self._process.randomness.dump()
            try:
                return self._run_train(managed, own, arguments)
            except OtherCall:
                self._process.turns.take()
                self._process.randomness.load(first_random)
                self._resumption.diverge(
                    str(own.difference), has_side_effects=own.has_side_effects()
                )

    def _run_train(self, managed: ManagedDir, own: "LeaderCall", arguments: TrainArguments) -> None:
        """Raises OtherCall if the input differs from that of the journal's unfinished call."""
        from estimator_harness.scripts import training
        from estimator_harness.scripts.replay.recorded_train import LeaderTrain

        process = self._process
        try:
            run = LeaderTrain(self._resumption, managed, own, arguments, self._readings.seal)
            self._let_followers_come(own.call, None)
            start: TrainStart = run.start.with_paths(as_location)
            process.collective.broadcast_object("start", (start, run.saved_step, run.token))
        except Exception as error:
            if process.collective.size > 1:
                process.exit(error)
            raise
        self._training = managed
        try:
            with process.handling_signals() as stop, own.watching_input():
                training.ScriptTraining(
                    process, arguments, run.start, run.saved_step, stop, run, self._training_reuse
                ).run()
        except OtherCall:
            raise
        except BaseException as error:
            self._fail(managed, error, run.end)
        finally:
            self._training = None
        self._tell("trained", own.call, run.end(None))
        process.turns.take()
        # The signal came after the last step.
        if stop.signal_number and process.collective.size == 1:
            self._stop(managed, Interrupted(stop.signal_number))

    def _fail(
        self, managed: ManagedDir, error: BaseException, end: Callable[[BaseException], Any]
    ) -> None:
        import tensorflow as tf

        managed.note_end(error)
        if self._process.collective.size > 1:  # The script may catch it, but the others are gone.
            self._process.exit(error)
        raised = error
        if isinstance(error, NanLoss):  # Scripts catch stock Estimator's error.
            logger.error("%s", error)
            raised = tf.compat.v1.train.NanLossDuringTrainingError()
        elif isinstance(error, Interrupted):
            raised = KeyboardInterrupt()
        with contextlib.suppress(OSError, StorageError):  # The error at hand matters more.
            end(raised)
        if isinstance(error, Interrupted):
            self._stop(managed, error)
        raise raised

    def _stop(self, managed: ManagedDir, interruption: Interrupted) -> None:
        """As with stock, Ctrl-C raises in the script, and other signals end it on the spot."""
        self._was_interrupted = True
        managed.note_end(interruption)
        logger.info("Stopped. Run the same command again to resume.")
        if interruption.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        self._process.exit(interruption)

    def evaluate(self, call: Call) -> Any:
        return self._other(calls.EVALUATE, call)

    def export(self, call: Call) -> Any:
        return self._other(calls.EXPORT, call)

    def _other(self, kind: str, call: Call) -> Any:
        from estimator_harness.scripts.replay.outcomes import CallEffects

        resumption, folder = self._resumption, call.estimator.model_dir
        if self._is_inner():
            effects = CallEffects(self._process, kind, call)
            return self._run_as_stock(effects, resumption.dirs.get(key_of(folder)))
        site = file_watch.current_site()
        with self._in_call():
            managed = resumption.dir(folder) if model_dirs.can_be_managed(folder) else None
            if managed:
                resumption.open_format_1(managed, must_lock=False)
                if self.watch.is_before_first_call:
                    resumption.before_early_call(folder, site)
            own = self._begin(kind, call)
            if outcome := self._replay(own, managed):
                self._tell(kind, call, outcome)
                return self._take_over(own, outcome, managed)
            self._look_again(folder)
            return self._record(self._begin(kind, call) if own.has_probed else own, managed)

    def _record(self, own: "LeaderCall", managed: ManagedDir | None) -> Any:
        journal, value, error = self._resumption.journal, None, None
        entry = Entry(kind=own.kind, folder=key_of(own.folder), identity={})

        def note_start() -> None:
            entry.results = self._readings.seal()
            if journal:
                entry.folder, entry.before = journal.name_of(own.folder), journal.mark_call_start()

        if not own.effects.has_input:
            note_start()
        try:
            with own.watching_input(note_start):
                value = self._run_as_stock(own.effects, managed)
        except Exception as raised:
            error = raised
        outcome, entry.identity = own.effects.outcome(value, error), own.final_identity()
        self._process.paths.upload()
        if journal and journal is self._resumption.journal:
            entry.folder = journal.name_of(own.folder)
            journal.add_call(entry, outcome)
            self._resumption.dir(str(journal.home.path)).note_unsaved(own.effects.unsaved)
        elif managed and self.watch.is_before_first_call:
            entry.outcome = dataclasses.asdict(outcome)
            self._resumption.early_calls.append(entry)
        self._tell(own.kind, own.call, outcome)
        if error is not None:
            raise error
        return in_working_copy(value)

    def _run_as_stock(self, effects: Any, managed: ManagedDir | None) -> Any:
        from estimator_harness.estimator.validation import validator

        call, is_evaluation = effects.call, effects.kind == calls.EVALUATE
        with contextlib.ExitStack() as stack:
            stack.enter_context(effects.as_stock(stack))
            if is_evaluation:
                stack.enter_context(self._evaluator.taking(call.estimator))
            values = call.run_as_stock()
        if is_evaluation and managed and values:
            name, record = call.arguments["name"], managed.record
            step = record.step if record and managed is self._training else values["global_step"]
            metrics = validator.recorded_metrics(values).items()
            managed.add_evaluation(int(step), {f"{name}/{k}" if name else k: v for k, v in metrics})
        return values

    def predict(self, call: Call) -> Iterator[Any]:
        if not self._is_inner():
            self._look_again(call.estimator.model_dir)
        return self._read_rows(calls.PREDICT, call)

    def read(self, call: Call) -> Any:
        """Handles `load_variable`, and other functions that only read a checkpoint."""
        if self._is_inner() or self._resumption.journal is None:
            return call.run_as_stock()
        (value,) = self._read_rows(calls.READ, call)
        return value

    def _read_rows(self, kind: str, call: Call) -> Iterator[Any]:
        """Yields the rows. A checkpoint that the model reads meanwhile does not count as a call."""
        journal = None if self._is_inner() else self._resumption.journal
        rows = self._readings.rows(lambda: self._begin(kind, call), journal)
        with contextlib.closing(rows):
            while True:
                with self._inside():
                    row = next(rows, _END)
                if row is _END:
                    return
                yield row

    def check_estimator(self, estimator: Estimator) -> None:
        from estimator_harness.scripts import refusals

        process = self._process
        is_alone = process.cluster is None and process.collective.size == 1
        if is_alone and estimator.config.cluster_spec and not process.request.own_tf_config:
            self._resumption.join_own_cluster()
        refusals.check(estimator, process.collective.size if process.cluster else 1)

    def _look_again(self, folder: str) -> None:
        self._process.paths.refresh_unless_locked(Path(key_of(folder)))

    def translate(self, url: str, use: Use) -> str:
        return self._process.paths.translate(url, use)

    def pointer(self, folder: str) -> str | None:
        key, overrides = key_of(folder), self._process.pointer_overrides
        if key in overrides or self._training or not model_dirs.can_be_managed(folder):
            return overrides.get(key)
        if not self._is_in_call:
            self._look_again(folder)
        if threading.current_thread() is not self._thread:
            return None
        old = self._resumption.open_format_1(self._resumption.dir(folder), must_lock=False)
        if view := old and old.view():
            self._views[as_location(key)] = as_location(view)
        return view or None

    def note_save(self, folder: str) -> None:
        if (journal := self._resumption.journal) and key_of(folder) in self._resumption.dirs:
            journal.home.journal.note_own_saver()

    def next_op_seeds(self) -> tuple[int, int]:
        return self._process.randomness.next_op_seeds()

    def finish(self, error: BaseException | None) -> tuple[RunError | None, list[ModelDir]]:
        """Returns an error if the script has left training undone, and the model_dirs to tidy."""
        exits_well = error is None or (isinstance(error, SystemExit) and error.code in (0, None))
        is_finished = exits_well and not self._was_interrupted
        if is_finished and not self._has_had_call:
            logger.warning(
                "The script has not trained or evaluated an Estimator, so --managed had no effect."
            )
        self._readings.seal()
        return ending.record(self._process, self._resumption, error, is_finished=is_finished)

    def _is_inner(self) -> bool:
        return self._is_in_call or threading.current_thread() is not self._thread

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        if self._is_inner():
            yield
            return
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = False

    @contextlib.contextmanager
    def _in_call(self) -> Iterator[None]:
        self._has_had_call = True
        with self._inside(), self.watch.acting_as(call=True):
            yield

    def _tell(
        self, kind: str, call: Call, outcome: Outcome | None, *, is_waiting: bool = False
    ) -> None:
        if self._process.collective.size > 1:
            event = Event(
                kind=kind,
                model_dir=as_location(call.estimator.model_dir),
                outcome=outcome,
                is_waiting=is_waiting,
                results=self._readings.take_served(),
                views=self._views,
            )
            self._events.append(event)
        self._views = {}
