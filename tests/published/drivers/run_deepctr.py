import common
import tensorflow as tf

common.stay_offline()
from deepctr.estimator import DeepFMEstimator  # noqa: E402

ids = (common.draws(64, 2) * 10).astype("int64")
linear = [tf.feature_column.categorical_column_with_identity(name, 10) for name in "ab"]
deep = [tf.feature_column.embedding_column(each, 4) for each in linear]
estimator = DeepFMEstimator(linear, deep, dnn_hidden_units=[8], dnn_dropout=0.2, model_dir="out")
rows = {"a": ids[:, :1], "b": ids[:, 1:]}, (ids[:, 0] % 2).astype("float32")
common.train_evaluate_predict(estimator, common.batches(rows))
