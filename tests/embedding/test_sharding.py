"""The order of dataset steps that the docs give, for any sizes."""

import contextlib
from types import SimpleNamespace

import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import setup_of

import estimator_harness as eh
from estimator_harness.config import sources


def first_batches(rank, workers, count, batch_size, epochs):
    config = sources.resolve(
        [{"workers": workers, "hyperparameters": {"global_batch_size": batch_size}}]
    )
    place = SimpleNamespace(rank=rank, size=workers, local_rank=rank)
    context, found = eh.TrialContext(setup_of(config, place)), []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.set_random_seed(0)
        share = context.wrap_dataset(tf.data.Dataset.range(count).shuffle(7).repeat(epochs))
        iterator = tf.compat.v1.data.make_initializable_iterator(
            share.batch(context.get_per_slot_batch_size())
        )
        batch = iterator.get_next()
        session.run(iterator.initializer)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while len(found) < 20:
                found.append(session.run(batch).tolist())
    return found


@settings(max_examples=15)
@given(st.integers(2, 4), st.integers(1, 20), st.integers(1, 3))
def test_workers_see_one_workers_batches_and_each_record_once(workers, count, per_slot):
    size = workers * per_slot
    shares = [first_batches(rank, workers, count, size, None) for rank in range(workers)]
    joined = [
        sorted(record for batch in step for record in batch) for step in zip(*shares, strict=True)
    ]
    assert joined == [sorted(batch) for batch in first_batches(0, 1, count, size, None)]
    epoch = [
        batch for rank in range(workers) for batch in first_batches(rank, workers, count, size, 1)
    ]
    assert sorted(record for batch in epoch for record in batch) == list(range(count))
