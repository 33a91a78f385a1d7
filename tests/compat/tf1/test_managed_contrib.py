"""A script that is built from `tf.contrib` trains under `--managed` as it does without."""

import json

import pytest
from support import COMMAND, run_process

pytestmark = pytest.mark.any_stack

MODEL = """
import tensorflow as tf
from tensorflow.contrib import layers, opt, rnn, seq2seq

def input_fn():
    words = [[(row + step) % 5 for step in range(3)] for row in range(4)]
    return tf.data.Dataset.from_tensors({"words": words, "topic": list("abca")}).repeat()

def model_fn(features, mode):
    tf.get_variable_scope().set_initializer(tf.random_normal_initializer(seed=1))
    words, topic = features["words"], layers.sparse_column_with_keys("topic", list("abc"))
    state = layers.input_from_feature_columns(features, [layers.one_hot_column(topic)])
    inputs = layers.embed_sequence(words, 5, 3)
    cell = seq2seq.AttentionWrapper(rnn.GRUCell(3), seq2seq.LuongAttention(3, inputs), 5)
    helper = seq2seq.TrainingHelper(inputs, tf.fill([4], 3))
    first = cell.zero_state(4, tf.float32).clone(cell_state=state)
    outputs, _, _ = seq2seq.dynamic_decode(seq2seq.BasicDecoder(cell, helper, first))
    loss = seq2seq.sequence_loss(outputs.rnn_output, words, tf.ones([4, 3]))
    if mode != "train":
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    optimizer = opt.MovingAverageOptimizer(opt.NadamOptimizer(0.05))
    step = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

assert tf.__version__ == "1.15.5"
"""

SCRIPT = """
import sys
import tensorflow as tf
from tensorflow.contrib.learn import Experiment, learn_runner
from zoo import model

def experiment_fn(output_dir):
    config = tf.estimator.RunConfig(output_dir, save_checkpoints_steps=6)
    estimator = tf.estimator.Estimator(model.model_fn, config=config)
    return Experiment(estimator, model.input_fn, model.input_fn, train_steps=12, eval_steps=1)

metrics, _ = learn_runner.run(experiment_fn, sys.argv[1])
print([float(metrics["loss"]), int(metrics["global_step"])])
"""


@pytest.mark.slow
def test_an_experiment_in_its_own_package_trains_alike(tmp_path, monkeypatch):
    # The package says that it needs TensorFlow 2, but it is the script's own.
    files = {
        "zoo/__init__.py": "",
        "zoo/model.py": MODEL,
        "zoo/job.py": SCRIPT,
        "zoo-1.dist-info/RECORD": "zoo/__init__.py,,\n",
        "zoo-1.dist-info/METADATA": "Name: zoo\nRequires-Dist: tensorflow>=2.1; extra == 'cpu'\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    results = []
    for name, flags in (("plain", []), ("managed", ["--managed"])):
        done = run_process(*COMMAND, "exec", "--tf1", *flags, "zoo/job.py", name, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        results.append(json.loads(done.stdout.splitlines()[-1]))
    (loss, step), managed = results
    assert loss < 1.4 and step == 12  # Guessing gives 1.6.
    assert managed == [pytest.approx(loss, rel=1e-3), 12]
