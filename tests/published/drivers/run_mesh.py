"""A hidden layer that is split over a mesh of two devices."""

import common
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf


def model_fn(features, labels, mode):
    graph = mtf.Graph()
    mesh, batch = mtf.Mesh(graph, "mesh"), mtf.Dimension("batch", 8)
    inputs, hidden = mtf.Dimension("input", 3), mtf.Dimension("hidden", 4)
    x = mtf.import_tf_tensor(mesh, features, [batch, inputs])
    x = mtf.layers.dense(x, [hidden], reduced_dims=[inputs], activation=mtf.relu, name="hidden")
    errors = mtf.reduce_sum(x, reduced_dim=hidden) - mtf.import_tf_tensor(mesh, labels, [batch])
    loss, variables = mtf.reduce_mean(mtf.square(errors)), graph.trainable_variables
    gradients = mtf.gradients([loss], [each.outputs[0] for each in variables])
    updates = mtf.optimize.AdafactorOptimizer().apply_grads(gradients, variables)
    placement = mtf.placement_mesh_impl.PlacementMeshImpl("all:2", "hidden:all", ["", ""])
    lowering = mtf.Lowering(graph, {mesh: placement})
    steps = [*map(lowering.lowered_operation, updates), tf.train.get_global_step().assign_add(1)]
    # The checkpoint holds whole variables, which a listener and a hook copy from and to the slices.
    saver = tf.train.Saver(tf.global_variables())
    tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
    listeners = [mtf.MtfCheckpointSaverListener(lowering)]
    saving = tf.train.CheckpointSaverHook("out", save_steps=10, saver=saver, listeners=listeners)
    restoring = mtf.MtfRestoreHook(lowering)
    return tf.estimator.EstimatorSpec(
        mode,
        loss=lowering.export_to_tf_tensor(loss),
        train_op=tf.group(steps),
        training_chief_hooks=[restoring, saving],
        evaluation_hooks=[restoring],
    )


input_fn = common.batches((common.draws(64, 3), common.draws(64)))
estimator = tf.estimator.Estimator(model_fn, "out")
estimator.train(input_fn, max_steps=common.STEPS).evaluate(input_fn, steps=2)
