"""The loop's policy, on a model that is only a number. None of this imports TensorFlow."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import threading

import pytest
from fake_runs import Disk, Killed, Plan, Process, fail, faults_of, interrupt, kill
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator_harness.cluster.collective import OneWorker, values_of
from estimator_harness.config.schema import Config
from estimator_harness.errors import InconsistentState
from estimator_harness.loop import retention
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.loop.sync import StopRequest, WorkerSync
from estimator_harness.signals import StopSignal

ORDER = ["step", "report", "validate", "prune", "save", "export"]


periods, steps = st.none() | st.integers(1, 6), st.none() | st.integers(1, 16)
plans = st.builds(
    Plan,
    max_steps=st.integers(1, 16),
    report_every=st.integers(1, 6),
    validate_every=periods,
    checkpoint_every=periods,
    patience=st.none() | st.integers(1, 3),
    scores=st.lists(st.integers(0, 5), min_size=1, max_size=7).map(tuple),
    stop_at=steps,
    prune_at=steps,
    has_exporters=st.booleans(),
    write_steps=st.integers(0, 3),
)


def expected_end(plan):
    """The last step and the reason, worked out step by step."""
    best, stale = None, 0
    for step in range(1, plan.max_steps):
        if step == plan.stop_at:
            return step, "stop_requested"
        if plan.validate_every and step % plan.validate_every == 0:
            improves = best is None or plan.score(step) < best
            best, stale = (plan.score(step), 0) if improves else (best, stale + 1)
            if stale == plan.patience:
                return step, "early_stopping"
            if step == plan.prune_at:
                return step, "pruned"
    return plan.max_steps, "max_steps"


@settings(max_examples=300)
@given(plans)
def test_a_run_does_what_its_settings_say(plan):
    disk, (last, reason) = Process(plan, Disk()).run(), expected_end(plan)

    def every(*periods):
        due = {step for period in filter(None, periods) for step in range(period, last, period)}
        return sorted(due | {last})

    def steps_of(what):
        return [step for step, _ in disk.done(what)]

    state = disk.latest()
    assert (state.step, state.stop_reason, state.is_validated) == (last, reason, True)
    assert steps_of("step") == list(range(1, last + 1))
    assert steps_of("validate") == every(plan.validate_every)
    assert steps_of("report") == every(plan.validate_every, plan.report_every)
    assert set(disk.checkpoints) == set(steps_of("save"))
    assert set(steps_of("save")) >= {*every(plan.checkpoint_every), state.best[0].step}
    assert state.best[0].step == min(steps_of("validate"), key=plan.score)
    start = 0
    for step, loss in disk.done("report"):
        assert loss == pytest.approx(
            sum(1 / n for n in range(start + 1, step + 1)) / (step - start)
        )
        start = step


@given(plans)
def test_actions_keep_their_order_and_only_saved_steps_are_exported(plan):
    disk, firsts = Process(plan, Disk()).run(), collections.defaultdict(list)
    for what, step, _ in disk.events:
        assert what != "export" or "save" in firsts[step]
        firsts[step] += [what] * (what not in firsts[step])
    assert all(done == sorted(done, key=ORDER.index) for done in firsts.values())


def run_through(plan, faults):
    disk = Disk()
    for at, fault in [*faults, (None, None)]:
        with contextlib.suppress(Killed, ZeroDivisionError):
            Process(plan, disk, at, fault).run()
    return disk


@settings(max_examples=400)
@given(plans, faults_of(interrupt, fail))
def test_after_a_signal_or_an_error_nothing_is_repeated_or_missed(plan, faults):
    straight, resumed = Process(plan, Disk()).run(), run_through(plan, faults)
    assert resumed.latest() == straight.latest()
    for what in ("step", "report", "validate", "export"):
        assert resumed.done(what) == straight.done(what)


@given(plans, faults_of(interrupt, fail, kill), st.none() | st.integers(1, 3))
def test_the_same_checkpoints_are_kept_however_a_run_was_stopped(plan, faults, keep_latest):
    straight, resumed = (
        retention.kept_steps(
            sorted(disk.checkpoints), disk.latest(), Config(keep_latest=keep_latest)
        )
        for disk in (Process(plan, Disk()).run(), run_through(plan, faults))
    )
    assert resumed == straight


@settings(max_examples=400)
@given(plans, faults_of(interrupt, fail, kill))
def test_after_a_kill_nothing_is_missed_or_done_otherwise(plan, faults):
    straight, resumed = Process(plan, Disk()).run(), run_through(plan, faults)
    assert resumed.latest() == straight.latest()
    for what in ("step", "report", "validate", "export"):
        assert set(resumed.done(what)) == set(straight.done(what))


@given(plans)
def test_a_finished_run_has_nothing_left_to_do(plan):
    disk = Process(plan, Disk()).run()
    assert Process(plan, Disk(disk.checkpoints)).run().events == []


@pytest.mark.parametrize(
    ("error", "is_consistent"), [(InconsistentState, True), (ZeroDivisionError, False)]
)
def test_an_inconsistent_state_is_not_saved(error, is_consistent):
    def fault(process):
        process.is_consistent = is_consistent
        raise error

    disk = Disk()
    with pytest.raises(error):
        Process(Plan(checkpoint_every=4), disk, 8, fault).run()
    assert list(disk.checkpoints) == [4]


class Threads(OneWorker):
    """Two workers in one process."""

    size = 2

    def __init__(self, rank, messages, barrier):
        self.rank, self.messages, self.barrier = rank, messages, barrier

    def all_gather_object(self, tag, value):
        self.messages[self.rank] = tag, value
        self.barrier.wait()
        messages = list(self.messages)
        self.barrier.wait()
        return values_of(messages)


@given(plans, st.integers(0, 1), st.integers(1, 25))
def test_workers_do_the_same_whichever_is_asked_to_stop(plan, asked, at):
    messages, barrier = [None, None], threading.Barrier(2, timeout=10)

    def work(rank):
        own = plan if rank == asked else dataclasses.replace(plan, stop_at=None)
        collective = Threads(rank, messages, barrier)
        return Process(own, Disk(), at if rank == asked else None, interrupt, collective).run()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, range(2))
    assert first == second and first.latest().step <= expected_end(plan)[0]


def test_workers_that_are_out_of_step_get_an_error():
    with pytest.raises(InconsistentState, match="worker 0 is at 'sync', and worker 2 at 'digests'"):
        values_of([("sync", 1), ("sync", 2), ("digests", 3)])


def test_a_checkpoint_gets_old_by_the_clock():
    now = [0]
    sync = WorkerSync(
        OneWorker(),
        request=StopRequest(),
        signal=StopSignal(),
        checkpoint_every_secs=10,
        every_step=False,
        clock=lambda: now[0],
    )
    answers = []
    for now[0] in (9, 10, 19, 20):
        answers.append(sync.should_pause())
        if sync.sync([]).checkpoint_is_old:
            sync.note_checkpoint()
    assert answers == [False, True, False, True]


def test_time_goes_to_one_phase_at_a_time():
    seconds, moments = {"steps": 100.0}, iter([3, 10, 12, 15])
    stopwatch = Stopwatch(seconds, since=1, clock=lambda: next(moments))
    stopwatch.switch("steps")
    with stopwatch.timing("validation"):
        stopwatch.switch("checkpoints")
    assert seconds == {"startup": 2, "steps": 107, "validation": 2, "checkpoints": 3, "exports": 0}
