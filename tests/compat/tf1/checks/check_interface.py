"""`import tensorflow` and `import keras` give what they gave with TensorFlow 1.15."""

import collections
import importlib
import inspect
import pickle
import pydoc
import sys

import numpy as np
import pytest
import tensorflow as tf
from graphs import assert_close, normal, run, variable_names


def test_the_version_is_that_of_the_interface():
    assert tf.__version__ == tf.VERSION == tf.version.VERSION == "1.15.5"
    assert sys.modules["tensorflow"].__version__.startswith("2.")


def test_each_form_of_import_gives_the_same_names():
    import tensorflow.compat.v1 as v1
    import tensorflow.contrib.slim as slim
    import tensorflow.train
    from tensorflow import flags, gfile
    from tensorflow.contrib.layers import l2_regularizer
    from tensorflow.train import AdamOptimizer

    assert importlib.import_module("tensorflow") is __import__("tensorflow") is tensorflow is tf
    assert (flags, gfile, AdamOptimizer) == (v1.flags, v1.gfile, v1.train.AdamOptimizer)
    assert slim is tf.contrib.slim is v1.contrib.slim
    assert l2_regularizer is slim.l2_regularizer
    assert tf.estimator.DNNClassifier is v1.estimator.DNNClassifier
    assert tf.estimator.DNNClassifier is not tf.compat.v2.estimator.DNNClassifier
    with pytest.raises(ModuleNotFoundError):
        import tensorflow.no_such_module


def test_variables_are_references_unless_resources_are_asked_for():
    assert tf.Variable(1.0).op.type == tf.get_variable("v", []).op.type == "VariableV2"
    assert tf.get_variable("r", [], use_resource=True).op.type == "VarHandleOp"


def test_control_flow_is_made_of_switches():
    x = tf.placeholder(tf.int32, [])
    result = tf.cond(x > 0, lambda: tf.while_loop(lambda i: i < 9, lambda i: i * 2, [x]), lambda: x)
    kinds = {op.type for op in tf.get_default_graph().get_operations()}
    assert {"Switch", "Merge", "Enter"} <= kinds
    assert run(result, {x: 3}) == 12


def test_shapes_have_dimensions_and_tensors_can_be_keys():
    x = tf.placeholder(tf.float32, [None, 3])
    assert [each.value for each in x.shape] == [None, 3]
    assert (x == x + 0) is False


def test_datasets_have_iterators():
    assert run(tf.data.Dataset.range(4, 9).make_one_shot_iterator().get_next()) == 4


def test_layers_use_variable_scopes():
    x = normal(2, 3)
    with tf.variable_scope("net", reuse=tf.AUTO_REUSE):
        first, second = (tf.layers.dense(tf.constant(x), 4, name="top") for _ in range(2))
    assert variable_names() == ["net/top/kernel", "net/top/bias"]
    first, second, kernel = run([first, second, tf.global_variables()[0]])
    assert_close([first, second], [x @ kernel] * 2)


def test_a_layer_can_be_applied():
    layer, x = tf.layers.Dense(2), normal(2, 3)
    found, kernel = run([layer.apply(tf.constant(x)), layer.kernel])
    assert_close(found, x @ kernel)


def test_private_modules_have_their_old_names():
    from tensorflow.python.estimator import model_fn
    from tensorflow.python.framework import ops, tensor_shape
    from tensorflow.python.keras.layers import Dense
    from tensorflow.python.layers import base, core, normalization
    from tensorflow.python.ops import array_ops, control_flow_ops, rnn_cell_impl, variables
    from tensorflow.python.tpu import tpu_estimator
    from tensorflow.python.training.tracking import tracking, util
    from tensorflow.python.util import nest

    assert (base.Layer, core.Dense) == (tf.layers.Layer, tf.layers.Dense)
    assert normalization.BatchNormalization is tf.layers.BatchNormalization
    assert Dense is tf.keras.layers.Dense
    assert rnn_cell_impl.LSTMCell is tf.nn.rnn_cell.LSTMCell
    assert rnn_cell_impl.DropoutWrapper is tf.nn.rnn_cell.DropoutWrapper
    assert model_fn.EstimatorSpec is tf.estimator.EstimatorSpec
    assert tpu_estimator.TPUEstimator is tf.estimator.tpu.TPUEstimator
    assert (ops.Tensor, ops.IndexedSlices) == (tf.Tensor, tf.IndexedSlices)
    assert (array_ops.stack, control_flow_ops.cond) == (tf.stack, tf.cond)
    assert isinstance(tf.Variable(1), variables.RefVariable)
    assert issubclass(util.Checkpoint, tracking.AutoTrackable)
    assert tensor_shape.matrix(2, 3).as_list() == [2, 3]
    assert nest.is_sequence([1]) and not nest.is_sequence("text")


