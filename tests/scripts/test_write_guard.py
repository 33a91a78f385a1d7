"""A follower repeats rank 0's lines of the script, and must not repeat their effects."""

import sys

import support

PROGRAM = """
import bz2, os, pathlib, shutil, tempfile
import estimator_harness
import numpy as np
import pytest
import tensorflow as tf
from estimator_harness.compat.patches import file_writes
from estimator_harness.scripts.write_guard import WriteGuard

np.savetxt("log.copy", [1])
os.remove("log.copy")
guard = WriteGuard(1)
file_writes.install(guard)
with open("log.txt", "a") as file:
    file.write("again")
os.close(os.open("log.txt", os.O_WRONLY | os.O_APPEND))
assert open("log.txt").read() == "first"
pathlib.Path("log.txt").write_text("own")
assert open("log.txt").read() == tf.io.gfile.GFile("log.txt").read() == "own"
guard.catch_up()
assert open("log.txt").read() == "first"
np.savetxt("log.txt", [1])
bz2.open("log.txt", "a").close()
with tf.io.gfile.GFile("log.txt", "w") as file:
    file.write("again")
with tf.io.TFRecordWriter("data/records") as writer:
    writer.write(b"again")
np.save("data/array.npy", [1])
os.makedirs("data", exist_ok=True)
os.mkdir("data")
shutil.rmtree("data")
tf.io.gfile.rmtree("data")
os.remove("log.txt")

pathlib.Path("download.part").write_text("again")
os.replace("download.part", "log.txt")
with tempfile.TemporaryDirectory() as folder:
    pathlib.Path(folder, "own").write_text("own")
    assert pathlib.Path(folder, "own").read_text() == "own"
with guard.creating_nothing():
    pathlib.Path("progress.txt").write_text("rank 0 is about to write this")
guard.is_cluster_task = True
with pytest.raises(FileExistsError):
    os.mkdir("data")
"""


def test_files_that_exist_stay_as_rank_0_left_them(tmp_path):
    (tmp_path / "data").mkdir()
    names = ["data/array.npy", "data/records", "log.txt"]
    for name in names:
        (tmp_path / name).write_text("first")

    process = support.run_process(sys.executable, "-c", PROGRAM, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    left = {str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()}
    assert left == dict.fromkeys(names, "first")
