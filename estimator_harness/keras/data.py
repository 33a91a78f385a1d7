"""What a Keras trial's data loaders return, as the Dataset that an Estimator takes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.api.context import TrialContext, setup_of
from estimator_harness.compat.patches import eager
from estimator_harness.compat.private import datasets
from estimator_harness.errors import UsageError
from estimator_harness.estimator import seeding
from estimator_harness.graphs import ancestry
from estimator_harness.keras import batches
from estimator_harness.keras.estimator import FEATURES, SAMPLE_WEIGHTS
from estimator_harness.keras.tracing import eagerly
from estimator_harness.logs import logger

# How many of a Sequence's batches are read to find the sizes for a model that is not built.
_SAMPLED_BATCHES = 8


def to_dataset(
    load: Callable[[], Any], context: TrialContext, *, repeat: bool, shuffle: bool, is_built: bool
) -> tf.data.Dataset:
    """Returns the loader's data as a Dataset.

    `is_built` says that the model needs no sizes from the data to make its weights.
    """
    method = load.__name__
    with eager.explaining_captures(
        f"{method} uses a layer or a tensor that was made outside it, and so outside "
        "Estimator's graph. Put the layer into the model, or make it inside that method."
    ):
        data = load()
    if isinstance(data, tf.data.Dataset):
        if datasets.is_eager_dataset(data):
            raise UsageError(
                f"{method} returned a Dataset that was made earlier, outside Estimator's graph. "
                "Make it inside that method."
            )
        # `map` spreads a plain tuple over the arguments, but not a namedtuple.
        is_spread = type(data.element_spec) is tuple
        return data.map(lambda *batch: _packed(batch if is_spread else batch[0]))
    is_sequence = isinstance(data, tf.keras.utils.Sequence)
    held = tf.nest.flatten(vars(data) if is_sequence else data, expand_composites=True)
    if any(map(tf.is_symbolic_tensor, held)):
        data = eagerly(load)  # Batches are cut in Python, which needs the tensors' values.
    if is_sequence:
        return _from_sequence(data, context, repeat=repeat, shuffle=shuffle, is_built=is_built)
    if isinstance(data, dict) or hasattr(data, "shape"):
        data = (data,)
    if isinstance(data, tuple) and 1 <= len(data) <= 3:
        return _from_arrays(data, context, method=method, repeat=repeat, shuffle=shuffle)
    raise UsageError(
        f"{method} returned a {type(data).__name__}, but must return a tf.data.Dataset, a "
        "tf.keras.utils.Sequence, or arrays as (x, y) or (x, y, sample_weights)."
    )


def _packed(batch: Any) -> Any:
    x, y, sample_weights = tf.keras.utils.unpack_x_y_sample_weight(batch)
    features = (
        {FEATURES: x} if sample_weights is None else {FEATURES: x, SAMPLE_WEIGHTS: sample_weights}
    )
    return batches.hide_nones(features if y is None else (features, y))


def _unpacked(data: Any) -> tuple[Any, Any, Any]:
    x, y, sample_weights = tf.keras.utils.unpack_x_y_sample_weight(data)
    return x, y, None if y is None else sample_weights


def _warn_of_unused_weights(data: Any) -> None:
    _, y, sample_weights = tf.keras.utils.unpack_x_y_sample_weight(data)
    if y is None and sample_weights is not None:
        logger.warning(
            "Sample weights with no targets are left out, as `fit` leaves them out of arrays and "
            "Sequences. To have compute_loss get them, return a Dataset."
        )


def _in_eager_mode(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Makes `read` run eagerly, since a session may call it on the thread that is in graph mode."""
    return lambda index: read(index) if tf.executing_eagerly() else eagerly(lambda: read(index))


def _reading(read: Callable[[Any], Any], specs: Any) -> Callable[[tf.Tensor], Any]:
    """A Dataset's map from indices to batches. The data stays in Python, out of the graph."""
    flat_specs = tf.nest.flatten(specs, expand_composites=True)

    @_in_eager_mode
    def read_flat(indices: Any) -> list[Any]:
        return [np.asarray(part) for part in tf.nest.flatten(read(indices), expand_composites=True)]

    def batch_of(indices: tf.Tensor) -> Any:
        dtypes = [spec.dtype for spec in flat_specs]
        flat = tf.numpy_function(
            read_flat, [indices], dtypes, stateful=False, name=ancestry.PURE_PYTHON
        )
        shaped = [
            tf.ensure_shape(part, spec.shape)
            for part, spec in zip(tf.nest.flatten(flat), flat_specs, strict=True)
        ]
        return tf.nest.pack_sequence_as(specs, shaped, expand_composites=True)

    return batch_of


