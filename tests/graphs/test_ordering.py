import pytest
import tensorflow as tf

from estimator_harness.graphs import ancestry, ordering

v1 = tf.compat.v1


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_rate_reads_the_step_before_it_is_counted(use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        step = v1.Variable(0, use_resource=use_resource)
        before = tf.cast(step, tf.float32)
        count = step.assign(step + 1)
        with tf.control_dependencies([count]):
            after = tf.cast(step.read_value(), tf.float32)
        ops = ancestry.ancestors([before, after])
        ordering.read_before_writing(step, ops)

        (writer,) = ancestry.writers(ops)[step.op]
        read = before.op.inputs[0].op if use_resource else before.op
        assert read in ancestry.ancestors([writer])
        session.run(step.initializer)
        assert [session.run([before, after]) for _ in range(3)] == [[0, 1], [1, 2], [2, 3]]


def test_a_rate_also_reads_first_behind_an_offset_of_zero():
    with tf.Graph().as_default():
        step = v1.Variable(0, use_resource=False)
        rate, count = tf.cast(step - 0, tf.float32), step.assign_add(1)
        ordering.read_before_writing(step, ancestry.ancestors([rate, count]))
        assert rate.op in ancestry.ancestors([count])


def test_an_average_starts_from_the_warm_value(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.get_variable("weight", initializer=1.0).initializer)
        prefix = v1.train.Saver().save(session, str(tmp_path / "model"))
    with tf.Graph().as_default():
        weight, other = (v1.get_variable(name, initializer=0.0) for name in ("weight", "other"))
        averages = v1.train.ExponentialMovingAverage(0.9)
        averages.apply([weight, other])
        v1.train.warm_start(prefix, "weight:0")
        average = averages.average(weight)
        assert ordering.initializers_after_warm_start() == [average.initializer]
        with v1.Session() as session:
            session.run(average.initializer)  # As when it wins the race.
            session.run(weight.initializer)
            assert session.run(average) == 0
            session.run(average.initializer)
            assert session.run(average) == 1
