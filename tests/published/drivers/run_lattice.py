import os

import common
import tensorflow as tf
import tensorflow_lattice as tfl

x = common.draws(64, 2)
rows = {"a": x[:, 0], "b": x[:, 1]}, (x.sum(1) > 1).astype("int64")
features = [tfl.configs.FeatureConfig(name, monotonicity="increasing") for name in "ab"]
os.makedirs("out", exist_ok=True)  # The constructor writes its keypoints there.
estimator = tfl.estimators.CannedClassifier(
    feature_columns=[tf.feature_column.numeric_column(name) for name in "ab"],
    model_config=tfl.configs.CalibratedLatticeConfig(feature_configs=features),
    feature_analysis_input_fn=lambda: tf.data.Dataset.from_tensor_slices(rows).batch(64),
    model_dir="out",
)
common.train_evaluate_predict(estimator, common.batches(rows))
