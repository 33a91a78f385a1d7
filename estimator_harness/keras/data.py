"""What a Keras trial's data loaders return, as the Dataset that an Estimator takes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.errors import UsageError
from estimator_harness.keras.estimator import FEATURES, SAMPLE_WEIGHTS
from estimator_harness.trial.context import TrialContext

# How many of a Sequence's batches are read to find the sizes for a model that is not built.
_SAMPLED_BATCHES = 8


def to_dataset(
    load: Callable[[], Any], context: TrialContext, *, repeat: bool, shuffle: bool, is_built: bool
) -> tf.data.Dataset:
    """`is_built` says that the model needs no sizes from the data to make its weights."""
    method = load.__name__
    try:
        data = load()
    except RuntimeError as error:
        if "capture an EagerTensor" not in str(error):
            raise
        raise UsageError(
            f"{method} uses a layer or a tensor that was made outside it, and so outside "
            "Estimator's graph. Put the layer into the model, or make it inside that method."
        ) from error
    if isinstance(data, tf.data.Dataset):
        if internals.is_eager_dataset(data):
            raise UsageError(
                f"{method} returned a Dataset that was made earlier, outside Estimator's graph. "
                "Make it inside that method."
            )
        dataset = data
    elif isinstance(data, tf.keras.utils.Sequence):
        dataset = _from_sequence(data, context, repeat=repeat, shuffle=shuffle, is_built=is_built)
    elif isinstance(data, tuple) and 1 <= len(data) <= 3:
        dataset = _from_arrays(data, context, method=method, repeat=repeat, shuffle=shuffle)
    else:
        raise UsageError(
            f"{method} returned a {type(data).__name__}, but must return a tf.data.Dataset, a "
            "tf.keras.utils.Sequence, or arrays as (x, y) or (x, y, sample_weights)."
        )
    return dataset.map(_packed)


def _packed(*batch: Any) -> Any:
    x, y, sample_weights = tf.keras.utils.unpack_x_y_sample_weight(batch)
    features = (
        {FEATURES: x} if sample_weights is None else {FEATURES: x, SAMPLE_WEIGHTS: sample_weights}
    )
    return features if y is None else (features, y)


def _as_arrays(value: Any) -> Any:
    """As `fit` takes them: floats as floatx. Lists become tuples, which a Dataset keeps apart."""
    if isinstance(value, dict):
        return {key: _as_arrays(each) for key, each in value.items()}
    if isinstance(value, tuple) or (isinstance(value, list) and hasattr(value[0], "shape")):
        return tuple(_as_arrays(each) for each in value if each is not None)
    array = np.asarray(value)
    return array.astype(tf.keras.backend.floatx(), copy=False) if array.dtype.kind == "f" else array


def _dtype(array: np.ndarray[Any, Any]) -> tf.DType:
    return tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype)


def _reading(read: Callable[[Any], Any], specs: Any) -> Callable[[tf.Tensor], Any]:
    """A Dataset's map from indices to batches. The data stays in Python, out of the graph."""
    flat_specs = tf.nest.flatten(specs)

    def batch_of(indices: tf.Tensor) -> Any:
        dtypes = [spec.dtype for spec in flat_specs]
        flat = tf.numpy_function(
            lambda i: tf.nest.flatten(read(i)), [indices], dtypes, stateful=False
        )
        shaped = [
            tf.ensure_shape(x, spec.shape)
            for x, spec in zip(tf.nest.flatten(flat), flat_specs, strict=True)
        ]
        return tf.nest.pack_sequence_as(specs, shaped)

    return batch_of


def _from_arrays(
    data: Any, context: TrialContext, *, method: str, repeat: bool, shuffle: bool
) -> tf.data.Dataset:
    arrays = _as_arrays(data)
    lengths = {len(array) if array.ndim else 0 for array in tf.nest.flatten(arrays)}
    if len(lengths) > 1:
        raise UsageError(f"The arrays from {method} differ in length: {sorted(lengths)}.")
    (count,) = lengths
    indices = tf.data.Dataset.range(count)
    indices = indices.shuffle(max(count, 1)) if shuffle else indices
    indices = context.wrap_dataset(indices.repeat() if repeat else indices)
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], _dtype(x)), arrays)
    read = _reading(lambda rows: tf.nest.map_structure(lambda x: x[rows], arrays), specs)
    return indices.batch(context.get_per_slot_batch_size()).map(read).prefetch(2)


def _from_sequence(
    sequence: Any, context: TrialContext, *, repeat: bool, shuffle: bool, is_built: bool
) -> tf.data.Dataset:
    if not len(sequence):
        raise UsageError(f"The Sequence {type(sequence).__name__} is empty.")

    def read(index: Any) -> Any:
        batch = sequence[int(index)]
        return _as_arrays(batch if isinstance(batch, tuple) else (batch,))

    def spec_of(*arrays: Any) -> tf.TensorSpec:
        sizes = zip(*(array.shape[1:] for array in arrays), strict=True)
        return tf.TensorSpec(
            [None, *(None if is_built or len(set(x)) > 1 else x[0] for x in sizes)],
            _dtype(arrays[0]),
        )

    sampled = sorted(set(np.linspace(0, len(sequence) - 1, _SAMPLED_BATCHES, dtype=int)))
    specs = tf.nest.map_structure(spec_of, *map(read, sampled))
    if not (repeat or shuffle):
        return context.wrap_dataset(tf.data.Dataset.range(len(sequence))).map(_reading(read, specs))

    def batches() -> Iterator[Any]:
        # Read here, so that no batch is still to be read when `on_epoch_end` changes the order.
        random, workers = np.random.default_rng(context.get_trial_seed()), context.distributed
        turns = itertools.cycle(range(workers.size))
        for _ in itertools.count() if repeat else range(1):
            for index in random.permutation(len(sequence)) if shuffle else range(len(sequence)):
                if next(turns) == workers.rank:
                    yield read(index)
            sequence.on_epoch_end()

    dataset = tf.data.Dataset.from_generator(batches, output_signature=specs)
    return context.wrap_dataset(dataset, shard_dataset=False).prefetch(2)
