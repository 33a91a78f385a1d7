"""The workers' batches are joined into the very batch that tf.data gives one worker."""

import numpy as np
import pytest
import tensorflow as tf
import threads
from architectures import COLUMNS, records, v1

from estimator_harness.errors import UsageError


def words():
    return records().map(lambda row: tf.strings.split(row["text"]))


def as_sparse(row):
    return tf.RaggedTensor.from_tensor(row[None]).to_sparse()


def nested(row):
    return tf.strings.bytes_split(row)


def seen_by_the_model(dataset, worker=None, **options):
    """The first two batches, as the digests of their tensors' values and shapes."""

    def model(batch):
        parts = tf.nest.flatten(batch, expand_composites=True)
        text = tf.strings.join([tf.io.serialize_tensor(each) for each in parts])
        return tf.cast(tf.strings.to_hash_bucket_fast(text, 2**20), tf.float32), tf.no_op()

    if worker is None:
        return threads.Trained(model, dataset, 2).losses
    return threads.on_workers(worker, model, dataset, 2, own_shards=True, **options)[-1].losses


BATCHINGS = {
    "dense": lambda rows, size: rows.map(tf.size).batch(size),
    "padded": lambda rows, size: rows.padded_batch(size, padding_values="<pad>").prefetch(1),
    "bucketed": lambda rows, size: rows.bucket_by_sequence_length(
        tf.size, [99], [size, size], padding_values="<pad>"
    ),
    "sparse": lambda rows, size: rows.map(as_sparse).batch(size),
    "ragged": lambda rows, size: rows.map(nested).batch(size),
}


@pytest.mark.parametrize("kind", BATCHINGS)
@pytest.mark.parametrize(("workers", "reads"), [(3, 1), (2, 2)])
def test_shards_are_joined(kind, workers, reads):
    batched, rows = BATCHINGS[kind], 22 if reads == 1 else 24  # So the last parts are uneven.

    def shard(worker):
        return batched(words().take(rows).shard(workers, worker.rank), 12 // (workers * reads))

    expected = seen_by_the_model(lambda: batched(words().take(rows), 12))
    assert seen_by_the_model(shard, workers, accumulate=reads) == expected


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (lambda batch: {"words": tf.strings.upper(batch)}, "'words' has rows of the shapes"),
        (lambda batch: {"words": batch, "width": tf.shape(batch)[1]}, "'width' has no rows"),
        (lambda batch: {"words": tf.transpose(batch)}, "along which axis the feature 'words'"),
    ],
)
def test_what_cannot_be_joined_is_refused(after, cause):
    assert len(np.unique(COLUMNS["length"][:2])) == 2

    def shard(worker):
        return words().shard(2, worker.rank).padded_batch(1).map(after)

    with pytest.raises(UsageError, match=f"{cause}.* Set auto_wrap"):
        threads.on_workers(2, lambda _: (v1.constant(0.0), tf.no_op()), shard, 1, own_shards=True)
