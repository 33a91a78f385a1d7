"""Takes a managed script's calls on rank 0, the only worker that runs all of the script."""

import contextlib
import copy
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from estimator_harness.compat.path_seams import Use
from estimator_harness.compat.script_seams import Call
from estimator_harness.errors import Interrupted, NanLoss
from estimator_harness.logs import logger
from estimator_harness.scripts import calls
from estimator_harness.scripts.calls import Event, Outcome, TrainArguments
from estimator_harness.scripts.managed_dir import ManagedDir
from estimator_harness.scripts.portable_paths import as_location, in_working_copy
from estimator_harness.scripts.process import Process, key_of
from estimator_harness.storage import model_dir as model_dirs
from estimator_harness.storage.bucket import writer
from estimator_harness.storage.model_dir import ModelDir


class Leader:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._dirs: dict[str, ManagedDir] = {}
        self._thread = threading.current_thread()
        self._is_in_call = self._was_interrupted = self._has_had_call = False
        # Whose record has the step that the loop is at, during a call of `train`.
        self._training: ManagedDir | None = None
        # What the other workers have yet to hear, and the views shown since the last event.
        self._events: list[Event] = []
        self._views: dict[str, str] = {}

    def train(self, call: Call) -> Any:
        from estimator_harness.scripts.object_state import ObjectState

        if self._is_inner():
            logger.warning(
                "The script calls `train` from a hook or a thread. That call is not managed: it "
                "runs on one worker, and a resume repeats it."
            )
            return call.run_as_stock()
        self.check_estimator(call.estimator)
        arguments = TrainArguments.of(call)
        managed = self._dir(call.estimator.model_dir)
        with self._in_call():
            if arguments.max_steps is not None and arguments.max_steps <= managed.first_step():
                logger.info("Not training: %s has reached max_steps.", managed.model_dir.location)
                self._tell("train", call, Outcome(random=self._process.randomness.dump()))
                return call.estimator
            if outcome := managed.journal.replay_train(arguments.signature):
                self._tell("train", call, outcome)
                self._process.take_over(outcome, arguments.stateful)
            else:
                self._train(managed, call, arguments, ObjectState(arguments.stateful))
        return call.estimator

    def _train(
        self, managed: ManagedDir, call: Call, arguments: TrainArguments, objects: Any
    ) -> None:
        from estimator_harness.scripts import training

        process = self._process
        self._tell("train", call, None)
        try:
            writer.upload_everything()
            process.turns.pass_on(self._events)
            self._events = []
            process.turns.wait(process.collective.size - 1)
            start, saved_step = managed.begin_train(
                arguments, process.randomness, process.collective.engine
            )
            ticket = managed.model_dir.run.ticket
            process.collective.exchange(
                "start", (start.with_paths(as_location), saved_step, ticket)
            )
        except Exception as error:
            if process.collective.size > 1:
                process.exit(error)
            raise
        self._training = managed
        try:
            with process.handling_signals() as stop:
                training.train(process, arguments, start, saved_step, stop, managed.record)
        except BaseException as error:
            self._fail(managed, error, objects)
        finally:
            self._training = None
        outcome = Outcome(random=process.randomness.dump(), objects=objects.changes())
        managed.journal.add_outcome(outcome)
        self._tell("trained", call, outcome)
        process.turns.take()
        if stop.signal_number and process.collective.size == 1:  # It came after the last step.
            self._stop(managed, Interrupted(stop.signal_number))

    def _fail(self, managed: ManagedDir, error: BaseException, objects: Any) -> None:
        import tensorflow as tf

        process = self._process
        managed.note_end(error)
        if process.collective.size > 1:  # The script may catch it, but the others are gone.
            process.exit(error)
        raised = error
        if isinstance(error, NanLoss):  # Scripts catch stock's.
            logger.error("%s", error)
            raised = tf.compat.v1.train.NanLossDuringTrainingError()
        elif isinstance(error, Interrupted):
            raised = KeyboardInterrupt()
        managed.journal.add_outcome(
            Outcome(
                error=calls.portable(raised),
                random=process.randomness.dump(),
                objects=objects.changes(),
            )
        )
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
        return self._other("evaluate", call, calls.stateful_of_evaluation(call))

    def export(self, call: Call) -> Any:
        return self._other("export", call, [])

    def _other(self, kind: str, call: Call, stateful: Sequence[Any]) -> Any:
        from estimator_harness.scripts.object_state import ObjectState

        folder, randomness = call.estimator.model_dir, self._process.randomness
        if self._is_inner():
            return self._recorded(kind, call, self._dirs.get(key_of(folder)))
        managed = self._dir(folder) if model_dirs.can_be_managed(folder) else None
        signature = calls.signature_of(kind, call)
        with self._in_call():
            if outcome := managed and managed.journal.replay_other(signature):
                self._tell(kind, call, outcome)
                return self._process.take_over(outcome, stateful)
            objects = ObjectState(stateful)
            self._look_again(folder)
            try:
                value = self._recorded(kind, call, managed)
            except Exception as error:
                self._tell(
                    kind, call, Outcome(error=calls.portable(error), random=randomness.dump())
                )
                raise
            writer.upload_everything()
            kept = as_location(copy.deepcopy(value))  # The script may change what it gets.
            outcome = Outcome(value=kept, random=randomness.dump(), objects=objects.changes())
            if managed:
                managed.journal.add_other(signature, outcome)
            self._tell(kind, call, outcome)
            return in_working_copy(value)

    def _recorded(self, kind: str, call: Call, managed: ManagedDir | None) -> Any:
        from estimator_harness.estimator import validation

        if kind == "evaluate" and self._process.request.config.fast_columns:
            with validation.with_fast_columns(call.estimator):
                values = call.run_as_stock()
        else:
            values = call.run_as_stock()
        if kind == "evaluate" and managed and values:
            name, record = call.arguments["name"], managed.record
            step = record.step if record and managed is self._training else values["global_step"]
            metrics = validation.recorded_metrics(values).items()
            managed.add_evaluation(int(step), {f"{name}/{k}" if name else k: v for k, v in metrics})
        return values

    def check_estimator(self, estimator: Any) -> None:
        from estimator_harness.scripts import refusals

        refusals.check(estimator)

    def _look_again(self, folder: str) -> None:
        """A script that does not train in a bucket may be watching another's training there."""
        if writer.writer_of(path := Path(key_of(folder))) is None:
            self._process.paths.refresh(path)

    def translate(self, url: str, use: Use) -> str:
        return self._process.paths.translate(url, use)

    def pointer(self, folder: str) -> str | None:
        key = key_of(folder)
        if (
            key in self._process.stand_ins
            or self._training
            or not model_dirs.can_be_managed(folder)
        ):
            return self._process.stand_ins.get(key)
        if not self._is_in_call:
            self._look_again(folder)
        if threading.current_thread() is not self._thread:
            return None
        view = self._dir(folder).journal.view(is_the_scripts_read=not self._is_in_call)
        if view:
            self._views[as_location(key)] = as_location(view)
        return view

    def note_save(self, folder: str) -> None:
        if (managed := self._dirs.get(key_of(folder))) and managed.journal.is_open:
            managed.model_dir.calls.note_own_saver()

    def next_op_seeds(self) -> tuple[int, int]:
        return self._process.randomness.next_op_seeds()

    def finish(self, error: BaseException | None) -> list[ModelDir]:
        """Returns the model_dirs whose journal must go, because the script has finished."""
        is_exit = isinstance(error, SystemExit)
        has_failed = error is not None and not (is_exit and getattr(error, "code", 0) in (0, None))
        is_midway = any(each.journal.has_unfinished_call for each in self._dirs.values())
        is_finished = (error is None or is_exit) and not (has_failed and is_midway)
        is_finished = is_finished and not self._was_interrupted
        if is_finished and not has_failed and not self._has_had_call:
            logger.warning(
                "The script has not trained or evaluated an Estimator, so --managed had no effect."
            )
        if is_finished and (
            left := [each for each in self._dirs.values() if each.journal.upcoming()]
        ):
            logger.warning(
                "The script has ended before it came back to the call of `train` that it had "
                "stopped in, so the training in %s is not finished. Does it skip training when it "
                "finds its own files?",
                left[0].model_dir.location,
            )
            is_finished, error = False, Interrupted(0)
        self._process.paths.upload_at_end()
        for managed in self._dirs.values():
            if is_finished or (error and not managed.journal.has_unfinished_call):
                managed.note_end(None if is_finished else error)
            managed.close()
        return [each.model_dir for each in self._dirs.values() if is_finished and each.record]

    def _dir(self, folder: str) -> ManagedDir:
        key = key_of(folder)
        if key in self._dirs and self._dirs[key].is_gone:
            self._dirs.pop(key).close()
            self._process.paths.refresh(Path(key))
        if key not in self._dirs:
            self._dirs[key] = ManagedDir(folder, self._process.request)
        return self._dirs[key]

    def _is_inner(self) -> bool:
        return self._is_in_call or threading.current_thread() is not self._thread

    @contextlib.contextmanager
    def _in_call(self) -> Iterator[None]:
        self._is_in_call = self._has_had_call = True
        try:
            yield
        finally:
            self._is_in_call = False

    def _tell(self, kind: str, call: Call, outcome: Outcome | None) -> None:
        if self._process.collective.size > 1:
            self._events.append(
                Event(kind, as_location(call.estimator.model_dir), outcome, self._views)
            )
        self._views = {}
