"""All that a model's graph follows from, besides its input."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.patches import file_events
from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import estimators, evaluations, registries
from estimator_harness.compat.tf_types import Estimator
from estimator_harness.graphs import ancestry
from estimator_harness.objects import purity
from estimator_harness.objects.members import Members

_OPTIMIZERS = (tf.compat.v1.train.Optimizer, tf.keras.optimizers.legacy.Optimizer)


def in_python(estimator: Estimator, mode: str) -> list[Any] | None:
    """The code and the data. None unless the model_fn is known to do no more than build a graph."""
    v1, backend = tf.compat.v1, tf.keras.backend
    settings = [backend.floatx(), backend.epsilon(), backend.image_data_format()]
    settings += [tf.keras.mixed_precision.global_policy().name]
    settings += [v1.resource_variables_enabled(), v1.control_flow_v2_enabled()]
    # A canned Estimator uses its optimizers for training alone.
    skips_optimizers = estimators.is_canned(estimator) and mode != tf.estimator.ModeKeys.TRAIN
    unread = (evaluations.SharedTables, *_OPTIMIZERS * skips_optimizers)
    model_fn, params = estimators.given_model_fn(estimator), estimators.given_params(estimator)
    # A model_fn needs only a string to call such code, as with `gradient_override_map`.
    is_users = Members([model_fn]).is_users
    named = [code for code in registries.registered() if is_users(getattr(code, "__module__", ""))]
    return purity.snapshot([model_fn, params, estimator.config, settings, named], unread=unread)


def in_files(table_ops: Iterable[tf.Operation]) -> list[bytes] | None:
    """The checksum of each file that fills a table. None if they are not known."""
    found = []
    for op in ancestry.in_order(table_ops):
        if op.type.startswith("InitializeTableFromTextFile"):
            path = tf.get_static_value(op.inputs[1])
            if path is None or not tf.io.gfile.exists(path := np.asarray(path).item()):
                return None
            with tf.io.gfile.GFile(path, "rb") as file:
                found.append(hashlib.sha256(file.read()).digest())
        elif "File" in op.type or "Dataset" in op.type:
            return None
    return found


class FileUse:
    """Whether the model_fn has used a file, as one of a library's functions may do unasked."""

    def __init__(self) -> None:
        self.has_happened = False

    def watching(self, estimator: Estimator) -> contextlib.AbstractContextManager[None]:
        return overriding(estimator, **estimators.model_fn_within(estimator, self._noting))

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        before = file_events.access_count()
        yield
        self.has_happened |= file_events.access_count() > before
