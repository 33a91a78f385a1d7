"""The figures of docs/search.md and docs/report.md."""

import concurrent.futures
import json
import statistics
import subprocess
import sys
import tempfile
import time

import estimator_harness as eh
from estimator_harness.cluster import environment

TRIALS, PAIRS, SEEDS = 16, 3, 5
CORES = environment.core_count()


def harness(*arguments, **config):
    sets = [f"--set={key}={json.dumps(value)}" for key, value in config.items()]
    command = [sys.executable, "-m", "estimator_harness", *arguments, *sets]
    subprocess.run(command, check=True, capture_output=True)


def search(folder, method, **config):
    settings = {"method": method, "max_trials": TRIALS, "parallel": CORES}
    harness("search", "digits", f"--run_dir={folder}", search=settings, **config)
    return eh.load_run(folder)


def seconds_of_a_pair():
    """The commands repeat the search's trials, as many at a time, and must get their results."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        trials = search(f"{folder}/search", "random", max_steps=200).trials
        middle = time.monotonic()

        def train(trial):
            run_dir = f"{folder}/{trial['number']}"
            config = f"--config={trial['run_dir']}/config.yaml"
            harness("train", "digits", f"--run_dir={run_dir}", config)
            assert eh.load_run(run_dir).metrics == eh.load_run(trial["run_dir"]).metrics

        with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
            list(pool.map(train, trials))
        return time.monotonic() - middle, middle - start


def accuracy_and_steps(method, seed):
    with tempfile.TemporaryDirectory() as folder:
        found = search(folder, method, seed=seed)
        return found.best_metrics["accuracy"], sum(trial["step"] for trial in found.trials)


def seconds_of_reports():
    """Of a short run, and of the same with a million rows more."""
    with tempfile.TemporaryDirectory() as folder:
        harness("train", "digits", f"--run_dir={folder}", max_steps=100)
        for rows in (0, 10**6):
            with open(f"{folder}/metrics.jsonl", "a") as file:
                for step in range(101, 101 + rows):
                    row = {"step": step, "kind": "train", "metrics": {"loss": 1 / step}}
                    print(json.dumps(row), file=file)
            start = time.monotonic()
            harness("report", folder)
            yield time.monotonic() - start


if __name__ == "__main__":
    print("A report: {:.1f} s; with a million rows: {:.1f} s".format(*seconds_of_reports()))
    pairs = [seconds_of_a_pair() for _ in range(PAIRS)]
    ratios = [commands / searched for commands, searched in pairs]
    commands, searched = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{TRIALS} train commands over one search: {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}); {commands:.0f} s against {searched:.0f} s",
        flush=True,
    )
    gaps, shares = [], []
    for seed in range(SEEDS):
        (best, all_steps), (found, steps) = (
            accuracy_and_steps(m, seed) for m in ("random", "asha")
        )
        gaps.append(100 * (best - found))
        shares.append(steps / all_steps)
        print(f"seed {seed}: random {best:.4f}, asha {found:.4f} on {shares[-1]:.0%}", flush=True)
    print(
        f"ASHA is {statistics.mean(gaps):.2f} points behind (at most {max(gaps):.2f}), on "
        f"{statistics.mean(shares):.0%} of the steps (at most {max(shares):.0%})"
    )
