"""A fork stands in for a new process. If it silently did not, the suite would only get slower."""

import json
import os
import signal
import subprocess

import forking
import psutil
import pytest
from support import COMMAND, TESTS, background, has_ended, run_process, wait_until

pytestmark = pytest.mark.skipif(not forking.ARE_ON, reason="forks are off")

DESCRIBE = """
import json, os, psutil, signal, sys, tempfile

os.write(int(sys.argv[1]), b".")
print(json.dumps({
    "is_fork": "tensorflow" in sys.modules,
    "arguments": [sys.argv, sys.orig_argv, psutil.Process().cmdline()[1:]],
    "places": [os.getcwd(), tempfile.gettempdir(), sys.path],
    "family": [os.getppid(), os.getsid(0) == os.getpid()],
    "variables": [os.environ.get(name) for name in ("GIVEN", "HOME")],
    "signals": [str(signal.getsignal(each)) for each in signal.valid_signals()],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    "input": input(),
}))
sys.exit(7)
"""


def test_a_fork_is_like_a_new_process(tmp_path):
    (tmp_path / "script.py").write_text(DESCRIBE)
    variables = {**os.environ, "GIVEN": "yes", "TMPDIR": str(tmp_path)}
    variables["PYTHONPATH"] = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "more")])
    variables.pop("HOME", None)
    reader, writer = os.pipe()

    def describe():
        options = {"env": variables, "cwd": tmp_path, "input": "typed", "pass_fds": [writer]}
        done = run_process(*COMMAND, "exec", "script.py", writer, start_new_session=True, **options)
        assert done.returncode == 7, done.stderr
        return json.loads(done.stdout)

    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        forked = describe()
        with forking.fresh():
            new = describe()
    finally:
        signal.signal(signal.SIGHUP, previous)
        os.close(writer)
    assert (forked.pop("is_fork"), new.pop("is_fork")) == (True, False)
    assert forked == new
    with open(reader) as written:
        assert written.read() == ".."


DRAW = """
import random, subprocess, sys
is_fork = "tensorflow" in sys.modules
import numpy as np
import tensorflow as tf

print(is_fork, random.random(), np.random.rand(), float(tf.random.uniform([])), flush=True)
if sys.argv[1:]:
    subprocess.check_call([sys.executable, "-m", "estimator_harness", "exec", sys.argv[0]])
"""


def test_a_fork_starts_forks_and_each_draws_its_own_numbers(tmp_path):
    (tmp_path / "script.py").write_text(DRAW)
    words = run_process(*COMMAND, "exec", tmp_path / "script.py", "again").stdout.split()
    assert words[::4] == ["True", "True"] and len(set(words)) == 7


def test_a_killed_fork_leaves_nothing_behind(tmp_path):
    (tmp_path / "script.py").write_text("input()")
    with background(*COMMAND, "exec", tmp_path / "script.py", stdin=subprocess.PIPE) as process:
        family = psutil.Process(process.pid).children(recursive=True)
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: all(map(has_ended, family)), seconds=30)


@pytest.mark.parametrize("name", ["TF_CPP_MIN_LOG_LEVEL", "PYTHONHASHSEED"])
def test_a_variable_that_is_read_early_gets_a_new_process(name, tmp_path):
    (tmp_path / "script.py").write_text("import sys; print('tensorflow' in sys.modules)")
    value = "2" if os.environ.get(name) == "1" else "1"
    done = run_process(*COMMAND, "exec", tmp_path / "script.py", env={**os.environ, name: value})
    assert done.stdout == "False\n"
