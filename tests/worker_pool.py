"""Workers that train one job after another, since a start takes time.

    outcome = pool.train("models.py:Flexible", config, run_dir)

Run as a program, it is one of those workers under mpirun or horovodrun, or the parent of all of
them on the local engine.
"""

import contextlib
import dataclasses
import gc
import io
import itertools
import json
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from support import TESTS, wait_until

import estimator_harness as eh
from estimator_harness.cluster import engines, jobs
from estimator_harness.cluster.engines import local_transport
from estimator_harness.config import seeds
from estimator_harness.storage import job_secret

LAUNCHERS = {
    "mpi": [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
    ],
    # Without the flag, it imports TensorFlow once more, to find out that it has no MPI.
    "horovod": [Path(sys.executable).with_name("horovodrun"), "--gloo"],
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
        command, self._sockets, theirs = [sys.executable, __file__, folder], (), ()
        if engine == "local":  # Each worker gets every job's descriptors through a socket.
            self._sockets, theirs = zip(*(socket.socketpair() for _ in range(size)), strict=True)
            command += [str(end.fileno()) for end in theirs]
        else:
            command[:0] = [*LAUNCHERS[engine], "-np", str(size)]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                pass_fds=[end.fileno() for end in theirs],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])},
            )
        for end in theirs:
            end.close()

    def train(self, model, config, run_dir, **variables):
        """`variables` are set in the workers' environment for this job, which gets the seed 0 by
        default unless `DRAWS_SEEDS` is among them.

        `{rank}` in a path stands for each worker's rank.
        """
        job = self._folder / str(next(self._jobs))
        _publish(job, [str(model), config, str(run_dir), variables])
        with local_transport.endpoints(len(self._sockets)) as endpoints:
            for end, endpoint in zip(self._sockets, endpoints, strict=True):
                socket.send_fds(end, [b"j"], endpoint.descriptors)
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
        for end in self._sockets:
            end.close()
        self._process.terminate()
        self._process.wait()


def _publish(path, value):
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value))
    partial.rename(path)


def _wait_for_file(job):
    while not job.exists():
        time.sleep(0.05)


def _work(folder, wait_for):
    rank, draw = jobs.find().rank, seeds.draw
    job_secret.SHARING_SECS = 1  # There is no network file system to wait for.
    for number in itertools.count():
        job, error, screen = folder / str(number), None, io.StringIO()
        wait_for(job)
        model, config, run_dir, variables = json.loads(job.read_text())
        os.environ.update(variables)
        # As in the tests' own process, unless the job asks for a draw.
        seeds.draw = draw if "DRAWS_SEEDS" in variables else lambda: 0
        try:
            with contextlib.redirect_stderr(screen), contextlib.redirect_stdout(screen):
                config = config.format(rank=rank) if isinstance(config, str) else config
                eh.train(model.format(rank=rank), config, run_dir=run_dir.format(rank=rank))
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        if hvd := sys.modules.get("horovod.tensorflow"):
            hvd.shutdown()  # Its thread keeps a core busy.
        for name in variables:
            del os.environ[name]
        _publish(job.with_suffix(f".{rank}"), [error, screen.getvalue()])


def _work_locally(folder, rank, size, end):
    """Joins each job as a task of another launcher does, but on the descriptors that it is sent."""
    descriptors = []

    def wait_for(_):
        descriptors[:] = socket.recv_fds(end, 1, 1 + 2 * size)[1] or os._exit(0)

    @contextlib.contextmanager
    def joined(*_):
        inbox, *shared = descriptors
        endpoint = {"rank": rank, "inbox": inbox, "outboxes": shared[:size]}
        invitation = {"engine": "local", "size": size, "secret": "00", "timeout_secs": 600}
        invitation["endpoint"] = endpoint | {"memories": shared[size:]}
        with contextlib.closing(engines.join_launched(invitation, lambda: None)) as workers:
            yield workers

    job = jobs.Job(launcher="the pool", rank=rank, size=size, is_always_joined=True)
    with (
        mock.patch.object(jobs, "find", lambda: job),
        mock.patch.multiple(engines, joined=joined, choose=lambda *_, **__: "local"),
    ):
        _work(folder, wait_for)


def _fork_workers(folder, ends):
    """They share one import of TensorFlow. The pool ends when any of them does."""
    import tensorflow  # noqa: F401

    gc.freeze()
    forking, workers = multiprocessing.get_context("fork"), []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        for rank, end in enumerate(ends):
            arguments = folder, rank, len(ends), end
            workers.append(forking.Process(target=_work_locally, args=arguments))
            workers[-1].start()
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    if sys.argv[2:]:
        _fork_workers(Path(sys.argv[1]), [socket.socket(fileno=int(n)) for n in sys.argv[2:]])
    else:
        _work(Path(sys.argv[1]), _wait_for_file)
