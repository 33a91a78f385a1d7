import adanet
import common
import tensorflow as tf

head = tf.contrib.estimator.regression_head(loss_reduction=tf.losses.Reduction.SUM_OVER_BATCH_SIZE)
columns = [tf.feature_column.numeric_column("x", [3])]


def candidates(config):
    shared = {"head": head, "feature_columns": columns, "config": config}
    return {
        "linear": tf.estimator.LinearEstimator(**shared),
        "deep": tf.estimator.DNNEstimator(hidden_units=[4], **shared),
    }


estimator = adanet.AutoEnsembleEstimator(
    head, candidates, max_iteration_steps=common.STEPS // 2, model_dir="out"
)
rows = {"x": common.draws(64, 3)}, common.draws(64, 1)
common.train_evaluate_predict(estimator, common.batches(rows))