def _from_arrays(
    data: Any, context: TrialContext, *, method: str, repeat: bool, shuffle: bool
) -> tf.data.Dataset:
    _warn_of_unused_weights(data)
    given = _unpacked(data)
    structure = eagerly(lambda: tuple(map(batches.standardized, given)))
    arrays = batches.leaves(structure)
    shapes = eagerly(lambda: [tuple(array.shape) for array in arrays])
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1:
        raise UsageError(f"The arrays from {method} differ in length: {sorted(lengths)}.")
    (count,) = lengths
    indices = tf.data.Dataset.range(count)
    if shuffle:
        indices = indices.shuffle(max(count, 1))
    indices = context.wrap_dataset(indices.repeat() if repeat else indices)
    specs = tuple(
        batches.spec_of(array, [None, *shape[1:]])
        for array, shape in zip(arrays, shapes, strict=True)
    )
    read = _reading(lambda rows: [batches.take_rows(array, rows) for array in arrays], specs)
    dataset = indices.batch(context.get_per_slot_batch_size()).map(read).prefetch(2)
    return dataset.map(
        lambda *flat: _packed(batches.completed(given, batches.restructured(structure, flat)))
    )


def _from_sequence(
    sequence: tf.keras.utils.Sequence,
    context: TrialContext,
    *,
    repeat: bool,
    shuffle: bool,
    is_built: bool,
) -> tf.data.Dataset:
    if not len(sequence):
        raise UsageError(f"The Sequence {type(sequence).__name__} is empty.")

    def standardized(batch: Any) -> Any:
        return tuple(map(batches.standardized, _unpacked(batch)))

    def spec_of(*arrays: Any) -> tf.TypeSpec:
        sizes = zip(*(array.shape[1:] for array in arrays), strict=True)
        shape = [None, *(None if is_built or len(set(seen)) > 1 else seen[0] for seen in sizes)]
        return batches.spec_of(arrays[0], shape)

    def sample() -> tuple[Any, Any, Any]:
        sampled = sorted(set(np.linspace(0, len(sequence) - 1, _SAMPLED_BATCHES, dtype=int)))
        given = [sequence[int(index)] for index in sampled]
        found = list(map(standardized, given))
        return given[0], found[0], tf.nest.map_structure(spec_of, *map(batches.leaves, found))

    first, structure, specs = eagerly(sample)
    _warn_of_unused_weights(first)

    @_in_eager_mode
    def read(index: Any) -> Any:
        batch = standardized(sequence[int(index)])
        if _layout(batch) != _layout(structure):
            raise UsageError(
                f"Batch {index} of {type(sequence).__name__} has other parts than its first batch."
            )
        return batches.leaves(batch)

    is_sharded = not setup_of(context).config.auto_wrap

    def generate() -> Iterator[Any]:
        # Read here, so that no batch is still to be read when `on_epoch_end` changes the order.
        seed = seeding.for_numpy(setup_of(context).config.seed, "sequence")
        random = np.random.default_rng(seed)
        workers = context.distributed
        turns = itertools.cycle(range(workers.size) if is_sharded else [workers.rank])
        epochs = itertools.count() if repeat else range(1)
        for _ in epochs:
            order = random.permutation(len(sequence)) if shuffle else range(len(sequence))
            for index in order:
                if next(turns) == workers.rank:
                    yield read(index)
            sequence.on_epoch_end()

    if repeat or shuffle:
        dataset = tf.data.Dataset.from_generator(generate, output_signature=specs)
        dataset = context.wrap_dataset(dataset, shard_dataset=not is_sharded).prefetch(2)
    else:
        indices = context.wrap_dataset(tf.data.Dataset.range(len(sequence)))
        dataset = indices.map(_reading(read, specs))
    return dataset.map(lambda *flat: _packed(batches.restructured(structure, flat)))


def _layout(batch: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: leaf is None, batch)
