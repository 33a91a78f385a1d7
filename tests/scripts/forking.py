"""Runs commands in forks of one process that has imported TensorFlow, and kills them at will.

    with Forks() as forks:
        done = forks.run("exec", "--managed", "script.py", cwd=folder, kill_at=17)

A *tick* is a change to a file, a change in a bucket, or a script's own call of `sys.tick`.
"""

import contextlib
import dataclasses
import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}


@dataclasses.dataclass
class Done:
    status: int
    output: str
    ticks: int

    @property
    def was_killed(self):
        return self.status == -signal.SIGKILL

    @property
    def said(self):
        return " ".join(self.output.split())

    @property
    def warnings(self):
        return [line for line in self.output.splitlines() if line.startswith("Warning: ")]

    def check(self):
        assert self.status == 0, self.output[-6000:]
        return self


class Forks(contextlib.AbstractContextManager):
    def __init__(self):
        variables = {**os.environ, "PYTHONHASHSEED": "0", "TF_CPP_MIN_LOG_LEVEL": "3"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, __file__], env=variables, **pipes)

    def run(self, *arguments, cwd, kill_at=None, **variables):
        with tempfile.TemporaryDirectory() as folder:
            request = {
                "arguments": [str(each) for each in arguments],
                "cwd": str(cwd),
                "variables": {name: str(value) for name, value in variables.items()},
                "kill_at": kill_at,
                "folder": folder,
            }
            print(json.dumps(request), file=self._server.stdin, flush=True)
            status, ticks = int(self._server.stdout.readline()), Path(folder, "ticks")
            count = int(ticks.read_text()) if ticks.exists() else 0
            return Done(status, Path(folder, "output").read_text(errors="replace"), count)

    def __exit__(self, *exception):
        self._server.communicate()


def run_in_child(request):
    from estimator_harness import scratch
    from estimator_harness.cli import main
    from estimator_harness.storage.bucket.client import Client

    output = os.open(Path(request["folder"], "output"), os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.chdir(request["cwd"])
    os.environ.update(request["variables"])
    faulthandler.dump_traceback_later(int(os.environ.get("HANG_SECS", 120)), exit=True)
    count = 0

    def tick():
        nonlocal count
        count += 1
        if count == request["kill_at"]:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, args):
        if event in CHANGES or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            tick()

    def ticking(method):
        return lambda *args: tick() or method(*args)

    Client.write, Client.create, Client.delete = map(
        ticking, (Client.write, Client.create, Client.delete)
    )
    sys.tick = tick
    sys.addaudithook(on_event)
    try:
        status = main.exit_status(lambda: main.dispatch(request["arguments"]))
    except SystemExit as exit:
        status = exit.code or 0
    request["kill_at"] = None
    Path(request["folder"], "ticks").write_text(str(count))
    sys.stdout.flush()
    scratch.remove()
    os._exit(status)


def serve():
    import gc

    from estimator_harness.compat import script_seams

    with script_seams.intercepted_by(None):  # As in a real run, before TensorFlow names them.
        import tensorflow as tf

        tf.get_logger().setLevel("ERROR")
        tf.estimator.Estimator, tf.keras.layers  # noqa: B018
        import estimator_harness.scripts.training  # noqa: F401
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            run_in_child(json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
