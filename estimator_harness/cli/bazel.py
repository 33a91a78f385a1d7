"""What Bazel's targets run: the command itself, and the two macros of bazel/defs.bzl."""

import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from estimator_harness.cli import main
from estimator_harness.errors import RunError, UsageError, suggest
from estimator_harness.loading import model_source
from estimator_harness.trials.run import load_run


def run_target(launcher: str, target: dict[str, Any]) -> NoReturn:
    """`target` has a macro's arguments, with the paths of files as they are in the runfiles."""
    runfiles = Path(os.path.abspath(launcher).removesuffix(target["launcher"]))
    sys.argv[0] = target["name"]
    job = _test if "steps" in target else _binary
    main.exit_after(lambda: job(runfiles, target))


def _load(runfiles: Path, target: dict[str, Any]) -> model_source.ModelSource:
    file = str(runfiles / target["model"])
    source = model_source.locate(f"{file}:{target['trial']}" if target["trial"] else file)
    trial_class = source.load()
    config = runfiles / target["config"] if target["config"] else None
    return dataclasses.replace(
        source, given_class=trial_class, own_config=config, own_name=target["name"]
    )


def _go_to_the_callers_directory() -> None:
    """`bazel run` starts a binary in its runfiles, where no relative path of the user's leads."""
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))


def _binary(runfiles: Path, target: dict[str, Any]) -> int | None:
    _go_to_the_callers_directory()
    return main.dispatch(sys.argv[1:], _load(runfiles, target))


def _test(runfiles: Path, target: dict[str, Any]) -> None:
    run_dir = tempfile.mkdtemp(prefix="run-", dir=os.environ.get("TEST_TMPDIR"))
    assignments = [
        f"--set={assignment}" for assignment in (f"max_steps={target['steps']}", *target["set"])
    ]
    arguments = ["train", f"--run_dir={run_dir}", *assignments, *sys.argv[1:]]
    main.dispatch(arguments, _load(runfiles, target))
    metrics, misses = load_run(run_dir).metrics, []
    for kind, sign in (("at_least", 1), ("at_most", -1)):
        for name, bound in target[kind].items():
            if not isinstance(metrics.get(name), int | float):
                raise UsageError(
                    f"{kind} names '{name}', which is no number that the model reports."
                    f"{suggest(name, metrics)} Its metrics are: {', '.join(metrics)}."
                )
            if not sign * metrics[name] >= sign * bound:  # A NaN misses too.
                wanted = kind.replace("_", " ")
                misses.append(f"{name} is {metrics[name]:.5g}, but must be {wanted} {bound}.")
    if misses:
        raise RunError(" ".join(misses))


if __name__ == "__main__":
    _go_to_the_callers_directory()
    main.run()
