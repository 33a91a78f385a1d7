import tensorflow as tf
from models import v1

from estimator_harness.estimator.checkpointing.rollback import Rollback
from estimator_harness.graphs import ancestry


def test_a_step_is_undone_unless_other_weights_have_been_loaded_since():
    with tf.Graph().as_default(), v1.Session() as session:
        count = v1.Variable(0, use_resource=True)
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9)).get_next()
        step = tf.group(count.assign_add(1), batch)
        rollback = Rollback(ancestry.ancestors([step]), tf.constant(7, tf.int64))
        session.run(count.initializer)

        session.run(step)
        rollback.restore(session, 7)
        assert session.run(count) == 0

        session.run(step)
        count.load(50, session)
        rollback.forget(session)
        rollback.restore(session, 7)
        assert session.run(count) == 50
