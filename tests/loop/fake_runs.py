"""A run of the real loop and its real actions, on a model that is only a number."""

import dataclasses
import json
import signal

from hypothesis import strategies as st

from estimator_harness.cluster.collective import OneWorker
from estimator_harness.config.schema import Config
from estimator_harness.loop import action_lists
from estimator_harness.loop.controller import Controller
from estimator_harness.loop.exports import ExportPlan
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import STOP_REQUESTED, RunState
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.loop.sync import StopRequest, WorkerSync
from estimator_harness.signals import StopSignal


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run's settings, and what its model does at each step."""

    max_steps: int = 12
    report_every: int = 100
    validate_every: int | None = None
    checkpoint_every: int | None = None
    patience: int | None = None
    scores: tuple = (3, 1, 2, 0, 5)
    stop_at: int | None = None
    prune_at: int | None = None
    has_exporters: bool = False
    # How many steps a checkpoint takes to be written in the background.
    write_steps: int = 0

    def score(self, step):
        return self.scores[step % len(self.scores)]


class Killed(BaseException):
    pass


@dataclasses.dataclass
class Disk:
    checkpoints: dict = dataclasses.field(default_factory=dict)
    # Everything that any process has done, as (what, step, detail).
    events: list = dataclasses.field(default_factory=list)

    def latest(self):
        saved = self.checkpoints.get(max(self.checkpoints, default=None))
        return RunState.from_json(json.loads(saved)) if saved else RunState()

    def done(self, what):
        return [event[1:] for event in self.events if event[0] == what]


class Process:
    """One start of a run. `fault(process)` is called before its event of the number `at`."""

    def __init__(self, plan, disk, at=None, fault=None, collective=None):
        self.plan, self.disk, self.at, self.fault = plan, disk, at, fault
        self.state, self.signal, self.request = disk.latest(), StopSignal(), StopRequest()
        self.collective = collective or OneWorker()
        self.step, self.losses, self.count = self.state.step, [], 0
        self.is_alive = self.is_consistent = True
        self.pending = None

    def happen(self, what, step, detail=None):
        self.count += 1
        if self.count == self.at:
            self.fault(self)
        self.disk.events.append((what, step, detail))

    def run_until(self, step, should_pause):
        while self.step < step:
            self.happen("step", self.step + 1)
            self.step += 1
            self.losses.append(1 / self.step)
            if self.step == self.plan.stop_at:
                self.request.reason = STOP_REQUESTED
            if should_pause():
                return

    def undo_failed_step(self, error):
        return self.is_consistent

    def validate(self, step):
        if self.signal.signal_number and self.collective.size == 1:
            return None
        self.commit()
        self.happen("validate", step)
        return {"loss": self.plan.score(step)}

    def should_prune(self, validation):
        self.happen("prune", validation.step)
        return validation.step == self.plan.prune_at

    def export(self, name, validation):
        self.commit()
        self.happen("export", validation.step, name)

    def save(self, state):
        """Like the Checkpointer, it leaves a new step to the background while the run goes on."""
        is_deferred = self.plan.write_steps and not state.is_over
        is_update = state.step in self.disk.checkpoints
        if self.pending and self.pending[0] != state.step:
            self.commit()
        self.happen("save", state.step)
        self.pending = state.step, json.dumps(state.to_json())
        if is_update or not is_deferred:
            self.commit()

    def is_written(self):
        return self.pending is None or self.step >= self.pending[0] + self.plan.write_steps

    def commit(self):
        if self.pending and self.is_alive:
            self.disk.checkpoints.update([self.pending])
            self.pending = None

    def own_actions(self, schedule, config):
        exports = ExportPlan(
            after_each_validation=["each"] if self.plan.has_exporters else [],
            when_better={"best": is_better} if self.plan.has_exporters else {},
        )
        return action_lists.for_a_trial(
            schedule,
            config,
            exports,
            validate=self.validate,
            should_prune=self.should_prune,
            save=self.save,
            export=self.export,
            saves_each_validation=False,
            hours=lambda: 0,
        )

    def run(self):
        plan = self.plan
        config = Config(validate_every=plan.validate_every)
        fields = {each.name for each in dataclasses.fields(Schedule)} & vars(plan).keys()
        schedule = Schedule(summarize_every=None, **{name: getattr(plan, name) for name in fields})
        shared_actions = action_lists.for_any_run(
            schedule,
            report=lambda step, loss: self.happen("report", step, loss),
            is_pending=lambda: self.pending is not None,
            commit=self.commit,
        )
        Controller(
            state=self.state,
            schedule=schedule,
            runner=self,
            sync=WorkerSync(
                self.collective,
                request=self.request,
                signal=self.signal,
                checkpoint_every_secs=None,
                every_step=self.collective.size > 1,
                is_written=self.is_written,
            ),
            actions=[*shared_actions, *self.own_actions(schedule, config)],
            save=self.save,
            can_save=lambda: self.is_alive,
            finish_saving=self.commit,
            stopwatch=Stopwatch({}, since=0),
        ).run()
        return self.disk


def is_better(best, current):
    return current.metrics["loss"] < best.metrics["loss"]


def interrupt(process):
    process.signal.signal_number = signal.SIGTERM


def kill(process):
    process.is_alive = False
    raise Killed


def fail(process):
    raise ZeroDivisionError


def faults_of(*kinds):
    return st.lists(st.tuples(st.integers(1, 25), st.sampled_from(kinds)), min_size=1, max_size=4)
