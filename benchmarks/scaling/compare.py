"""Two workers against one, on a core each, for scripts: `compare.py [--pairs=N] [MODEL]`."""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorflow as tf

# Each model's rows for one worker, and its steps.
MODELS = {"batch_norm": (512, 201), "bert": (16, 41), "tagger": (64, 41)}


def run(model, workers):
    """Returns the seconds of a step, and those of the first check."""
    rows, steps = MODELS[model]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--tf1", "--managed", f"--set=workers={workers}"]
        script = [Path(__file__).with_name("models.py"), model, folder, rows * workers, steps]
        cores = sorted(os.sched_getaffinity(0))[:workers]
        done = subprocess.run(
            [sys.executable, "-m", "estimator_harness", "exec", *flags, *map(str, script)],
            capture_output=True,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        if done.returncode or "whole batch" in done.stderr:
            sys.exit(f"{model} has failed or was not split:\n{done.stderr[-4000:]}")
        checks = [float(each) for each in re.findall(r"first check, in ([\d.]+) s", done.stderr)]
        return step_seconds(folder), sum(checks)


def step_seconds(folder):
    times = {}
    for path in Path(folder).glob("events.out.tfevents.*"):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            if event.summary.value and event.step % 10 == 1:
                times.setdefault(event.step, event.wall_time)
    windows = [times[b] - times[a] for a, b in itertools.pairwise(sorted(times))]
    return statistics.median(windows[1:]) / 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    arguments = parser.parse_args()
    for model in arguments.models:
        orders = ((1, 2)[:: (-1) ** number] for number in range(arguments.pairs))
        pairs = [{workers: run(model, workers) for workers in order} for order in orders]
        ratios = [2 * each[1][0] / each[2][0] for each in pairs]
        step, check = (statistics.median(each[2][at] for each in pairs) for at in (0, 1))
        print(
            f"{model}, examples a second, two workers over one: {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}); a step takes {1000 * step:.3g} ms, and the "
            f"first check {check:.2f} s, or {check / (1000 * step):.1%} of 1,000 steps",
            flush=True,
        )
