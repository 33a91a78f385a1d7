"""Imports TensorFlow once, and turns a fork of itself into each program that forking.py asks for.

A request is a socket with the program's description, and the descriptors that the program gets.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import resource
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

_MODULES = ("cli.main", "estimator.trainer", "scripts.training")
_MAX_DESCRIPTORS = 64


def preload(kind):
    from estimator_harness.compat.patches import script_calls

    gc.disable()
    # A script on one worker is patched before TensorFlow's modules copy the patches' targets.
    with script_calls.intercepted_by(None) if kind == "scripts" else contextlib.nullcontext():
        import tensorflow as tf

        tf.estimator.Estimator, tf.keras.layers, tf.get_logger()
        for name in _MODULES:
            importlib.import_module(f"estimator_harness.{name}")
    gc.freeze()
    gc.enable()


def wait_for_request(connection):
    """Returns only in a fork, once the process that asked for it has adopted it."""
    while descriptors := socket.recv_fds(connection, 1, _MAX_DESCRIPTORS)[1]:
        if go_between := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            os.waitpid(go_between, 0)
            continue
        connection.close()
        go_between = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == go_between:
            time.sleep(0.001)
        return descriptors
    os._exit(0)


def take_place_in_family(request):
    if os.getppid() != request["parent"]:
        os._exit(1)
    if request["is_own_session"]:
        os.setsid()
    elif request["group"] >= 0:
        os.setpgid(0, request["group"])


def move_above(descriptors, limit):
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, limit + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    return moved


def take_descriptors(descriptors, numbers):
    for descriptor, number in zip(descriptors, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))


def take_variables(variables, added_by_imports, installed_path):
    os.environ.clear()
    # With the hash seed given, a managed script does not restart Python to fix it.
    os.environ.update({**added_by_imports, **variables, "PYTHONHASHSEED": "0"})
    sys.path[:] = dict.fromkeys([*python_path(), *installed_path])
    importlib.invalidate_caches()
    tempfile.tempdir = None


def python_path():
    text = os.environ.get("PYTHONPATH")
    return [os.path.abspath(each) for each in text.split(os.pathsep)] if text else []


def take_limits_and_signals(request):
    os.umask(request["umask"])
    os.sched_setaffinity(0, request["cores"])
    for limit, values in request["limits"].items():
        resource.setrlimit(limit, values)
    for number in signal.valid_signals():
        if number in request["ignored"]:
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) == signal.SIG_IGN:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)


def show_command_line(arguments):
    """Overwrites the one that `ps` and psutil read, in the manner of `setproctitle`."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = map(int, fields[45:47])
    text = os.fsencode(" ".join(arguments))[: end - start - 2] + b"\0"
    ctypes.memmove(start, text.ljust(end - start), end - start)


def run(arguments):
    sys.orig_argv = arguments
    importlib.import_module("numpy").random.seed()  # Python's own generator sees to itself.
    is_module = arguments[1] == "-m"
    sys.argv = arguments[2:] if is_module else arguments[1:]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(arguments[1]))
    if is_module:
        runpy.run_module(arguments[2], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[1], run_name="__main__")


def main():
    # Signals that are meant for a test or its programs may reach the whole process group.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    here = os.path.dirname(__file__)
    sys.path.append(here)  # Which PYTHONSAFEPATH leaves out.
    forking = importlib.import_module("forking")
    del sys.modules["forking"]  # Or each run would record it as a source of its model.
    installed_path = [each for each in sys.path if each not in (here, *python_path())]
    given = dict(os.environ)
    preload(sys.argv[2])
    forking.tune_process()
    added_by_imports = {name: value for name, value in os.environ.items() if name not in given}

    connection = socket.socket(fileno=int(sys.argv[1]))
    while True:
        caller, *descriptors = wait_for_request(connection)
        with open(caller, "rb", closefd=False) as reader:
            request = pickle.load(reader)
        caller, *descriptors = move_above([caller, *descriptors], max(request["descriptors"]))
        take_place_in_family(request)
        # A server can only hand children to its ancestors, so each program gets one of its own.
        pair = [each.detach() for each in socket.socketpair()]
        own, connection = (socket.socket(fileno=n) for n in move_above(pair, max(descriptors)))
        if os.fork():
            break
        own.close()
        for descriptor in (caller, *descriptors):
            os.close(descriptor)

    connection.close()
    os.chdir(request["folder"])
    take_descriptors(descriptors, request["descriptors"])
    take_variables(request["variables"], added_by_imports, installed_path)
    take_limits_and_signals(request)
    show_command_line(request["arguments"])
    forking.use(forking.Server(own))
    os.write(caller, str(os.getpid()).encode())
    os.close(caller)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    run(request["arguments"])


if __name__ == "__main__":
    main()
