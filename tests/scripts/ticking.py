"""Runs a command in a process that counts its ticks, and kills itself at a given one.

    done = Forks(server).run("exec", "--managed", "script.py", cwd=folder, kill_at=17)

A *tick* is a change to a file, a change in a bucket, or a script's own call of `sys.tick`.
Run as a program, it is that process.
"""

import dataclasses
import faulthandler
import logging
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


class Forks:
    def __init__(self, server):
        self._server = server

    def run(self, *arguments, cwd, kill_at=None, **variables):
        import forking  # Not as a program, which may have no path to it.

        variables = {name: str(value) for name, value in variables.items()}
        with tempfile.TemporaryDirectory() as folder:
            ticks, output = Path(folder, "ticks"), Path(folder, "output")
            with output.open("w") as file, forking.using(self._server):
                status = subprocess.call(
                    [sys.executable, __file__, *map(str, (ticks, kill_at or 0, *arguments))],
                    cwd=cwd,
                    env={**os.environ, "PYTHONHASHSEED": "0", **variables},
                    stdout=file,
                    stderr=file,
                )
            count = int(ticks.read_text()) if ticks.exists() else 0
            return Done(status, output.read_text(errors="replace"), count)


def run_ticking(count_file, kill_at, arguments):
    from estimator_harness import scratch
    from estimator_harness.cli import main
    from estimator_harness.storage.bucket.client import Client

    logging.getLogger("tensorflow").setLevel("ERROR")
    faulthandler.dump_traceback_later(int(os.environ.get("HANG_SECS", 120)), exit=True)
    count = 0

    def tick():
        nonlocal count
        count += 1
        if count == kill_at:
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
        status = main.exit_status(lambda: main.dispatch(arguments))
    except SystemExit as exit:
        status = exit.code or 0
    kill_at = None
    Path(count_file).write_text(str(count))
    sys.stdout.flush()
    scratch.remove()
    os._exit(status)


if __name__ == "__main__":
    run_ticking(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
