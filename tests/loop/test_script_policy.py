"""A managed script's actions stop, save and log where stock Estimator's hooks would."""

import contextlib
import dataclasses
import re

from fake_runs import Disk, Killed, Plan, Process, fail, faults_of, interrupt, kill
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator_harness.loop import action_lists
from estimator_harness.loop.script_actions import LossLines, StockSaving
from estimator_harness.loop.state import TrainProgress


@dataclasses.dataclass(frozen=True)
class Call(Plan):
    max_steps: None = None
    # The call's `max_steps`, and by how much each step advances the global step.
    limit: int = 1
    increment: int = 1
    save_every: int | None = None
    log_every: int = 1
    saves_as_stock: bool = True


class Script(Process):
    def global_step(self):
        return self.step * self.plan.increment

    def log(self, _, line):
        if isinstance(line, str):
            self.happen("log", int(re.search(r"step = (\d+)", line)[1]) + 1)

    def own_actions(self, schedule, config):
        call = self.plan
        self.state.call = self.state.call or TrainProgress(limit=call.limit)
        stock = StockSaving(
            every_steps=call.save_every,
            every_secs=None,
            agree=bool,
            before_save=lambda global_step: self.happen("before_save", global_step),
            after_save=lambda global_step: self.happen("after_save", global_step),
        )
        return action_lists.for_a_script(
            schedule,
            config,
            self.state.call,
            global_step=self.global_step,
            save=self.save,
            loss_lines=LossLines(self.global_step, 0, call.log_every, self.log),
            stock=stock if call.saves_as_stock else None,
        )


periods = st.none() | st.integers(1, 6)
calls = st.builds(
    Call,
    limit=st.integers(1, 20),
    increment=st.integers(1, 3),
    save_every=periods,
    log_every=st.integers(1, 6),
    saves_as_stock=st.booleans(),
    checkpoint_every=periods,
    write_steps=st.integers(0, 3),
)


def stock_saves(call):
    """The global steps at which a CheckpointSaverHook saves, worked out step by step."""
    saves, global_step = [0], 0
    while global_step < call.limit:
        global_step += call.increment
        is_due = call.save_every and global_step >= saves[-1] + call.save_every
        if is_due or global_step >= call.limit:
            saves.append(global_step)
    return saves if call.saves_as_stock else []


def steps_of(disk, what):
    return [step for step, _ in disk.done(what)]


def run_through(call, faults):
    disk = Disk()
    for at, fault in [*faults, (None, None)]:
        with contextlib.suppress(Killed, ZeroDivisionError):
            Script(call, disk, at, fault).run()
    return disk


@settings(max_examples=300)
@given(calls)
def test_a_call_stops_and_saves_as_stock_does(call):
    disk = Script(call, Disk()).run()
    last = -(-call.limit // call.increment)
    assert steps_of(disk, "step") == list(range(1, last + 1))
    assert steps_of(disk, "before_save") == steps_of(disk, "after_save") == stock_saves(call)
    assert {step * call.increment for step in disk.checkpoints} >= set(stock_saves(call))
    assert (disk.latest().step, disk.latest().stop_reason) == (last, "max_steps")
    if call.increment == 1:
        assert steps_of(disk, "log") == list(range(1, last + 1, call.log_every))


@settings(max_examples=400)
@given(calls, faults_of(interrupt))
def test_after_a_signal_no_step_and_no_listener_call_is_repeated_or_missed(call, faults):
    straight, resumed = Script(call, Disk()).run(), run_through(call, faults)
    assert resumed.latest() == straight.latest()
    for what in ("step", "before_save", "after_save"):
        assert resumed.done(what) == straight.done(what)


@settings(max_examples=400)
@given(calls, faults_of(interrupt, fail, kill))
def test_after_an_error_or_a_kill_nothing_is_missed_or_done_otherwise(call, faults):
    straight, resumed = Script(call, Disk()).run(), run_through(call, faults)
    assert resumed.latest() == straight.latest()
    for what in ("step", "before_save", "after_save"):
        assert set(resumed.done(what)) == set(straight.done(what))
