"""What `tf.contrib.feature_column` had beyond the sequence columns of `tf.feature_column`."""

import dataclasses
from typing import Any

import tensorflow as tf
from tensorflow.python.feature_column import feature_column as core
from tensorflow.python.feature_column.feature_column_v2 import FeatureTransformationCache

v1 = tf.compat.v1


@dataclasses.dataclass(frozen=True)
class _SequenceNumericColumn(core._SequenceDenseColumn):
    """Gives TensorFlow's column the older interface, which `make_parse_example_spec` asks for."""

    column: Any

    name = key = property(lambda self: self.column.name)
    _parse_example_spec = property(lambda self: self.column.parse_example_spec)
    _variable_shape = property(lambda self: self.column.variable_shape)

    def _transform_feature(self, inputs: Any) -> Any:
        return inputs.get(self.name)

    def _get_sequence_dense_tensor(self, inputs: Any, **_: Any) -> Any:
        cache = FeatureTransformationCache({self.name: inputs.get(self)})
        return self.column.get_sequence_dense_tensor(cache, None)


def sequence_numeric_column(
    key: str,
    shape: Any = (1,),
    default_value: Any = 0.0,
    dtype: Any = tf.float32,
    normalizer_fn: Any = None,
) -> Any:
    return _SequenceNumericColumn(
        v1.feature_column.sequence_numeric_column(key, shape, default_value, dtype, normalizer_fn)
    )


def sequence_input_layer(
    features: Any, feature_columns: Any, weight_collections: Any = None, trainable: bool = True
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the columns side by side, as [batch, time, depth], and each row's length."""
    columns = core._normalize_feature_columns(feature_columns)
    if others := [
        column.name for column in columns if not isinstance(column, core._SequenceDenseColumn)
    ]:
        raise ValueError(
            f"{others} are not dense sequence columns. Wrap a sequence_categorical_column in an "
            "embedding_column or an indicator_column."
        )
    inputs, blocks, lengths = core._LazyBuilder(features), [], []
    with v1.variable_scope(None, "sequence_input_layer"):
        for column in sorted(columns, key=lambda column: column.name):
            with v1.variable_scope(None, column._var_scope_name):
                block, length = column._get_sequence_dense_tensor(
                    inputs, weight_collections=weight_collections, trainable=trainable
                )
                depth = column._variable_shape.num_elements()
                blocks.append(tf.reshape(block, [tf.shape(block)[0], tf.shape(block)[1], depth]))
                lengths.append(length)
        message = "The sequence columns of a row must have the same length."
        checks = [
            v1.assert_equal(lengths[0], other_length, message=message)
            for other_length in lengths[1:]
        ]
        with tf.control_dependencies(checks):
            return tf.concat(blocks, axis=2), tf.identity(lengths[0])
