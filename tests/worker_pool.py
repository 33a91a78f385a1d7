"""Workers under mpirun or horovodrun that train one job after another, since a start takes time.

    outcome = pool.train("models.py:Flexible", config, run_dir)

Run as a program, it is one of those workers.
"""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from support import TESTS, wait_until

import estimator_harness as eh
from estimator_harness.cluster import jobs
from estimator_harness.config import seeds

LAUNCHERS = {
    "mpi": [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
    ],
    "horovod": [Path(sys.executable).with_name("horovodrun")],
}


@dataclasses.dataclass
class Outcome:
    run_dir: Path | str
    # By rank: the text of what `eh.train` has raised, or None.
    errors: list
    # What the workers have shown and printed.
    said: str

    @property
    def run(self):
        assert not any(self.errors), self.errors
        return eh.load_run(self.run_dir)


class WorkerPool(contextlib.AbstractContextManager):
    def __init__(self, engine, size, folder):
        self.size, self._folder, self._jobs = size, folder, itertools.count()
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*LAUNCHERS[engine], "-np", str(size), sys.executable, __file__, folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])},
            )

    def train(self, model, config, run_dir, **variables):
        """`variables` are set in the workers' environment for this job, which gets the seed 0 by
        default unless `DRAWS_SEEDS` is among them.

        `{rank}` in `run_dir` stands for each worker's rank.
        """
        job = self._folder / str(next(self._jobs))
        _publish(job, [str(model), config, str(run_dir), variables])
        answers = [job.with_suffix(f".{rank}") for rank in range(self.size)]
        wait_until(lambda: all(map(Path.exists, answers)) or self._process.poll() is not None)
        assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
        errors, said = zip(*(json.loads(each.read_text()) for each in answers), strict=True)
        return Outcome(run_dir, list(errors), "".join(said))

    def train_all(self, model, configs, folder):
        """Trains each `(name, config)` in `folder / name`. Returns what was shown and raised."""
        outcomes = [(name, self.train(model, config, folder / name)) for name, config in configs]
        return "".join(f"{each.said}{name}: {each.errors[0]}\n" for name, each in outcomes)

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()


def _publish(path, value):
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value))
    partial.rename(path)


def _work(folder):
    rank, draw = jobs.find().rank, seeds.draw
    for number in itertools.count():
        job, error, screen = folder / str(number), None, io.StringIO()
        while not job.exists():
            time.sleep(0.02)
        model, config, run_dir, variables = json.loads(job.read_text())
        os.environ.update(variables)
        # As in the tests' own process, unless the job asks for a draw.
        seeds.draw = draw if "DRAWS_SEEDS" in variables else lambda: 0
        try:
            with contextlib.redirect_stderr(screen), contextlib.redirect_stdout(screen):
                eh.train(model, config, run_dir=run_dir.format(rank=rank))
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        if hvd := sys.modules.get("horovod.tensorflow"):
            hvd.shutdown()  # Its thread keeps a core busy.
        for name in variables:
            del os.environ[name]
        _publish(job.with_suffix(f".{rank}"), [error, screen.getvalue()])


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
