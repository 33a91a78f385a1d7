"""Signals, and terminals and pipes that close. Processes are the point here."""

import contextlib
import faulthandler
import fcntl
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import termios
import time

import pytest
from support import COMMAND, TESTS, background, run_process, sets, wait_until

import estimator_harness as eh
from estimator_harness import logs, signals
from estimator_harness.errors import Interrupted

pytestmark = pytest.mark.any_stack

CHATTY = """
import sys
import models

class Chat(models.v1.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        print("a step", flush=True)
        print("a step", file=sys.stderr)
        with open("steps", "a") as file:
            file.write(".")

class Chatty(models.Flexible):
    def build_train_spec(self):
        return super().build_train_spec()._replace(hooks=[Chat()])
"""


@pytest.fixture(autouse=True)
def default_dispositions():
    previous = {each: signal.signal(each, signal.SIG_DFL) for each in signals.STOP_SIGNALS}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", signals.STOP_SIGNALS, ids=lambda each: each.name)
def test_a_signal_raises_once_and_its_repeat_is_the_same_request(number):
    with signals.handled() as stop:
        with pytest.raises(Interrupted) as raised:
            signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)
    assert (stop.signal_number, raised.value.exit_status) == (number, 128 + number)
    assert signal.getsignal(number) is signal.SIG_DFL


def test_only_a_later_sigint_or_sigterm_exits_at_once():
    program = """
import signal, time
from estimator_harness import signals
with signals.handled() as stop, stop.deferred():
    for name in ("SIGXCPU", "SIGXCPU", "SIGINT"):
        print(name, flush=True)
        signal.raise_signal(getattr(signal, name))
        time.sleep(0.6)
    print("too late")
"""
    done = run_process(sys.executable, "-c", program)
    assert (done.returncode, done.stdout.split()) == (130, ["SIGXCPU", "SIGXCPU", "SIGINT"])


def test_the_callers_handlers_and_wakeup_descriptor_keep_working(tmp_path):
    seen, (reader, writer) = [], socket.socketpair()
    writer.setblocking(False)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, frame: seen.append(number))
    with reader, writer, (tmp_path / "stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR2, stacks, all_threads=False)
        previous = signal.set_wakeup_fd(writer.fileno())
        try:
            with signals.handled() as stop:
                for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                    signal.raise_signal(number)
        finally:
            restored = signal.set_wakeup_fd(previous)
            faulthandler.unregister(signal.SIGUSR2)
        assert restored == writer.fileno()
        assert list(reader.recv(9, socket.MSG_DONTWAIT)) == seen == [signal.SIGUSR1]
    assert stop.signal_number is None
    assert "test_signals.py" in (tmp_path / "stacks").read_text()


@pytest.mark.parametrize(
    ("name", "config", "closed"),
    [
        ("train", {}, "terminal"),
        pytest.param("train", {"workers": 2}, "pipe", marks=pytest.mark.local),
        ("search", {"hyperparameters.x": {"type": "int", "min": 0, "max": 9}}, "terminal"),
    ],
    ids=["one worker", "two workers", "search"],
)
def test_a_run_saves_when_its_output_closes(name, config, closed, tmp_path, run_dir):
    (tmp_path / "chatty.py").write_text(CHATTY)
    config = {"hyperparameters.global_batch_size": 16, "max_steps": 10**9, **config}
    ours, theirs = pty.openpty() if closed == "terminal" else os.pipe()
    os.set_blocking(ours, False)
    path = os.pathsep.join([str(TESTS), *sys.path])
    options = {"stdout": theirs, "stderr": theirs, "stdin": subprocess.DEVNULL, "cwd": tmp_path}
    if closed == "terminal":
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        options["preexec_fn"] = lambda: (os.setsid(), fcntl.ioctl(1, termios.TIOCSCTTY, 0))
    arguments = *COMMAND, name, "chatty.py:Chatty", f"--run_dir={run_dir}", *sets(config)
    steps = tmp_path / "steps"
    steps.touch()

    def has_passed(count):
        with contextlib.suppress(BlockingIOError):
            os.read(ours, 2**16)
        return steps.stat().st_size > count

    with background(*arguments, env={**os.environ, "PYTHONPATH": path}, **options) as process:
        os.close(theirs)
        wait_until(lambda: has_passed(10), process)
        os.close(ours)  # The kernel sends a terminal's SIGHUP.
        if closed == "pipe":
            goal = steps.stat().st_size + 10
            wait_until(lambda: steps.stat().st_size > goal, process)
            process.terminate()
            time.sleep(0.005)
            process.terminate()
        assert process.wait(120) == (129 if closed == "terminal" else 143)
    run = eh.load_run(run_dir / "trials/0" if name == "search" else run_dir)
    taken = steps.stat().st_size // config.get("workers", 1)
    assert (run.state, run.checkpoints) == ("interrupted", [taken])


def test_captures_leak_no_descriptor_and_an_old_stream_still_leads_to_the_screen(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    with logs.capture():
        held = sys.stderr
    before = len(os.listdir("/dev/fd"))
    for _ in range(3):
        with signals.handled(), logs.capture() as log:
            log.move_to((tmp_path / "log").open("ab"))
            held.write("late\n")
    assert len(os.listdir("/dev/fd")) <= before
    assert (capfd.readouterr().err, (tmp_path / "log").read_text()) == ("late\n" * 3, "")
