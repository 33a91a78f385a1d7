import numpy as np
import pytest
import tensorflow as tf

from estimator_harness.graphs import ancestry, sums

v1 = tf.compat.v1
VALUES = np.random.default_rng(0).normal(size=(3, 1000)).astype(np.float32)


def totals(add, is_fixed):
    """The sum when nothing else needs its terms, and when the first two are still needed."""
    with tf.Graph().as_default(), v1.Session() as session:
        terms = [tf.abs(v1.Variable(each)) for each in VALUES]
        total = tf.negative(add(*terms))
        others = [tf.reshape(each, [10, 100]) for each in terms[:2]]
        if is_fixed:
            sums.fix_order(ancestry.ancestors([total, *others]))
        session.run(v1.global_variables_initializer())
        return -session.run(total), -session.run([total, others])[0]


@pytest.mark.parametrize(
    "add",
    [
        lambda *terms: tf.add_n(terms),
        lambda a, b, c: tf.add_n([a, b]) + c,
        lambda a, b, c: a + b + c,
    ],
)
def test_a_sum_does_not_depend_on_which_terms_are_still_needed(add):
    assert not np.array_equal(*totals(add, is_fixed=False))
    a, b, c = np.abs(VALUES)
    for total in totals(add, is_fixed=True):
        np.testing.assert_array_equal(total, a + b + c)
