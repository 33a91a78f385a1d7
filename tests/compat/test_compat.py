"""tf.estimator on whichever TensorFlow is installed. Import order is the point, hence processes."""

import json
import os
import sys

import pytest
import tensorflow as tf
from models import batches, model_fn, trial_of, v1
from support import COMMAND, TESTS, run_process

import estimator_harness as eh
from estimator_harness.compat import versions

IS_RESTORED = not versions.has_estimator(tf.__version__)

EVERY_WAY = """
import tensorflow as tf
import tensorflow.estimator
import tensorflow.compat.v1 as v1
import tensorflow.compat.v1.estimator.tpu
from tensorflow import estimator, keras
from tensorflow.compat.v1.estimator import DNNClassifier
from tensorflow.compat.v2 import estimator as v2_estimator
from tensorflow.estimator import Estimator, export
from tensorflow.estimator.export import ServingInputReceiver
from tensorflow.keras.layers import Dense
from tensorflow.python.estimator import model_fn
from tensorflow.python.estimator.canned import head
from tensorflow.python.estimator.estimator import Estimator as Private

assert Estimator is tf.estimator.Estimator is estimator.Estimator is v2_estimator.Estimator
assert DNNClassifier is v1.estimator.DNNClassifier is tf.compat.v1.estimator.DNNClassifier
assert DNNClassifier is not tf.estimator.DNNClassifier and issubclass(Estimator, Private)
assert model_fn.EstimatorSpec is tf.estimator.EstimatorSpec and head._Head
assert Dense is tf.keras.layers.Dense is keras.layers.Dense
assert tf.optimizers.legacy.SGD is tf.keras.optimizers.legacy.SGD and tf.losses.Reduction.NONE
assert v1.layers.dense and v1.nn.rnn_cell.GRUCell and tf.keras.estimator.model_to_estimator
assert tf.data.experimental.CheckpointInputPipelineHook and v1.estimator.tpu.TPUEstimator

data = lambda: tf.data.Dataset.from_tensors(({"x": [[1.0]]}, [1])).repeat(3)
Classifier = tf.estimator.LinearClassifier
assert Classifier([tf.feature_column.numeric_column("x")]).train(data).evaluate(data)["accuracy"]
import keras
print(keras.__version__)
"""


@pytest.mark.parametrize("before", ["", "import tensorflow; from tensorflow.keras import layers"])
def test_every_way_in_works_in_either_order(before, tmp_path):
    program = f"{before}\nimport estimator_harness\n{EVERY_WAY}"
    done = run_process(sys.executable, "-c", program, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("3." if IS_RESTORED else "2.15")


@pytest.mark.usefixtures("fresh_processes")
def test_exec_runs_a_script_with_its_arguments_and_status(tmp_path):
    (tmp_path / "sibling.py").write_text("STATUS = 7")
    (tmp_path / "script.py").write_text(
        "import sys, sibling, tensorflow as tf\n"
        "print(__name__, sys.argv[1:], tf.estimator.ModeKeys.TRAIN)\n"
        "sys.exit(sibling.STATUS)\n"
    )
    done = run_process(*COMMAND, "exec", tmp_path / "script.py", "--help", "--flagfile=x")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--help', '--flagfile=x'] train\n")


@pytest.mark.usefixtures("installed_keras")
def test_a_bare_keras_layer_is_keras_2_or_refused_with_the_fix(run_dir):
    import keras

    def model(features, labels, mode):
        return model_fn({**features, "x": keras.layers.Dense(4)(features["x"])}, labels, mode)

    if IS_RESTORED:
        with pytest.raises(eh.UsageError, match=r"Keras 3 Dense.*from tensorflow import keras"):
            eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir)
        assert keras.layers.Dense(2)(tf.ones([1, 1])).shape == (1, 2)
    else:
        assert eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir).step == 1
        assert "estimator_harness.compat.restore.namespaces" not in sys.modules


def test_real_tpus_are_refused(run_dir):
    def make():
        config = v1.estimator.tpu.RunConfig()
        return v1.estimator.tpu.TPUEstimator(
            lambda features, params: None, config=config, train_batch_size=8
        )

    with pytest.raises((NotImplementedError, eh.UsageError), match=r"real TPUs.*use_tpu=False"):
        eh.train(trial_of(estimator=make), run_dir=run_dir)


def test_a_coordinator_cluster_is_refused_where_it_is_gone(monkeypatch):
    cluster = {"cluster": {"worker": ["localhost:1"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    if IS_RESTORED:
        with pytest.raises(NotImplementedError, match="distribute-coordinator"):
            tf.estimator.RunConfig(train_distribute=strategy)
    else:
        assert tf.estimator.RunConfig(train_distribute=strategy).train_distribute is strategy


def test_an_unsupported_tensorflow_gets_the_fix():
    with pytest.raises(eh.UsageError, match=r"runs on 2\.15 to 2\.22.*pip install"):
        versions.check_tensorflow("2.14.1")


def test_the_input_pipeline_hook_resumes_a_stock_estimator(tmp_path):
    def model(features, labels, mode):
        last = v1.get_variable("last", initializer=tf.constant(0, tf.int64))
        step = v1.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=tf.group(step, last.assign(features))
        )

    estimator = tf.estimator.Estimator(model, str(tmp_path))
    for _ in range(2):
        hook = tf.data.experimental.CheckpointInputPipelineHook(estimator)
        estimator.train(lambda: tf.data.Dataset.range(99), [hook], steps=4)
    assert estimator.get_variable_value("last") == 7


def test_the_input_pipeline_hook_is_left_out_of_a_trial(run_dir):
    estimator = tf.estimator.Estimator(model_fn)
    hook = tf.data.experimental.CheckpointInputPipelineHook(estimator)
    trial = trial_of(None, batches, estimator=lambda: estimator, hooks=[hook])
    assert eh.train(trial, {"max_steps": 2}, run_dir=run_dir).step == 2
    assert not list(run_dir.glob("input*"))


def test_a_model_that_turns_v2_behaviour_off(tmp_path):
    (tmp_path / "old.py").write_text(
        "import tensorflow.compat.v1 as tf, models\n"
        "tf.disable_v2_behavior()\n"
        "class Old(models.Flexible): pass"
    )
    settings = "--set=hyperparameters={global_batch_size: 8, dropout: 0.5, export: true}"
    variables = {**os.environ, "PYTHONPATH": str(TESTS)}
    done = run_process(
        *COMMAND, "check", "old.py", settings, "--set=max_steps=9", cwd=tmp_path, env=variables
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-6:] == ["exports", "raw", "resume", "exact", "workers", "ready"]
