"""The hooks that drive a run. The control hook is the last of all.

Estimator is handed a train_op that does nothing; the control hook adds the real one to each
run. When no other hook looks at single steps, it runs them itself, straight on the session.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat import estimators
from estimator_harness.errors import RunError
from estimator_harness.logs import logger
from estimator_harness.runs import progress as reasons
from estimator_harness.training.duties import Duties
from estimator_harness.training.stepper import Stepper
from estimator_harness.training.stopwatch import STEPS
from estimator_harness.training.train_graph import NEVER_ADVANCES, TrainGraph
from estimator_harness.trial.wiring import Wiring

_Hook = tf.compat.v1.train.SessionRunHook
_SLOW_FIRST_BATCH_SECS = 60
_STEPS_TO_ADVANCE = 100


def watches_steps(hook: Any) -> bool:
    methods = ("before_run", "after_run")
    return any(
        getattr(getattr(hook, m), "__func__", None) is not getattr(_Hook, m) for m in methods
    )


class StopRequestHook(_Hook):  # type: ignore[misc,valid-type]
    """Turns an earlier hook's stop into a request, which all workers grant at the same step."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if estimators.take_stop_request(run_context):
            self._wiring.stop_requested = True


class ControlHook(_Hook):  # type: ignore[misc,valid-type]
    def __init__(
        self,
        *,
        graph: TrainGraph,
        stepper: Stepper,
        duties: Duties,
        wiring: Wiring,
        user_hooks: Sequence[Any],
        start: Callable[[Any], None],
    ) -> None:
        self._graph = graph
        self._stepper = stepper
        self._duties = duties
        self._wiring = wiring
        self._start = start
        self._is_watched = any(map(watches_steps, user_hooks))
        self._coordinator: Any = None
        self._is_over = False
        self._stride = 1
        self._has_checked_global_step = False
        self.slow_start_timer = threading.Timer(_SLOW_FIRST_BATCH_SECS, _warn_of_slow_start)

    def begin(self) -> None:
        self._duties.checkpointer.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._coordinator is not None:
            # Estimator would go back to the last checkpoint's weights, but not to its input.
            raise RunError("TensorFlow aborted the session. Run the same command to resume.")
        self._coordinator = coord
        self._start(session)
        self._first_steps = self._stepper.step, int(session.run(self._graph.global_step))
        if self._between_steps(session):
            coord.request_stop()
        else:
            self.slow_start_timer.start()

    def before_run(self, run_context: Any) -> Any:
        return tf.compat.v1.train.SessionRunArgs(self._stepper.fetches())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.slow_start_timer.cancel()
        self._duties.stopwatch.switch(STEPS)
        stepper, session = self._stepper, run_context.session
        stepper.record(run_values.results)
        while True:
            if stepper.is_between_steps and self._between_steps(session):
                run_context.request_stop()
                return
            if self._is_watched:
                return
            target = min(
                stepper.step + self._stride, self._duties.schedule.next_event(stepper.step)
            )
            stepper.run_to(session, target, self._should_pause)

    def _should_pause(self) -> bool:
        self._heed_coordinator()
        return self._duties.agreement.should_pause()

    def _heed_coordinator(self) -> None:
        if self._coordinator.should_stop():
            self._coordinator.raise_requested_exception()
            self._wiring.stop_requested = True

    def _between_steps(self, session: Any) -> bool:
        duties = self._duties
        duties.progress.step = self._stepper.step
        self._heed_coordinator()
        news = duties.agreement.reach(self._stepper.take_losses(), every_step=self._is_watched)
        self._stride = news.stride
        self._check_global_step(session)
        try:
            self._is_over = duties.attend(session, news)
        except (tf.errors.OutOfRangeError, StopIteration) as error:
            # Estimator would take either for the end of the input, and call the run done.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        return self._is_over

    def end(self, session: Any) -> None:
        """Also reached when the input runs out, or a hook stops the session's coordinator."""
        if not self._is_over:
            self._end_early(session)
        self._duties.checkpointer.end(session, self._stepper.step)

    def _end_early(self, session: Any) -> None:
        step = self._stepper.step
        self._heed_coordinator()
        was_stopped = self._coordinator.should_stop()
        if step == 0 and not was_stopped:
            raise RunError(
                "The training input is empty: it ended before the first step. Check the "
                "TrainSpec's input_fn, its files and its filters."
            )
        if self._wiring.collective.size > 1:
            raise RunError(
                f"The training input ended at step {step}, and the other workers would wait for it "
                "for ever. With many workers, return a Dataset, which is repeated."
            )
        if not was_stopped:
            logger.info("The training input ended at step %d.", step)
        self._duties.end_because(reasons.STOP_REQUESTED if was_stopped else reasons.INPUT_ENDED)
        self._between_steps(session)

    def _check_global_step(self, session: Any) -> None:
        """Once in a process, soon after its start."""
        steps = self._stepper.step - self._first_steps[0]
        is_due = steps >= _STEPS_TO_ADVANCE or self._duties.schedule.is_last(self._stepper.step)
        if self._has_checked_global_step or not (is_due and steps):
            return
        self._has_checked_global_step = True
        advanced = int(session.run(self._graph.global_step)) - self._first_steps[1]
        if not advanced and steps >= _STEPS_TO_ADVANCE:
            raise RunError(f"{NEVER_ADVANCES} It has stood still for {steps} steps.")
        if advanced != steps:
            logger.warning(
                "The global step advanced by %d in %d steps. max_steps and the cadences count "
                "steps, each of one global batch, and not the global step.",
                advanced,
                steps,
            )


def _warn_of_slow_start() -> None:
    logger.warning(
        "The first step has not finished after %d s. If the input repeats, a filter that lets "
        "nothing through would keep it waiting for ever.",
        _SLOW_FIRST_BATCH_SECS,
    )
