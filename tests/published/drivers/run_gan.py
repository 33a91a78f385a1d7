import common
import tensorflow as tf
import tensorflow_gan as tfgan

estimator = tfgan.estimator.GANEstimator(
    model_dir="out",
    generator_fn=lambda noise: tf.layers.dense(noise, 2),
    discriminator_fn=lambda data, _: tf.layers.dense(tf.layers.dense(data, 4, tf.tanh), 1),
    generator_loss_fn=tfgan.losses.wasserstein_generator_loss,
    discriminator_loss_fn=tfgan.losses.wasserstein_discriminator_loss,
    generator_optimizer=tf.train.AdamOptimizer(0.01),
    discriminator_optimizer=tf.train.AdamOptimizer(0.01),
)
common.train_evaluate_predict(estimator, common.batches((common.draws(64, 3), common.draws(64, 2))))
