"""Takes a managed script's calls on the other ranks, which run it only to reach its `train` calls.

A follower stays behind rank 0. It continues once rank 0 has reached the next call that trains, and
receives the outcomes of the calls in between. Only rank 0 runs what follows the last such call.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator_harness import logs
from estimator_harness.compat.patches import patching
from estimator_harness.compat.patches.path_arguments import Use
from estimator_harness.compat.patches.script_calls import Call
from estimator_harness.compat.private import estimators
from estimator_harness.compat.tf_types import Estimator
from estimator_harness.errors import RunError
from estimator_harness.scripts import calls, training
from estimator_harness.scripts.calls import Event, OtherCall, Result, TrainArguments
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.replay import results
from estimator_harness.scripts.replay.outcomes import CallEffects
from estimator_harness.scripts.write_guard import WriteGuard
from estimator_harness.storage.scripts.model_dir import ModelDir
from estimator_harness.storage.scripts.portable_paths import in_working_copy, key_of

_ADVICE = (
    "Every worker runs the script up to its last call of `train`, and must make the same calls, "
    "although the files that worker 0 has written are already there."
)


class Follower:
    def __init__(self, process: Process, guard: WriteGuard, log: logs.Log) -> None:
        self._process, self._guard, self._log = process, guard, log
        process.paths.unguarded = guard.suspended
        self._events: collections.deque[Event] = collections.deque()
        self._is_training = False
        # Permission to write to each run directory. It lasts as long as the process and its log.
        self._writing: dict[Path, contextlib.ExitStack] = collections.defaultdict(
            contextlib.ExitStack
        )

    def wait_for_turn(self) -> None:
        """Exits if the script has ended on rank 0."""
        process, turns = self._process, self._process.turns
        if (message := turns.wait()) is None:
            process.collective.close()
            process.exit(None)
        config, events = message
        process.adopt(config)
        self._events.extend(events)
        turns.wait(process.collective.rank - 1)
        turns.take()
        process.paths.refresh_all()

    def _let_the_others_come(self) -> None:
        collective, turns = self._process.collective, self._process.turns
        turns.pass_on()
        turns.wait(collective.size - 1 - collective.rank)

    def ended_early(self, error: BaseException | None) -> BaseException:
        if error is not None and not isinstance(error, SystemExit):
            return error
        return RunError(f"The script has ended here before it came to `train`. {_ADVICE}")

    def train(self, call: Call) -> Any:
        if self._is_training:
            return call.estimator
        arguments, event = TrainArguments.of(call), self._next(calls.TRAIN, call)
        effects = CallEffects(self._process, calls.TRAIN, call)
        try:
            while event.outcome is None:
                effects = CallEffects(self._process, calls.TRAIN, call)
                with contextlib.suppress(OtherCall), effects.watching_input():
                    self._train(arguments)
                self.wait_for_turn()
                # The call's outcome, or an event that says to run it as a new call.
                event = self._events.popleft()
        except BaseException as error:
            self._process.exit(error)
        # The call is replayed. Its input_fn must see the files as they were at the original call.
        if event.is_waiting:
            if event.outcome.has_called_input_fn:
                effects.probe()
            self._let_the_others_come()
            self._guard.catch_up()
            self.wait_for_turn()
        effects.take_over(event.outcome)
        return call.estimator

    def _train(self, arguments: TrainArguments) -> None:
        process, collective = self._process, self._process.collective
        self._let_the_others_come()
        message: Any = collective.broadcast_object("start", None)
        start, saved_step, token = message
        start = start.with_paths(in_working_copy)
        run = ModelDir(start.model_dir).run
        if run.token != token:
            self._writing[run.path].close()
            self._writing[run.path].enter_context(run.writing_for(token))
        with self._guard.suspended():
            run.work_as(collective.rank)
            run.fetch_all(keeps_changes=False)
            if saved_step is not None:
                run.checkpoints.fetch(saved_step, collective)
        self._guard.allow(run.path)
        self._log.move_to(run.open_worker_log(collective.rank))
        self._guard.catch_up()
        self._is_training = True
        first_random = process.randomness.dump()
        try:
            with self._guard.creating_nothing(), process.handling_signals() as stop:
                training.ScriptTraining(process, arguments, start, saved_step, stop, None).run()
        except OtherCall:
            process.randomness.load(first_random)
            raise
        finally:
            self._is_training = False
        run.flush()  # Stores this worker's log while rank 0 still holds the lock.

    def evaluate(self, call: Call) -> Any:
        return self._other(calls.EVALUATE, call)

    def export(self, call: Call) -> Any:
        return self._other(calls.EXPORT, call)

    def _other(self, kind: str, call: Call) -> Any:
        if self._is_training:  # A hook makes this call, and may use the result.
            return call.run_as_stock() if kind == calls.EVALUATE else b""
        if self._process.cluster and not self._is_upcoming(kind):  # Only this task makes the call.
            return call.run_as_stock() if kind == calls.EVALUATE else b""
        outcome = self._next(kind, call).outcome
        assert outcome is not None
        return CallEffects(self._process, kind, call).take_over(outcome)

    def predict(self, call: Call) -> Iterator[Any]:
        if result := self._served(calls.PREDICT):
            yield from results.rows_of(result, CallEffects(self._process, calls.PREDICT, call))
        else:
            yield from call.run_as_stock()

    def read(self, call: Call) -> Any:
        if result := self._served(calls.READ):
            (value,) = results.rows_of(result, CallEffects(self._process, calls.READ, call))
            return value
        return call.run_as_stock()

    def _served(self, kind: str) -> Result | None:
        """Returns the result that rank 0 replayed for this call, whose checkpoint may be gone."""
        served = self._events[0].results if self._events and not self._is_training else []
        return served.pop(0)[1] if served and served[0][0] == kind else None

    def _is_upcoming(self, kind: str) -> bool:
        """Whether rank 0 has made such a call before its next call of `train`."""
        before_train = itertools.takewhile(lambda event: event.kind != calls.TRAIN, self._events)
        return any(event.kind == kind for event in before_train)

    def _next(self, kind: str, call: Call) -> Event:
        # In a cluster, a script may leave evaluations and exports to its chief.
        while self._process.cluster and self._events[0].kind not in (kind, calls.TRAIN):
            self._events.popleft()
        event = self._events.popleft()
        if event.kind != kind:
            cause = f"The script calls `{kind}` here, where worker 0 has called `{event.kind}`."
            self._process.exit(RunError(f"{cause} {_ADVICE}"))
        folder = in_working_copy(event.model_dir)
        # The model_dir is temporary, or its name has a timestamp.
        if folder != call.estimator.model_dir:
            self.translate(event.model_dir, Use.MODEL_DIR)
            config = call.estimator.config.replace(model_dir=folder)
            patching.override(
                call.estimator, **estimators.configured_fields(config, config.eval_distribute)
            )
        return event

    def check_estimator(self, estimator: Estimator) -> None:
        """Rank 0 has already checked the same Estimator."""

    def translate(self, url: str, use: Use) -> str:
        return self._process.paths.translate(url, use)

    def pointer(self, folder: str) -> str | None:
        told = self._events[0].views.items() if self._events else ()
        views = {in_working_copy(key): in_working_copy(view) for key, view in told}
        return (views | self._process.pointer_overrides).get(key_of(folder))

    def note_save(self, folder: str) -> None:
        """A follower's own saves are dropped by its guard, so there is nothing to note."""

    def next_op_seeds(self) -> tuple[int, int]:
        return self._process.randomness.next_op_seeds()
