"""The smaller modules of `tf.contrib`."""

import numpy as np
import tensorflow as tf
from probing import Current, checkpoint_of, continued, error_of, given, new_session, normal
from tensorflow.contrib import distributions, framework, stateless, summary, tpu, training, util


def probe_hparams():
    def new():
        return training.HParams(rate=0.1, layers=2, sizes=[8, 4], name="a", bias=True, free=None)

    parsed = new().parse("rate=1,layers=3, sizes=[1, 2,3],name=b/c.d,bias=false")
    changed = new().override_from_dict({"rate": 2, "free": "x"})
    changed.add_hparam("depth", 5)
    changed.del_hparam("layers")
    texts = ("layers=1.5", "bias=maybe", "sizes=3", "depth=3", "rate=1,rate=2", "rate")
    return [
        [repr(parsed), parsed.to_json(sort_keys=True), new().parse_json(parsed.to_json()).values()],
        [str(changed), changed.get("depth", 1), changed.get("layers", 1), "layers" in changed],
        [error_of(new().parse, text) for text in texts],
        [error_of(new().set_hparam, *each) for each in (("layers", 1.5), ("name", 1), ("bias", 1))],
    ]


def probe_load_balancing():
    strategy = training.GreedyLoadBalancingStrategy(3, training.byte_size_load_fn)
    kinds = [
        ([4], tf.float64),
        ([2, 3], tf.float32),
        ([], tf.int32),
        ([7], tf.int32),
        ([], tf.int64),
    ]
    with tf.Graph().as_default(), tf.device(
        tf.train.replica_device_setter(3, ps_strategy=strategy)
    ):
        devices = [tf.Variable(tf.zeros(*kind)).device for kind in kinds * 2]
        return devices, error_of(training.byte_size_load_fn, tf.no_op())


def probe_framework():
    x = given("x", 4)
    with tf.name_scope("outer"), tf.name_scope("inner"):
        scope = framework.get_name_scope()
    return [
        [framework.sort(x), framework.argsort(x), framework.is_tensor(x), scope],
        framework.smart_cond(tf.constant(False), lambda: x, lambda: -x),
        framework.smart_case([(tf.constant(True), lambda: 2 * x)], lambda: x),
        framework.smart_constant_value(tf.constant(True)),
        framework.nest.flatten({"b": 1, "a": [2, 3]}),
        [framework.prepend_name_scope("a", "s"), framework.strip_name_scope("s/a", "s")],
        [util.constant_value(tf.constant([1, 2])), util.make_ndarray(util.make_tensor_proto([3]))],
    ]


def probe_distributions():
    d, x = distributions, tf.nn.softmax(given("x", 3))
    on_reals = (d.Normal(x, 2.0), d.Laplace(x, 2.0), d.StudentT(3.0, x, 2.0), d.Uniform(-x, 2.0))
    on_positives = (d.Beta(x, 2.0), d.Gamma(x, 2.0), d.Exponential(x))
    return [
        [each.log_prob(0.3) for each in (*on_reals, *on_positives)],
        [each.log_prob(1) for each in (d.Bernoulli(x), d.Categorical(x))],
        d.Dirichlet(x).log_prob([0.2, 0.3, 0.5]),
        [each(3.0, x).log_prob([1.0, 0, 2]) for each in (d.Multinomial, d.DirichletMultinomial)],
        d.kl_divergence(d.Normal(x, 1.0), d.Normal(0.0, 2.0)),
    ]


def probe_stateless_numbers():
    return [
        stateless.stateless_random_uniform([3], [1, 2]),
        stateless.stateless_random_normal([3], [1, 2]),
        stateless.stateless_truncated_normal([3], [1, 2]),
        stateless.stateless_multinomial(normal("logits", 2, 4), 3, [1, 2]),
    ]


def probe_summaries():
    step = tf.train.get_or_create_global_step()
    writer = summary.create_file_writer(str(Current.folder))
    with writer.as_default():
        with summary.record_summaries_every_n_global_steps(2):
            summary.scalar("even", 0.5)
        with summary.always_record_summaries():
            summary.histogram("spread", tf.constant([1.0, 2.0]))
            summary.image("picture", tf.ones([1, 2, 2, 1]))
            summary.generic("anything", tf.constant([1, 2]))
        with summary.never_record_summaries():
            summary.scalar("hidden", 0.5)
        with new_session() as session:
            summary.initialize(session=session)
            for _ in range(3):
                session.run(summary.all_summary_ops())
                session.run(step.assign_add(1))
            session.run(summary.flush())
    events = tf.train.summary_iterator(str(next(Current.folder.iterdir())))
    return sorted((e.step, v.tag, v.simple_value) for e in events for v in e.summary.value)


def probe_a_tpu_estimator_on_the_cpu():
    def input_fn(params):
        rows = tf.data.Dataset.from_tensor_slices(normal("rows", 12, 2))
        return rows.batch(params["batch_size"], drop_remainder=True)

    def model_fn(features, mode, params):
        loss = tf.nn.l2_loss(tf.layers.dense(features, 1) - 1)
        step = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        metrics = (lambda rows: {"mean": tf.metrics.mean(rows)}, [features])
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=step, eval_metrics=metrics)

    def make(path):
        layout = tpu.TPUConfig(2, per_host_input_for_training=tpu.InputPipelineConfig.PER_HOST_V2)
        sizes = {"train_batch_size": 4, "eval_batch_size": 3}
        return tpu.TPUEstimator(model_fn, path, tpu.RunConfig(layout), use_tpu=False, **sizes)

    estimator = continued(make, input_fn)
    return checkpoint_of(estimator), estimator.evaluate(input_fn, steps=np.int64(2))
