"""Starts the harness's processes as forks of one that has imported TensorFlow.

    with forking.Server() as server, forking.using(server):
        subprocess.run([sys.executable, "-m", "estimator_harness", "train", "digits"])

Within the block, `subprocess.Popen` asks fork_server.py for each `python -m estimator_harness...`,
whether a test starts it or the harness does. The fork becomes a child of the caller, and has the
arguments, variables, folder, descriptors, session, limits and signal state of a new process.

It differs from a new process in that TensorFlow is loaded, and that its hash seed is 0. A test to
which that matters uses `fresh`. FORKS=0 turns forks off for all tests.
"""

import contextlib
import ctypes
import gc
import inspect
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

ARE_ON = sys.platform == "linux" and os.environ.get("FORKS") != "0"

_SERVER = Path(__file__).with_name("fork_server.py")
_MODULES = re.compile(r"estimator_harness(\..+)?")
# The tests' own programs that are forks too.
_PROGRAMS = {
    str(_SERVER.parent / name)
    for name in ("flagged_binary.py", "scripts/ticking.py", "worker_pool.py")
}
# Python or TensorFlow reads these as it loads, so a fork can't have other values than its server.
_EARLY_VARIABLES = re.compile(
    r"PYTHON(?!PATH|HASHSEED)|LD_|LANG|LC_|CUDA_|XLA_|TF_(?!CONFIG|NUM_|USE_LEGACY_KERAS)"
)
# The arguments of `Popen` that a fork does not honour.
_UNSUPPORTED = ("executable", "preexec_fn", "shell", "gid", "gids", "uid")
_PIPE_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
_PR_SET_CHILD_SUBREAPER = 36

_stock_execute_child = subprocess.Popen._execute_child
_server = None


class Server(contextlib.AbstractContextManager):
    """A fork server that descends from this process, and so can hand it children."""

    def __init__(self, connection=None, *, for_scripts=False):
        """Without a connection, it starts a server at the first request.

        `for_scripts` has that load TensorFlow as a managed script on one worker does.
        """
        self._connection, self._process = connection, None
        self._kind = "scripts" if for_scripts else "plain"
        self._variables = dict(os.environ)
        self._owner, self._lock = os.getpid(), threading.Lock()

    def can_serve(self, variables):
        added = _python_path(variables) - _python_path(self._variables)
        return (
            os.getpid() == self._owner
            and variables.get("PYTHONHASHSEED", "0") == "0"
            and _early(variables) == _early(self._variables)
            and not any(Path(folder, "sitecustomize.py").exists() for folder in added)
        )

    def fork(self, request, descriptors):
        """Returns the child's process ID, or None if the server can't make one."""
        ours, theirs = socket.socketpair()
        with self._lock, ours, _adopting_orphans(), contextlib.suppress(ConnectionError):
            with theirs:
                socket.send_fds(self._connect(), [b"."], [theirs.fileno(), *descriptors])
            ours.sendall(pickle.dumps(request))
            return int(ours.recv(32) or 0) or None
        return None

    def __exit__(self, *exception):
        if self._connection:
            self._connection.close()
        if self._process:
            self._process.kill()
            self._process.wait()

    def _connect(self):
        if self._connection is None:
            self._connection, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    # The last argument is the room for a fork's own command line.
                    [sys.executable, _SERVER, str(theirs.fileno()), self._kind, " " * 4096],
                    **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),
                    pass_fds=[theirs.fileno()],
                    cwd=_SERVER.parents[1],
                    env={**self._variables, "PYTHONHASHSEED": "0"},
                )
        return self._connection


def tune_process():
    """For the tests' own process and for forks. A new interpreter keeps the defaults."""
    # A graph's objects live as long as the graph, so frequent collections find nothing to free.
    gc.set_threshold(50_000, 5, 10)
    # A run waits for the disk dozens of times, and only a power cut would show the difference.
    os.fsync = os.fstat


def use(server):
    """Has `Popen` ask this server from now on, or none. Returns the former one."""
    global _server
    former, _server = _server, server
    if ARE_ON:
        subprocess.Popen._execute_child = _execute_child
    return former


@contextlib.contextmanager
def using(server):
    former = use(server)
    try:
        yield
    finally:
        use(former)


def fresh():
    """Within the block, each process is a new interpreter."""
    return using(None)


def _execute_child(popen, *values):
    options = inspect.signature(_stock_execute_child).bind(popen, *values).arguments
    request = _request_for(options)
    if request and _server and _server.can_serve(request["variables"]):
        streams = [options[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        streams = [own if given == -1 else given for own, given in enumerate(streams)]
        if pid := _server.fork(request, [*streams, *options["pass_fds"]]):
            popen.pid, popen._child_created = pid, True
            popen._close_pipe_fds(*(options[name] for name in _PIPE_ENDS))
            return
    _stock_execute_child(popen, *values)


def _request_for(options):
    """None for a process that must be a new one."""
    if not isinstance(options["args"], list | tuple):
        return None
    arguments = [os.fsdecode(each) for each in options["args"]]
    is_plain = options["close_fds"] and options["umask"] < 0
    if not (is_plain and _is_served(*arguments)) or any(options[name] for name in _UNSUPPORTED):
        return None
    variables = os.environ if options["env"] is None else options["env"]
    return {
        "parent": os.getpid(),
        "arguments": arguments,
        "variables": {os.fsdecode(name): os.fsdecode(variables[name]) for name in variables},
        "folder": os.path.abspath(options["cwd"] or os.curdir),
        "descriptors": [0, 1, 2, *options["pass_fds"]],
        "is_own_session": options["start_new_session"],
        "group": options.get("process_group", -1),
        "umask": int(re.search(r"Umask:\s(\d+)", Path("/proc/self/status").read_text())[1], 8),
        "limits": {limit: resource.getrlimit(limit) for limit in _LIMITS},
        "cores": os.sched_getaffinity(0),
        "ignored": [n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
    }


def _is_served(program, first="", second="", *_):
    is_ours = _MODULES.fullmatch(second) if first == "-m" else first in _PROGRAMS
    return program == sys.executable and is_ours


def _early(variables):
    return {name: value for name, value in variables.items() if _EARLY_VARIABLES.match(name)}


def _python_path(variables):
    """Without the standard library, where Debian keeps a sitecustomize.py."""
    return {*variables.get("PYTHONPATH", "").split(os.pathsep)} - {os.path.dirname(os.__file__)}


@contextlib.contextmanager
def _adopting_orphans():
    """A descendant whose parent ends within the block becomes a child of this process."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
