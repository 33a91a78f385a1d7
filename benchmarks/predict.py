"""Prints the figures of docs/predict.md: `predict.py [--pairs=N] [--rows=N]`.

Each contender scores the flights in a process of its own, and is timed from after TensorFlow's
import to its last row.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorflow as tf
from estimator_harness_models.wide_deep.model_def import load_flights

import estimator_harness as eh

ROOT = Path(__file__).parent.parent

TIMED = """
import gc, sys, time
import tensorflow as tf
gc.freeze()  # As the command does when it imports TensorFlow itself.
model, source, target = sys.argv[1:]
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
COMMAND = """
from estimator_harness.cli import main
main.dispatch(["predict", model, f"--input={source}", f"--output={target}"])
"""
EVALUATE = """
import contextlib
from estimator_harness.cli import main
with contextlib.redirect_stdout(sys.stderr):
    main.dispatch(["evaluate", model, f"--input={source}", "--label=late", "--slice_by=carrier"])
"""
BARE_LOOP = """
loaded = tf.saved_model.load(model)
serve = loaded.signatures["serving_default"]
for records in tf.data.TFRecordDataset(source).batch(512).prefetch(2):
    outputs = {name: output.numpy() for name, output in serve(records).items()}
"""


def write_inputs(folder, count):
    flights = load_flights()[0].sample(count, replace=True, random_state=0)
    flights.to_parquet(folder / "labelled.parquet", index=False)
    flights = flights.drop(columns="late")
    flights.to_csv(folder / "in.csv", index=False)
    flights.to_parquet(folder / "in.parquet", index=False)
    with tf.io.TFRecordWriter(str(folder / "in.tfrecord")) as writer:
        for row in flights.to_dict("records"):
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                if isinstance(value, str):
                    feature.bytes_list.value.append(value.encode())
                elif name == "distance":
                    feature.float_list.value.append(value)
                else:
                    feature.int64_list.value.append(value)
            writer.write(example.SerializeToString())


def seconds(code, *arguments):
    command = [sys.executable, "-c", TIMED.format(code), *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return float(done.stdout)


def compare(title, pairs, rows, theirs, ours):
    times = [[], []]
    for number in range(pairs):
        for side in (1, 0) if number % 2 else (0, 1):
            times[side].append(seconds(*(theirs, ours)[side]))
    ratios = [a / b for a, b in zip(*times, strict=True)]
    first, second = (rows / statistics.median(side) for side in times)
    print(
        f"{title}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{second:,.0f} rows a second against {first:,.0f}",
        flush=True,
    )


def main(folder, pairs, rows):
    run = eh.train("wide_deep", {"max_steps": 100}, run_dir=folder / "run")
    write_inputs(folder, rows)
    bare = BARE_LOOP, run.exports["flights"], folder / "in.tfrecord", "-"
    for source, target in (("parquet", "parquet"), ("tfrecord", "parquet"), ("csv", "csv")):
        ours = COMMAND, run.run_dir, folder / f"in.{source}", folder / f"out.{target}"
        compare(f"{source} to {target}, ours over a bare loop", pairs, rows, bare, ours)
    files = run.run_dir, folder / "labelled.parquet", folder / "out.parquet"
    compare("parquet, evaluate over predict", pairs, rows, (COMMAND, *files), (EVALUATE, *files))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rows", type=int, default=10**6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.pairs, options.rows)
