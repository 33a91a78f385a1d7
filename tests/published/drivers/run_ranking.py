import common
import tensorflow as tf
import tensorflow_ranking as tfr

v1 = tf.compat.v1


def score(context, group, mode, params, config):
    return v1.layers.dense(v1.layers.flatten(group["x"]), 2)


def train_op(loss):
    return v1.train.AdagradOptimizer(0.1).minimize(loss, v1.train.get_global_step())


loss = tfr.losses.make_loss_fn("pairwise_logistic_loss")
head = tfr.head.create_ranking_head(loss, train_op_fn=train_op)
model_fn = tfr.model.make_groupwise_ranking_fn(score, group_size=2, ranking_head=head)
rows = {"x": common.draws(64, 4, 3)}, common.draws(64, 4).round()
common.train_evaluate_predict(tf.estimator.Estimator(model_fn, "out"), common.batches(rows))
