"""Each `tf.contrib` name is its successor, or an error that says that there is none."""

import copy
import functools
import importlib
import sys

import numpy as np
import pytest
import tensorflow as tf
from graphs import after, assert_close, normal, run, variable_names

from estimator_harness import UsageError
from estimator_harness.compat.tf1.contrib import modules, successors
from estimator_harness.compat.tf1.contrib.unavailable import Unavailable


def named(path):
    return functools.reduce(getattr, path.split("."), tf.contrib)


def test_each_mapped_name_resolves():
    assert [path for path in successors.NAMES if type(named(path)) is Unavailable] == []


def test_each_mapped_module_can_be_imported():
    for path in (*successors.MODULES, *successors.ALIASES):
        module = importlib.import_module(f"tensorflow.contrib.{path}")
        assert type(module) is not Unavailable and module.__all__, path


def test_a_function_hides_the_module_of_its_name_except_in_an_imports_path():
    from tensorflow.contrib.framework.python.ops import arg_scope
    from tensorflow.contrib.framework.python.ops.arg_scope import arg_scope as from_the_module

    assert arg_scope is from_the_module is tf.contrib.slim.arg_scope


def test_each_name_that_is_listed_as_gone_is_unavailable():
    for path in ("opt", "rnn"):
        kinds = {type(named(f"{path}.{name}")) for name in successors.GONE[path].split()}
        assert kinds == {Unavailable}


@pytest.mark.parametrize(
    "use",
    [
        lambda gone: gone(1),
        lambda gone: gone.member(1),
        lambda gone: _subclass(gone)(),
        bool,
        str,
        list,
        lambda gone: gone == "train",
        lambda gone: {gone: 1},
        lambda gone: 2 * gone,
    ],
)
def test_a_name_without_a_successor_raises_when_it_is_used(use):
    from tensorflow.contrib.learn import DNNClassifier

    message = r"tf\.contrib\.learn\.DNNClassifier\S* has no successor .* Use tf\.estimator\.\nIt is"
    with pytest.raises(UsageError, match=message):
        use(DNNClassifier)


def _subclass(base):
    class Child(base):
        pass

    return Child


def test_a_name_without_a_successor_can_be_imported_and_passed_around():
    from tensorflow.contrib.quantize.python import quantize_graph

    params = {"cell": tf.contrib.rnn.NASCell, "ops": quantize_graph}
    assert copy.deepcopy(params)["cell"] is params["cell"]
    assert not isinstance(1, params["cell"])
    assert isinstance(_subclass(params["cell"]), type)


def test_the_error_has_the_line_of_the_use():
    with pytest.raises(UsageError) as raised:
        tf.contrib.layers.scattered_embedding_column("x")
    assert "Use the columns of tf.feature_column." in str(raised.value)
    assert f"{__file__}, line {raised.tb.tb_lineno}." in str(raised.value)


@pytest.mark.parametrize(
    "use",
    [
        lambda: tf.estimator.BoostedTreesClassifier([], 1),
        lambda: tf.contrib.boosted_trees.estimator_batch.estimator.GradientBoostedDecisionTree(),
        lambda: tf.contrib.estimator.boosted_trees_classifier_train_in_memory(),
    ],
)
def test_boosted_trees_name_the_way_forward(use):
    with pytest.raises(UsageError, match="ydf package's GradientBoostedTreesLearner"):
        use()


def test_names_that_never_existed_are_missing():
    assert not hasattr(tf.contrib, "layerz")
    assert not hasattr(tf.contrib.opt, "AdamOptimizer")
    assert not hasattr(tf.contrib.rnn, "MyCell")


def test_without_tf_slim_its_names_say_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf_slim", None)  # How Python marks a module as absent.
    for path, name in (("layers", "layer_norm"), ("training", "create_train_op")):
        with pytest.raises(UsageError, match=r"pip install 'estimator-harness\[tf1\]'"):
            getattr(modules.module.__wrapped__(path), name)()


def test_slims_layers_compute_and_keep_their_variable_names():
    slim, x = tf.contrib.slim, normal(4, 3)
    with tf.contrib.framework.arg_scope(
        [slim.fully_connected], weights_regularizer=slim.l2_regularizer(0.1)
    ):
        dense = tf.contrib.layers.fully_connected(x, 2)
    by_row = tf.contrib.layers.layer_norm(x)
    by_column = tf.contrib.layers.batch_norm(tf.constant(x), epsilon=1e-3)
    assert variable_names() == [
        *("fully_connected/weights", "fully_connected/biases", "LayerNorm/beta", "LayerNorm/gamma"),
        *("BatchNorm/beta", "BatchNorm/moving_mean", "BatchNorm/moving_variance"),
    ]
    penalty = tf.losses.get_regularization_loss()
    weights, *found = run([tf.global_variables()[0], dense, penalty, by_row, by_column])
    expected = [
        np.maximum(x @ weights, 0),
        0.05 * np.sum(weights**2),
        (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True),
        (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3),
    ]
    assert_close(found, expected)


def test_slims_convolutions_run():
    slim, x = tf.contrib.slim, normal(2, 4, 4, 3)
    net = slim.conv2d(x, 2, 1, activation_fn=None)
    net = slim.flatten(slim.dropout(slim.max_pool2d(net, 4), is_training=False))
    found, kernel = run([net, tf.global_variables()[0]])
    assert_close(found, (x @ kernel[0, 0]).max(axis=(1, 2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda loss, step: tf.contrib.layers.optimize_loss(
            loss, step, 0.1, "SGD", clip_gradients=9.0
        ),
        lambda loss, step: tf.contrib.training.create_train_op(
            loss, tf.train.GradientDescentOptimizer(0.1)
        ),
    ],
)
def test_slims_train_ops_take_a_step(make):
    weight, step = tf.Variable(2.0), tf.train.get_or_create_global_step()
    assert_close(after(make(weight**2, step), [weight, step]), [1.6, 1])


def test_slims_metrics_stream():
    value, update = tf.contrib.metrics.streaming_accuracy(
        tf.constant([1, 0, 1, 1]), tf.constant([1, 1, 1, 1])
    )
    with tf.Session() as session:
        session.run(tf.local_variables_initializer())
        session.run(update)
        assert session.run(value) == 0.75


def test_contribs_summaries_are_written(tmp_path):
    summary = tf.contrib.summary
    tf.train.get_or_create_global_step()
    writer = summary.create_file_writer(str(tmp_path))
    with writer.as_default(), summary.always_record_summaries():
        summary.scalar("loss", 0.5, step=3)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            summary.initialize(session=session)
            session.run(summary.all_summary_ops())
            session.run(summary.flush())
    events = tf.train.summary_iterator(str(next(tmp_path.iterdir())))
    found = [(e.step, v.tag, v.simple_value) for e in events for v in e.summary.value]
    assert found == [(3, "loss", 0.5)]
