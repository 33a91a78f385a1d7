import pytest
import tensorflow as tf

from estimator_harness.cluster import environment
from estimator_harness.estimator import quicker_call
from estimator_harness.estimator.quicker_call import QuickerCall
from estimator_harness.graphs import ancestry


@pytest.mark.parametrize(
    ("first_secs", "second_secs", "last", "tries_second"),
    [(0.002, 0.001, "second", True), (0.001, 0.002, "first", True), (1, 0.001, "first", False)],
)
def test_each_call_runs_one_of_the_two_and_the_quicker_stays(
    first_secs, second_secs, last, tries_second
):
    calls, secs = [], {"first": first_secs, "second": second_secs}
    call = QuickerCall(
        lambda: calls.append("first"),
        lambda: lambda: calls.append("second"),
        clock=lambda: sum(secs[each] for each in calls),
    )
    for _ in range(300):
        call()
    assert len(calls) == 300 and set(calls[200:]) == {last}
    assert ("second" in calls) == tries_second


def chooses(fetches):
    call = quicker_call.of(lambda is_inline: print, ancestry.ancestors(fetches))
    return isinstance(call, QuickerCall)


def test_ops_that_wait_for_each_other_stay_on_the_pool():
    with tf.Graph().as_default():
        assert chooses([tf.constant(1) + 1])
        assert not chooses(tf.raw_ops.Unstage(dtypes=[tf.int32]))


@pytest.mark.parametrize(
    ("threads", "calls", "expected"), [(8, 4, False), (8, None, True), (2, 4, True)]
)
def test_a_parallel_input_stays_on_a_large_pool(threads, calls, expected, monkeypatch):
    monkeypatch.setattr(environment, "inter_op_threads", lambda: threads)
    with tf.Graph().as_default():
        records = tf.data.Dataset.range(9).map(tf.square, num_parallel_calls=calls)
        batch = tf.compat.v1.data.make_initializable_iterator(records).get_next()
        assert chooses([batch]) == expected
