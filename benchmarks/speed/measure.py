"""Runs one job, and reads its times from outside."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

HERE = Path(__file__).parent


def job(contender, workload, config):
    """Returns the job's metrics, its times in seconds, and its peak memory in MiB."""
    if contender.startswith("pytorch:"):
        return _pytorch(contender.removeprefix("pytorch:"), config["data"]["folder"])
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        folder = f"{scratch}/job"
        command = [sys.executable, HERE / "contenders.py", contender, workload, folder]
        if contender == "horovod_script":
            command[:0] = [Path(sys.executable).with_name("horovodrun"), "-np", "2"]
        if script := re.fullmatch(r"(exec|managed):(\w+)", contender):
            options = ["--managed"] * (script[1] == "managed")
            command[1:3] = ["-m", "estimator_harness", "exec", *options, command[1], script[2]]
        start = time.time()
        process = subprocess.run([*command, json.dumps(config)], stdout=log, stderr=log)
        whole = time.time() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{contender} failed on {workload}:\n{log.read()[-4000:]}")
        result = json.loads(Path(f"{folder}.json").read_text())
        return {"whole": whole, **_from_events(folder, start), **result}


def _pytorch(layer, data):
    def read(name, dtype):
        return tf.io.parse_tensor(tf.io.read_file(f"{data}/criteo.train.{name}"), dtype)

    ids = tf.strings.to_hash_bucket_fast(read("tokens", tf.string), 10_000)
    labels = tf.cast(read("labels", tf.int64), tf.float32)
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file, ids, read("numbers", tf.float32), labels)
        file.flush()
        command = [os.environ["TORCH_PYTHON"], HERE / "pytorch.py", layer, file.name]
        return json.loads(subprocess.check_output(command).splitlines()[-1])


def _from_events(folder, start):
    """Both loops write the model's summaries at steps 1, 101 and so on, so no hook is needed."""
    times = {}
    for path in Path(folder).glob("events.out.tfevents.*"):
        for event in tf.compat.v1.train.summary_iterator(os.fspath(path)):
            if event.summary.value and event.step % 100 == 1:
                times.setdefault(event.step, event.wall_time)
    if not times:
        return {}
    # Validations fall on multiples of 200, so every other window holds steps alone.
    windows = [times[b] - times[a] for a, b in itertools.pairwise(sorted(times)) if a % 200 == 1]
    return {"first_step": times[1] - start, "step": statistics.median(windows) / 100}
