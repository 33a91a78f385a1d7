"""A drawn script that is killed at drawn moments ends with the files of an undisturbed one."""

import collections
import hashlib
import json
import os
import random
import re
import shutil
import time
import uuid
from pathlib import Path

import hypothesis
import pytest
import s3_server
import tensorflow as tf
from hypothesis import strategies

import estimator_harness as eh

SCRIPT = Path(__file__).with_name("statements.py")
CALLS = (
    *("train", "train", "train", "train_another", "train_and_evaluate"),
    *("evaluate", "predict", "read_weights", "export", "export", "export_anew", "export_elsewhere"),
)
FILE_STATEMENTS = (
    *("copy_checkpoint", "copy_over", "copy_by_shell", "copy_export", "move_export"),
    *("remove_export", "read_copy", "read_export", "read_events", "list_files", "append"),
)
# DRAWS=300 runs the long test on so many scripts, and FIRST_DRAW says where it starts.
FIRST_DRAW = int(os.environ.get("FIRST_DRAW", 1000))
MANY = range(FIRST_DRAW, FIRST_DRAW + int(os.environ.get("DRAWS", 20)))


def draw_script(generator):
    statements = ["train"]
    for _ in range(generator.randint(3, 5)):
        statements.append(generator.choice(CALLS))
        statements += generator.choices(FILE_STATEMENTS, k=generator.randint(0, 3))
    return statements


def content_of(path):
    if "tfevents" in path.name:
        events = tf.compat.v1.train.summary_iterator(str(path))
        values = ((event.step, value) for event in events for value in event.summary.value)
        return [(step, value.simple_value) for step, value in values if value.tag == "loss"]
    if path.suffix in (".meta", ".pb", ".pbtxt"):  # Graphs hold paths and counted names.
        return [path.read_bytes()[:1] != b"e"]
    return [hashlib.sha256(path.read_bytes()).hexdigest()]


def files_in(folder):
    """What each file holds. The event files of a folder count as one, and times as alike."""
    found = collections.defaultdict(list)
    for path in sorted(folder.rglob("*")):
        name = re.sub(r"tfevents.*", "", path.relative_to(folder).as_posix())
        if path.is_file() and "harness/" not in name:
            found[re.sub(r"\d{10}", "TIME", name)] += content_of(path)
    return {name: sorted(contents) for name, contents in found.items()}


class Job:
    def __init__(self, forks, folder, statements, bucket):
        self._forks, self._statements, self._bucket = forks, statements, bucket
        self.folder = folder / uuid.uuid4().hex[:8]
        self.folder.mkdir()
        self.out = f"{bucket.url}/{self.folder.name}" if bucket else "out"
        self._ended_at = 0

    def run(self, kill_at=None):
        # Stock names an event file after its second, and would overwrite the last start's.
        time.sleep(max(0, int(self._ended_at) + 1 - time.time()))
        arguments = "--managed", "--set=seed=5", SCRIPT, self.out, *self._statements
        variables = self._bucket.variables if self._bucket else {}
        done = self._forks.run("exec", *arguments, cwd=self.folder, kill_at=kill_at, **variables)
        self._ended_at = time.time()
        return done

    def has_finished(self):
        """A kill may come after the script's end, and a finished script would train on."""
        if not self._bucket:
            return (self.folder / "out/seen.json").exists() and not self._has_journal()
        return self._bucket.fs.exists(f"{self.out}/seen.json") and not self._has_journal()

    def _has_journal(self):
        name = f"{self.out}/harness/journal/command.json"
        return self._bucket.fs.exists(name) if self._bucket else (self.folder / name).exists()

    def files(self):
        if self._bucket:
            s3_server.download(self._bucket, self.out, self.folder / "out")
        return files_in(self.folder)


def check_draw(forks, folder, seed, bucket=None, statements=None):
    generator = random.Random(seed)
    statements = statements or draw_script(generator)
    calm, killed = (Job(forks, folder, statements, bucket) for _ in range(2))
    undisturbed = calm.run().check()
    print(statements, undisturbed.output, sep="\n")
    ticks = undisturbed.ticks
    # The later kills come early in their runs, so that many hit a replay.
    kills = [generator.randint(ticks // 4, ticks), *generator.choices(range(1, ticks // 4), k=2)]
    outputs = []
    for kill_at in (*kills, None):
        if not killed.has_finished():
            outputs.append(done := killed.run(kill_at))
            print(f"With a kill at {kill_at}:", done.output, sep="\n")
            assert done.was_killed or done.status == 0
    assert [each.warnings for each in outputs] == [[]] * len(outputs)
    assert killed.files() == calm.files()
    assert eh.load_run(killed.folder / "out").exact_resume
    for job in (calm, killed):
        shutil.rmtree(job.folder)


@hypothesis.settings(max_examples=2, phases=[hypothesis.Phase.generate])
@hypothesis.given(seed=strategies.integers(0, 2**32))
def test_on_a_disk(seed, forks, tmp_path_factory):
    check_draw(forks, tmp_path_factory.mktemp("draw"), seed)


def test_in_a_bucket(forks, bucket, tmp_path):
    statements = [
        "train",
        "export_anew",
        "copy_checkpoint",
        "list_files",
        "predict",
        "train",
        "read_copy",
    ]
    check_draw(forks, tmp_path, 0, bucket, statements)


@pytest.mark.slow
@pytest.mark.parametrize("seed", MANY)
def test_many_on_a_disk(seed, forks, tmp_path):
    check_draw(forks, tmp_path, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", MANY)
def test_many_in_a_bucket(seed, forks, bucket, tmp_path):
    check_draw(forks, tmp_path, seed, bucket)


@pytest.mark.slow
def test_a_script_on_the_flights_is_killed_ten_times(forks, tmp_path):
    """The seed is drawn, and the undisturbed run gets it from the killed one."""
    arguments = SCRIPT.with_name("late_flights.py"), "out"
    killed, calm, generator = tmp_path / "killed", tmp_path / "calm", random.Random(0)
    killed.mkdir(), calm.mkdir()
    for _ in range(10):
        kill_at = generator.randint(60, 220)
        done = forks.run("exec", "--managed", *arguments, cwd=killed, kill_at=kill_at)
        assert done.was_killed and done.warnings == [], done.output
    assert forks.run("exec", "--managed", *arguments, cwd=killed).check().warnings == []
    seed = f"--config={killed / 'out/harness/seed.yaml'}"
    forks.run("exec", "--managed", seed, *arguments, cwd=calm).check()

    assert "out/best/saved_model.pb" in files_in(calm)
    assert files_in(killed) == files_in(calm)
    assert len(json.loads((killed / "out/harness/run.json").read_text())["restarts"]) >= 5
