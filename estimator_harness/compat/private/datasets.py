"""Private parts of tf.data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import dataset_options_pb2
from tensorflow.core.protobuf import snapshot_pb2
from tensorflow.python.data.ops import cache_op
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import script_ops

from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.tf_types import Dataset


def is_dataset(op_type: str) -> bool:
    """Whether ops of this type may make a Dataset. A plugin's can have any name."""
    if "Dataset" in op_type:
        return True
    definition = None if hasattr(tf.raw_ops, op_type) else op_def_registry.get(op_type)
    return definition is not None and any(arg.type == tf.variant for arg in definition.output_arg)


def is_input_dataset(op: tf.Operation, index: int) -> bool:
    """Whether `op` is a transformation of that input, rather than taking it as a value."""
    if op.type in ("MakeIterator", "ZipDataset", "ConcatenateDataset"):
        return True
    return index == 0 and op.op_def.input_arg[0].name == "input_dataset"


def parse_options(serialized: bytes) -> tf.data.Options:
    options = tf.data.Options()
    options._from_proto(dataset_options_pb2.Options.FromString(serialized))
    return options


def is_unfinished_save(path: str) -> bool:
    """Whether `Dataset.save` began to write there and did not end."""
    try:
        with tf.io.gfile.GFile(f"{path}/snapshot.metadata", "rb") as file:
            return not snapshot_pb2.SnapshotMetadataRecord.FromString(file.read()).finalized
    except tf.errors.NotFoundError:
        return False


def dataset_op(dataset: Dataset) -> tf.Operation | None:
    return None if is_eager_dataset(dataset) else dataset._variant_tensor.op


def make_iterator(dataset: Dataset) -> Any:
    """An initializable iterator, also for extension types, which TensorFlow 1's can't describe."""
    try:
        return tf.compat.v1.data.make_initializable_iterator(dataset)
    except NotImplementedError:
        handle = tf.raw_ops.IteratorV2(container="", shared_name="", **dataset._flat_structure)
        initializer = tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=handle)
        spec = dataset.element_spec
        return tf.compat.v1.data.Iterator(handle, initializer, spec, spec, spec)


def make_initializer(iterator: Any, dataset: Dataset) -> tf.Operation:
    """Like `iterator.make_initializer`, whose checks refuse some composite tensors."""
    handle = iterator_handle(iterator)
    with tf.compat.v1.colocate_with(handle):
        return tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=handle)


def python_function(token: bytes) -> Any:
    """The function behind an op that calls Python."""
    return script_ops._py_funcs._funcs.get(token.decode())


@contextlib.contextmanager
def renaming_caches(rename: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Makes `dataset.cache(filename)` use `rename(dataset, filename)` instead."""
    stock = cache_op._cache

    def cache(dataset: Dataset, filename: Any, name: Any) -> Any:
        return stock(dataset, rename(dataset, filename), name)

    with overriding(cache_op, _cache=cache):
        yield


def is_eager_dataset(dataset: Dataset) -> bool:
    return not tf.is_symbolic_tensor(dataset._variant_tensor)


def iterator_handle(iterator: Any) -> tf.Tensor:
    return iterator._iterator_resource