def test_a_device_function_can_change_a_device_spec():
    from tensorflow.python.framework import device

    spec = device.DeviceSpec.from_string("/job:worker")
    spec.merge_from(device.DeviceSpec.from_string("/cpu:0"))
    assert device.canonical_name(spec) == "/job:worker/device:CPU:0"


def test_a_class_can_be_located_by_its_name():
    assert pydoc.locate("tensorflow.nn.rnn_cell.LSTMCell") is tf.nn.rnn_cell.LSTMCell
    assert pydoc.locate("tensorflow.contrib.rnn.GRUCell") is tf.nn.rnn_cell.GRUCell
    assert pydoc.locate("tensorflow.nn.rnn_cell.NoSuchCell") is None


def test_copies_of_tensorflows_own_files_find_their_helpers():
    from tensorflow.python.distribute import distribution_strategy_context
    from tensorflow.python.saved_model import utils_impl
    from tensorflow.python.util.tf_export import estimator_export

    assert estimator_export("estimator.copied")(lambda: 3)() == 3
    assert distribution_strategy_context.get_strategy() is tf.distribute.get_strategy()
    assert utils_impl.get_variables_path("export") == "export/variables/variables"


def test_each_moved_module_loads():
    from estimator_harness.compat.tf1 import private_modules

    for path in private_modules._MOVED:
        assert importlib.import_module(f"tensorflow.{path}").__all__, path


def test_pywrap_reads_checkpoints(tmp_path):
    from tensorflow.python import pywrap_tensorflow

    tf.get_variable("v", initializer=[1.0, 2.0])
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        prefix = tf.train.Saver().save(session, str(tmp_path / "model"))
    for module in (pywrap_tensorflow, tf.pywrap_tensorflow):
        assert module.NewCheckpointReader(prefix).get_tensor("v").tolist() == [1, 2]


def test_keras_is_keras_2_with_its_old_paths():
    import keras
    import keras.backend as K
    from keras.engine.topology import Layer
    from keras.layers.core import Dense
    from keras.layers.normalization import BatchNormalization
    from keras.utils.np_utils import to_categorical

    assert keras.__version__.startswith("2.")
    assert (keras.Model, Layer, Dense) == (
        tf.keras.Model,
        tf.keras.layers.Layer,
        keras.layers.Dense,
    )
    assert BatchNormalization is tf.keras.layers.BatchNormalization
    assert keras.optimizers.Adam is tf.keras.optimizers.Adam
    assert K.get_session is tf.keras.backend.get_session
    assert to_categorical([1], 2).tolist() == [[0, 1]]


def test_a_keras_model_fits():
    import keras

    model, x = keras.Sequential([keras.layers.Dense(1, input_shape=[3])]), normal(16, 3)
    model.compile(keras.optimizers.SGD(lr=0.3), "mse")
    model.fit(x, x.sum(1), epochs=60, verbose=0)
    assert np.abs(model.get_weights()[0] - 1).max() < 0.01


def test_pickles_keep_the_real_names():
    values = [tf.float32, tf.TensorShape([2]), tf.estimator.ModeKeys]
    assert pickle.loads(pickle.dumps(values)) == values


def test_the_dropped_aliases_of_python_and_numpy_are_back():
    assert collections.Mapping is collections.abc.Mapping
    assert inspect.getargspec(lambda a, b=1, **c: 0) == (["a", "b"], None, "c", (1,))
    assert (np.float, np.int, np.object, np.Inf) == (float, int, object, float("inf"))
    with pytest.raises(ValueError, match="keyword-only"):
        inspect.getargspec(lambda *, a: 0)


def test_numpys_functions_have_their_old_names_and_keywords():
    assert (np.alltrue([1, 0]), np.asscalar(np.ones(1)), np.trapz([1, 3])) == (False, 1, 2)
    assert np.quantile([1, 2], 0.4, interpolation="nearest") == 1
    assert np.percentile([1, 2], 40, method="higher") == 2
    assert np.reshape([1, 2], newshape=[2, 1]).shape == np.reshape([1, 2], [2, 1]).shape == (2, 1)
    assert pickle.loads(pickle.dumps(np.quantile)) is np.quantile
