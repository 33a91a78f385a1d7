"""Reading runs, and running the command. Loads without TensorFlow."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import psutil

import estimator_harness as eh
from estimator_harness.api.setup import TrialSetup
from estimator_harness.cli import main

TESTS = Path(__file__).parent
ROOT = TESTS.parent
COMMAND = [sys.executable, "-m", "estimator_harness"]


def weights(run_or_prefix):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(getattr(run_or_prefix, "checkpoint", run_or_prefix)))
    dtypes = reader.get_variable_to_dtype_map()
    values = {name: reader.get_tensor(name) for name in dtypes if dtypes[name] != tf.variant}
    for table in [name.removesuffix("-keys") for name in values if name.endswith("-keys")]:
        order = np.argsort(values[f"{table}-keys"])  # A hash table is saved in any order.
        values |= {name: values[name][order] for name in (f"{table}-keys", f"{table}-values")}
    return values


def largest_difference(first, second):
    first, second = (each if isinstance(each, dict) else weights(each) for each in (first, second))
    assert first.keys() == second.keys(), first.keys() ^ second.keys()
    numbers = [name for name in first if np.asarray(first[name]).dtype.kind in "iuf"]
    return max(np.abs(first[name] - second[name]).max(initial=0) for name in numbers)


def history(run, kind=None):
    text = Path(getattr(run, "run_dir", run), "metrics.jsonl").read_text()
    return [row for row in map(json.loads, text.splitlines()) if kind in (None, row["kind"])]


def steps(run, kind):
    return [row["step"] for row in history(run, kind)]


def event_steps(folder, tag):
    import tensorflow as tf

    return [
        event.step
        for path in sorted(Path(folder).glob("events.out.tfevents.*"))
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag == tag
    ]


def setup_of(config, collective):
    return TrialSetup(
        config=config, collective=collective, run_path=Path(), first_step=0, opened_checkpoints={}
    )


def first_cells(page, until=None):
    text = (ROOT / "docs" / page).read_text()
    rows = re.findall(r"^\| (.*?) \|", text[: text.index(until)] if until else text, re.MULTILINE)
    return [re.findall(r"`(.*?)`", row) for row in rows if "`" in row]


def missing_tool(cause):
    import pytest

    (pytest.fail if os.environ.get("CI") else pytest.skip)(cause)


def cases(values, *, on_every_engine=(), slow=()):
    """Parameters, of which CI runs only some on MPI and Horovod too, and the slow ones nowhere."""
    import pytest

    def marks(value):
        if value in slow:
            return pytest.mark.slow
        return () if value in on_every_engine else pytest.mark.slow_unless_local

    return [pytest.param(*v if isinstance(v, tuple) else [v], marks=marks(v)) for v in values]


def copy_of_checkout(target):
    """Without what git ignores."""
    names = run_process("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name)
    return target


def command(*arguments):
    """Runs a command in this process, and returns its exit status."""
    return main.exit_status(lambda: main.dispatch([str(each) for each in arguments]))


def run_process(*arguments, **options):
    """Like any `Popen` in a test, it gets a fork for the harness's commands. See forking.py."""
    options = {"capture_output": True, "text": True, "timeout": 240, **options}
    return subprocess.run([str(each) for each in arguments], **options)


@contextlib.contextmanager
def background(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([str(each) for each in arguments], **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def on_a_terminal(*arguments):
    """Returns a program's exit status, and all that it wrote to its terminal."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    variables, shown = {**os.environ, "TERM": "xterm"}, b""
    with background(*arguments, stdout=terminal, stderr=terminal, env=variables) as process:
        os.close(terminal)
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
            while text := reader.read(4096):
                shown += text
        return process.wait(), shown.decode()


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def launched_workers(process):
    children = psutil.Process(process.pid).children()
    return [each for each in children if each.cmdline()[-1].endswith("worker_main")]


def saved_steps(run_dir):
    with contextlib.suppress(eh.UsageError):
        return eh.load_run(run_dir).checkpoints
    return []


def sets(config):
    """With the seed that a run in this process gets, unless the config has its own."""
    return [f"--set={key}={json.dumps(value)}" for key, value in {"seed": 0, **config}.items()]


def interrupt_self():
    os.kill(os.getpid(), signal.SIGINT)
