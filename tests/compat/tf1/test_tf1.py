"""TensorFlow 1 mode. It lasts for a whole process, so each test that turns it on starts one."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, command, run_process, weights

import estimator_harness as eh
from estimator_harness.compat.tf1 import mode

pytestmark = pytest.mark.usefixtures("fresh_processes")

CHECKS = Path(__file__).with_name("checks")

ROWS = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
LABELS = ROWS @ np.float32([1, -2, 3])

MODEL = f"""
import tensorflow as tf
from tensorflow.contrib import layers

def input_fn(shards=1, index=0):
    rows = tf.data.Dataset.from_tensor_slices(({ROWS.tolist()}, {LABELS.tolist()}))
    return rows.shard(shards, index).apply(tf.contrib.data.batch_and_drop_remainder(4 // shards))

def model_fn(features, labels, mode, params):
    start = tf.constant_initializer(params.get("start", 0.5))
    kernel = tf.get_variable("kernel", [features.shape[1].value], initializer=start)
    loss = tf.losses.mean_squared_error(labels, tf.tensordot(features, kernel, 1))
    loss += layers.l2_regularizer(0.2)(kernel)
    optimizer = params["wrap"](tf.train.MomentumOptimizer(0.05, 0.9))
    step = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
"""


def kernel_after(steps):
    """What MODEL must learn, by NumPy."""
    kernel, velocity = np.full(3, 0.5), np.zeros(3)
    for rows, labels in zip(ROWS.reshape(-1, 4, 3)[:steps], LABELS.reshape(-1, 4), strict=False):
        velocity = 0.9 * velocity + 2 * rows.T @ (rows @ kernel - labels) / 4 + 0.2 * kernel
        kernel = kernel - 0.05 * velocity
    return pytest.approx(kernel, abs=1e-5)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old_model.py").write_text(MODEL)
    return tmp_path


def test_the_checks_pass_in_a_module_that_exec_runs():
    done = run_process(*COMMAND, "exec", "--tf1", "-m", "pytest", CHECKS)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"(?m)^\d+ passed(, \d+ warnings?)? in ", done.stdout), done.stdout


SCRIPT = """
import json, sys
is_loaded = "tensorflow" in sys.modules  # A script may first set the variables that it reads.
import keras
import tensorflow as tf
import old_model

tf.flags.DEFINE_integer("steps", None, "")

def main(_):
    estimator = tf.estimator.Estimator(old_model.model_fn, "out", params={"wrap": lambda x: x})
    estimator.train(old_model.input_fn, steps=tf.flags.FLAGS.steps)
    print(json.dumps({
        "kernel": estimator.get_variable_value("kernel").tolist(),
        "was loaded": is_loaded,
        "eager": tf.executing_eagerly(),
        "keras": [keras.__version__[0], keras.layers.Dense is tf.keras.layers.Dense],
    }))
    return 7

if __name__ == "__main__":
    tf.app.run()
"""


def test_a_script_trains_with_its_own_flags_and_status_and_has_keras_2(folder):
    (folder / "script.py").write_text(SCRIPT)
    done = run_process(*COMMAND, "exec", "--tf1", "script.py", "--steps=5", cwd=folder)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == {
        "kernel": kernel_after(5),
        "was loaded": False,
        "eager": False,
        "keras": ["2", True],
    }


TRIAL = """
import estimator_harness as eh

eh.enable_tf1()

import tensorflow as tf
import old_model

class Old(eh.EstimatorTrial):
    def build_estimator(self):
        params = {"wrap": self.context.wrap_optimizer}
        return tf.estimator.Estimator(old_model.model_fn, params=params)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(lambda: self.context.wrap_dataset(old_model.input_fn()))

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(old_model.input_fn)
"""


def test_a_trial_enables_the_mode_for_itself_and_what_it_imports(folder, run_dir):
    (folder / "trial.py").write_text(TRIAL)
    arguments = [folder / "trial.py", f"--run_dir={run_dir}", "--set=max_steps=6"]
    done = run_process(*COMMAND, "train", *arguments)
    assert done.returncode == 0, done.stderr
    assert weights(eh.load_run(run_dir))["kernel"] == kernel_after(6)


HOROVOD_SCRIPT = """
import tensorflow as tf
import horovod.tensorflow as hvd
import old_model

hvd.init()
# The ranks start apart, so only the broadcast can bring them together.
params = {"wrap": hvd.DistributedOptimizer, "start": 0.5 + hvd.rank()}
estimator = tf.estimator.Estimator(old_model.model_fn, f"rank{hvd.rank()}", params=params)
estimator.train(
    lambda: old_model.input_fn(hvd.size(), hvd.rank()),
    steps=6,
    hooks=[hvd.BroadcastGlobalVariablesHook(0)],
)
"""


@pytest.mark.horovod
def test_a_script_with_horovods_own_calls_runs_under_horovodrun(folder):
    (folder / "script.py").write_text(HOROVOD_SCRIPT)
    launcher = [Path(sys.executable).with_name("horovodrun"), "-np", 2, "-H", "localhost:2"]
    done = run_process(*launcher, *COMMAND, "exec", "--tf1", "script.py", cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    for rank in range(2):
        assert weights(folder / f"rank{rank}")["kernel"] == kernel_after(6)


@pytest.fixture
def error_without_the_flag(tmp_path, monkeypatch, capsys):
    def run(line):
        (tmp_path / "script.py").write_text(f"import tensorflow as tf\n{line}\n")
        assert command("exec", tmp_path / "script.py") == 1
        return capsys.readouterr().err

    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return run


@pytest.mark.parametrize(
    ("line", "kind", "name"),
    [
        ("tf.placeholder", "AttributeError", "placeholder"),
        ("tf.train.AdamOptimizer", "AttributeError", "train.AdamOptimizer"),
        ("tf.losses.softmax_cross_entropy", "AttributeError", "losses.softmax_cross_entropy"),
        ("tf.summary.FileWriter", "AttributeError", "summary.FileWriter"),
        ("tf.estimator.inputs", "AttributeError", "estimator.inputs"),
        ("tf.compat.v1.contrib.layers", "AttributeError", "contrib"),
        ("from tensorflow import gfile", "ImportError", "gfile"),
        ("import tensorflow.contrib.slim", "ModuleNotFoundError", "contrib"),
    ],
)
def test_a_script_that_fails_on_an_old_name_is_told_of_the_flag(
    line, kind, name, error_without_the_flag
):
    *_, error, last = error_without_the_flag(line).splitlines()
    hint = f"tf.{name} is a TensorFlow 1 name. Run the script with: estimator-harness exec --tf1"
    assert (error.partition(":")[0], last) == (kind, hint)


@pytest.mark.parametrize(
    ("module", "name"), [("training", "tracking"), ("util.tf_export", "estimator_export")]
)
def test_a_script_that_fails_on_a_moved_private_name_is_told_of_the_flag(
    module, name, error_without_the_flag
):
    last = error_without_the_flag(f"from tensorflow.python.{module} import {name}").splitlines()[-1]
    assert last.startswith(f"tensorflow.python.{module}.{name} is a TensorFlow 1 name. Run the")


# NumPy 2 has a message of its own for the names that it removed.
NUMPY_ALIAS = "numpy.asscalar" if hasattr(np, "NINF") else "numpy.NINF"


@pytest.mark.parametrize("name", ["collections.Mapping", "numpy.float", NUMPY_ALIAS])
def test_a_script_that_fails_on_a_dropped_alias_is_told_of_the_flag(name, error_without_the_flag):
    last = error_without_the_flag(f"import collections, numpy; {name}").splitlines()[-1]
    assert last.startswith(f"{name} was removed, and TensorFlow 1 mode puts it back. Run the")


@pytest.mark.parametrize("line", ["tf.placeholdr", "import os; os.flags", "import tensorflow.zz"])
def test_other_mistakes_get_no_hint(line, error_without_the_flag):
    last = error_without_the_flag(line).splitlines()[-1]
    assert last.startswith(("AttributeError: module", "ModuleNotFoundError: No module"))


def test_a_trial_that_fails_on_an_old_name_is_told_of_the_call(tmp_path, run_dir):
    (tmp_path / "old_trial.py").write_text("import tensorflow as tf\ntf.logging.info('loaded')\n")
    with pytest.raises(eh.UsageError, match=r"tf\.logging is a TensorFlow 1 name\. Call eh\.enab"):
        eh.train(str(tmp_path / "old_trial.py"), run_dir=run_dir)


def test_the_mode_is_refused_once_tensorflow_2_is_in_use(tmp_path, run_dir):
    (tmp_path / "late_trial.py").write_text(
        "import tensorflow as tf\nimport estimator_harness as eh\neh.enable_tf1()\n"
    )
    with pytest.raises(eh.UsageError, match=r"came too late: .*\.py has already imported"):
        eh.train(str(tmp_path / "late_trial.py"), run_dir=run_dir)
    assert not mode.is_enabled()
