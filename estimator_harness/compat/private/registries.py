"""The functions and classes that TensorFlow and Keras find by a name or a type."""

import sys
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops, tensor_conversion_registry


def registered() -> list[Any]:
    gradients, keras_module = ops._gradient_registry, tf.keras.utils.get_custom_objects.__module__
    in_scope = vars(sys.modules[keras_module]._THREAD_LOCAL_CUSTOM_OBJECTS)
    conversions = tensor_conversion_registry._tensor_conversion_func_registry.values()
    return [
        *map(gradients.lookup, gradients.list()),
        *tf.keras.utils.get_custom_objects().values(),
        *in_scope.values(),
        *(convert for pairs in conversions for _, convert in pairs),
    ]
