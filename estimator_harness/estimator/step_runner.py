"""Runs steps and counts them: with the user's hooks, or straight on the session."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import errors as tf_errors
from estimator_harness.compat.private import sessions
from estimator_harness.compat.tf_types import Session
from estimator_harness.errors import HarnessError, InconsistentState, NanLoss, RunError, WorkerLost
from estimator_harness.estimator import quicker_call
from estimator_harness.estimator.checks.nan_loss import NanTracer
from estimator_harness.estimator.hooks.hook_runner import HookRunner
from estimator_harness.estimator.input.position import InputPosition
from estimator_harness.estimator.loop_ops import LoopOps
from estimator_harness.estimator.plan import Plan
from estimator_harness.graphs import ancestry
from estimator_harness.graphs.names import is_collective_op
from estimator_harness.logs import logger
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import INPUT_ENDED, STOP_REQUESTED

# A dynamic scale comes down from its start to 1 in 15.
MAX_OVERFLOWS_IN_A_ROW = 50
_NAN_ADVICE = (
    "Lower the learning rate, and check the input for NaNs and the model for the log of 0 or a "
    "division by 0."
)
_EMPTY_INPUT = (
    "The training input is empty: it ended before the first step. Check the input_fn, its files "
    "and its filters."
)


class StepRunner:
    def __init__(
        self,
        session: Session,
        coordinator: Any,
        plan: Plan,
        *,
        ops: LoopOps,
        position: InputPosition,
        hooks: HookRunner | None,
        schedule: Schedule,
    ) -> None:
        """`hooks` is None if no hook looks at single steps."""
        self.losses: list[float] = []
        self._session = session
        self._coordinator = coordinator
        self._graph = ops.graph
        self._source = ops.source
        self._position = position
        self._tracer = ops.tracer
        self._plan = plan
        self._hooks = hooks
        self._schedule = schedule
        self._collective = plan.collective
        self._request = plan.setup.stop_request
        self._on_summary = plan.recorder.summary
        self._needs_steps = plan.needs_steps
        self._inputs_end_together = plan.config.auto_wrap or plan.distribution.has_own_inputs
        self._parallel = ops.graph.parallel
        self._has_run_step = False
        self._callables = ops.callables
        # The error that has ended a batch, if one has.
        self._batch_error: BaseException | None = None
        self._heed_coordinator()

    @property
    def step(self) -> int:
        return self._position.step

    def run_until(self, step: int, should_pause: Callable[[], bool]) -> None:
        try:
            while self.step < step:
                self._run_step()
                self._heed_coordinator()
                if should_pause():
                    return
        except (tf.errors.OutOfRangeError, StopIteration) as error:
            if tf_errors.no_room_errno(error):  # A file that is too large has the same type.
                raise
            self._coordinator.raise_requested_exception()  # A thread's error closes its queue.
            self._end_of_input()
        except tf.errors.OpError as error:
            self._coordinator.raise_requested_exception()
            if NanTracer.has_stopped(error):
                raise self._nan_loss() from None
            raise self._explained(error) from None

    def _run_step(self) -> None:
        step, graph, parallel = self.step, self._graph, self._parallel
        try:
            if self._hooks:
                self._hooks.run(self._session, [graph.model_train_op, graph.loss], self._run_slowly)
            elif graph.replicas:
                self._run_slowly()
            # The errors of a first run show the line that built the op.
            elif not self._has_run_step or (parallel and not parallel.has_batch_in_graph(step)):
                self._has_run_step = True
                self._run_slowly()
            else:
                self._record(self._callable()())
        except BaseException as error:
            cause = tf_errors.behind_undecodable(error) or error
            self._batch_error = cause if self.step == step else None
            if cause is error:
                raise
            raise cause from None

    def _run_slowly(self, hook_fetches: Any = None, feeds: Any = None, **arguments: Any) -> Any:
        """Returns the values of the hooks' fetches."""
        session, fetches, parallel = self._session, self._fetches(), self._parallel
        reading = self._plan.stopwatch.waiting_for_input
        if self._graph.replicas:
            with reading():
                feeds = {**self._graph.replicas.read(session, feeds or {}), **(feeds or {})}
        # The clock's ops, and those that keep the batch, would read one that has been fed.
        if not (feeds or parallel):
            fetches |= self._graph.clocks
        if feeds and self._tracer and not self._tracer.guards:
            del fetches["tracer"]
        if parallel:
            run = functools.partial(parallel.run, session, self.step, reading=reading)
            with self._graph.counting_batches(session):
                results, for_hooks = run(fetches, hook_fetches, feeds, **arguments)
        else:
            results, for_hooks = session.run([fetches, hook_fetches or {}], feeds, **arguments)
        self._record(results)
        return for_hooks

    def _callable(self) -> Callable[[], Any]:
        fetches, parallel = self._fetches(), self._parallel
        key = (parallel and parallel.is_split, *fetches)
        if key not in self._callables:
            twins = {name: parallel.twin(x) if parallel else x for name, x in fetches.items()}
            twins |= self._graph.clocks
            build = functools.partial(sessions.fast_callable, self._session, twins)
            # Only with the native kernels can a whole step stay on the calling thread.
            if self._plan.state.kernels:
                ops = ancestry.ancestors(tf.nest.flatten(twins))
                self._callables[key] = quicker_call.of(build, ops)
            else:
                self._callables[key] = build()
        return self._callables[key]

    def _fetches(self) -> dict[str, Any]:
        """What the next step runs.

        It follows from the step's number alone: TensorFlow optimises the graph for each set of
        fetches, which may change the last bit of a result.
        """
        graph = self._graph
        fetches: dict[str, Any] = {"loss": graph.loss, "train": graph.train_op}
        if self._tracer:
            fetches["tracer"] = self._tracer.op
        if graph.overflows is not None:
            fetches["overflows"] = graph.overflows
        if graph.summary is not None and self._schedule.summarizes(self.step + 1):
            fetches["summary"] = graph.summary
        if self._position.is_at_origin:
            fetches["first_batch"] = self._position.first_batch_fetches
        return fetches

    def _record(self, results: dict[str, Any]) -> None:
        loss = float(results["loss"])
        if self._graph.overflows is not None and not math.isfinite(loss):
            loss = math.nan  # Its gradients have overflowed too, so the step is skipped.
        elif math.isnan(loss):
            raise self._nan_loss()
        if "asked" in results:
            self._plan.stopwatch.add_wait(float(results["received"] - results["asked"]))
        if "first_batch" in results:
            self._position.record_first_batch(results["first_batch"])
        self._position.advance(self._graph.missed_reads)
        self.losses.append(loss)
        if results.get("overflows"):
            self._check_overflows(int(results["overflows"]))
        if "summary" in results:
            self._on_summary(self.step, results["summary"])

    def _nan_loss(self) -> NanLoss:
        plan, session, tracer, step = self._plan, self._session, self._tracer, self.step + 1
        plan.recorder.nan_loss(step)
        batch, cause = {}, None
        if tracer:
            self._graph.start(session, self.step)  # So that dropout draws the same again.
            batch = tracer.last_batch(session)
            cause = tracer.cause(session, batch)
        sentences = [f"The training loss is NaN at step {step}.", cause or _NAN_ADVICE]
        if batch:
            with contextlib.suppress(OSError, HarnessError):
                sentences.append(f"The batch is in {plan.directory.write_nan_batch(batch)}.")
        elif self._parallel:
            sentences.append("A run on one worker with no accumulation names the cause.")
        return NanLoss(" ".join(sentences))

    def _check_overflows(self, in_a_row: int) -> None:
        is_whole_run = in_a_row >= self.step and self._schedule.is_last(self.step)
        if in_a_row >= MAX_OVERFLOWS_IN_A_ROW or is_whole_run:
            raise InconsistentState(
                f"The gradients have overflowed at each of the last {in_a_row} steps, up to step "
                f"{self.step}, so nothing is learnt. Lower a fixed loss_scale or the learning "
                "rate, check the input for NaNs, or use bfloat16."
            )

    def _heed_coordinator(self) -> None:
        if self._coordinator.should_stop():
            self._coordinator.raise_requested_exception()
            self._request.reason = STOP_REQUESTED

    def _end_of_input(self) -> None:
        was_stopped = self._coordinator.should_stop()
        is_empty = self._position.is_at_origin and not was_stopped
        if is_empty and self._needs_steps:
            raise RunError(_EMPTY_INPUT) from None
        if self._collective.size > 1 and not self._inputs_end_together:
            raise RunError(
                f"The training input ended at step {self.step}, and the other workers would wait "
                "for it for ever. With many workers, return a Dataset, which is repeated."
            ) from None
        if is_empty:
            logger.warning(_EMPTY_INPUT)
        elif not was_stopped:
            logger.info("The training input ended at step %d.", self.step)
        if self._batch_error and not (self._hooks and self._hooks.have_changed_state):
            self._graph.rollback.restore(self._session, self.step)
        self._position.rewind_to(self.step)
        self._batch_error = None
        if self._hooks:
            self._hooks.note_step_end()
        self._request.reason = STOP_REQUESTED if was_stopped else INPUT_ENDED

    def _explained(self, error: tf.errors.OpError) -> BaseException:
        op = tf_errors.failed_op(error, self._session.graph)
        if tf_errors.is_own_check(error):
            return RunError(f"{tf_errors.gist(error)}.")
        if op is not None and is_collective_op(op.name):
            return WorkerLost(tf_errors.gist(error))
        if op is not None and ancestry.reads_input(op):
            return tf_errors.explained(
                error,
                f"The training input, {self._source.describe()}, failed at step "
                f"{self.step + 1}: {self._source.cause_of(error)}\n"
                "Fix the data or the input_fn, and run the same command to resume.",
            )
        return error

    def undo_failed_step(self, error: BaseException) -> bool:
        if self._hooks and not self._hooks.are_between_steps:
            return False
        if self._batch_error is None:
            return True
        if not self._undo_batch(error):
            return False
        self._position.rewind_to(self.step)
        return True

    def _undo_batch(self, error: BaseException) -> bool:
        rollback = self._graph.rollback
        if self._hooks and not self._hooks.has_run_batch:
            # A hook has failed before it. The others run theirs, until they need this worker.
            return self._collective.size == 1 or rollback.covers(self._graph.readers)
        op = tf_errors.failed_op(self._batch_error, self._session.graph)
        if not isinstance(error, WorkerLost) and (op is None or not rollback.covers([op])):
            return False
        if rollback.has_copies and self._hooks and self._hooks.have_changed_state:
            return False  # A hook's own runs make copies too.
        if self._position.is_in_model_checkpoint:
            return False
        rollback.restore(self._session, self.step)
        return True
