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
from estimator_harness.compat import versions

ROOT = Path(__file__).parent.parent
# The last release whose predict took one row at a time.
ROW_BY_ROW = "b7a6258"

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
BARE_LOOP = """
loaded = tf.saved_model.load(model)
serve = loaded.signatures["serving_default"]
for records in tf.data.TFRecordDataset(source).batch(512).prefetch(2):
    outputs = {name: each.numpy() for name, each in serve(records).items()}
"""


def write_inputs(folder, count):
    flights = load_flights()[0].drop(columns="late")
    flights = flights.sample(count, replace=True, random_state=0)
    flights.to_csv(folder / "in.csv", index=False)
    flights.to_parquet(folder / "in.parquet", index=False)
    with tf.io.TFRecordWriter(str(folder / "in.tfrecord")) as writer:
        for row in flights.to_dict("records"):
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                if isinstance(value, str):
                    feature.bytes_list.value.append(value.encode())
                else:
                    (feature.float_list if name == "distance" else feature.int64_list).value.append(
                        value
                    )
            writer.write(example.SerializeToString())


def check_out_earlier(folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", ROW_BY_ROW, "estimator_harness"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    with (folder / "estimator_harness/compat/versions.py").open("a") as file:
        print(f"NEWEST = {versions.NEWEST}", file=file)  # It refuses a TensorFlow that came later.
    return folder


def seconds(code, package_parent, *arguments):
    command = [sys.executable, "-c", TIMED.format(code), *arguments]
    done = subprocess.run(command, cwd=package_parent, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return float(done.stdout)


def compare(title, pairs, rows, theirs, ours):
    times = [[], []]
    for number in range(pairs):
        for side in sorted((0, 1), reverse=number % 2):
            times[side].append(seconds(*(theirs, ours)[side]))
    ratios = [a / b for a, b in zip(*times, strict=True)]
    first, second = (rows / statistics.median(each) for each in times)
    print(
        f"{title}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{second:,.0f} rows a second against {first:,.0f}",
        flush=True,
    )


def main(folder, pairs, rows):
    earlier = check_out_earlier(folder / "earlier")
    train = ["train", "wide_deep", "--set=max_steps=100", f"--run_dir={folder / 'run'}"]
    command = [sys.executable, "-m", "estimator_harness", *train]
    subprocess.run(command, cwd=earlier, check=True, capture_output=True)  # So both can read it.
    run = eh.load_run(folder / "run")
    write_inputs(folder, rows)
    bare = BARE_LOOP, ROOT, run.exports["flights"], folder / "in.tfrecord", "-"
    for name in ("in.parquet", "in.tfrecord"):
        ours = COMMAND, ROOT, run.run_dir, folder / name, folder / "out.parquet"
        compare(f"{name} to Parquet, ours over a bare loop", pairs, rows, bare, ours)
    files = run.run_dir, folder / "in.csv", folder / "out.csv"
    both = ((COMMAND, package_parent, *files) for package_parent in (earlier, ROOT))
    compare(f"CSV to CSV, ours over {ROW_BY_ROW}", pairs, rows, *both)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rows", type=int, default=10**6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.pairs, options.rows)
