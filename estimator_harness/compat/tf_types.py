"""Names for TensorFlow's objects in annotations.

TensorFlow ships no types, and its classes differ between versions, so these only tell a reader
what is expected. Importing this module does not import TensorFlow.
"""

from typing import Any, TypeAlias

Estimator: TypeAlias = Any
EstimatorSpec: TypeAlias = Any
TrainSpec: TypeAlias = Any
EvalSpec: TypeAlias = Any
RunConfig: TypeAlias = Any
# A `tf.compat.v1.Session`, or one of the wrappers that Estimator puts around it.
Session: TypeAlias = Any
SessionConfig: TypeAlias = Any
# A `SessionRunHook`.
Hook: TypeAlias = Any
# What a hook receives and returns.
Coordinator: TypeAlias = Any
SessionRunContext: TypeAlias = Any
SessionRunArgs: TypeAlias = Any
Saver: TypeAlias = Any
Optimizer: TypeAlias = Any
Variable: TypeAlias = Any
Dataset: TypeAlias = Any
FeatureColumn: TypeAlias = Any
KerasModel: TypeAlias = Any
