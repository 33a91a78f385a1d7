"""The project's own `tf.contrib.opt`, `.estimator`, `.predictor`, `.distribute` and HParams."""

import json
import time

import numpy as np
import pytest
import tensorflow as tf
from graphs import after, assert_close, normal, run, variable_names

from estimator_harness import UsageError

opt, HParams = tf.contrib.opt, tf.contrib.training.HParams
START = normal(4, 2)
# Row 3 is never looked up, row 1 only in the first step, and row 0 twice in one step.
BATCHES = [[0, 1], [2, 0, 0], [2]]


def trained(optimizer, *, resource, sparse):
    table = tf.get_variable("table", initializer=START, use_resource=resource)
    ids = tf.placeholder(tf.int32, [None])
    rows = tf.gather(table, ids) if sparse else tf.one_hot(ids, 4) @ table
    step = optimizer.minimize(tf.nn.l2_loss(rows))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for batch in BATCHES:
            session.run(step, {ids: batch})
        return session.run(table)


def expected_table(kind, *, sparse):
    table, m, v = START.astype(float), np.zeros((4, 2)), np.zeros((4, 2))
    for step, batch in enumerate(BATCHES, 1):
        gradient = table * np.bincount(batch, minlength=4)[:, None]
        seen = np.unique(batch) if sparse else slice(None)
        if kind != "lazy":
            table[seen] *= 1 - 0.05
        if kind == "momentum":
            m[seen] = 0.9 * m[seen] + gradient[seen]
            table[seen] -= 0.1 * m[seen]
            continue
        moved = seen if kind == "lazy" else slice(None)
        m[moved] = 0.9 * m[moved] + 0.1 * gradient[moved]
        v[moved] = 0.999 * v[moved] + 0.001 * gradient[moved] ** 2
        rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        table[moved] -= rate * m[moved] / (np.sqrt(v[moved]) + 1e-8)
    return table


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    ("kind", "make", "slot"),
    [
        ("lazy", lambda: opt.LazyAdamOptimizer(0.1), "Adam"),
        ("adam", lambda: opt.AdamWOptimizer(0.05, 0.1), "AdamW"),
        ("momentum", lambda: opt.MomentumWOptimizer(0.05, 0.1, 0.9), "MomentumW"),
    ],
)
def test_optimizers_follow_their_formulas(kind, make, slot, resource, sparse):
    found = trained(make(), resource=resource, sparse=sparse)
    assert_close(found, expected_table(kind, sparse=sparse))
    assert f"table/{slot}" in variable_names()


def test_a_weight_decays_only_after_its_gradient_is_known():
    weight = tf.Variable(2.0, use_resource=True)
    late = tf.py_func(lambda: time.sleep(0.05) or np.float32(1), [], tf.float32)
    with tf.control_dependencies([late]):
        gradient = weight.read_value()
    step = opt.MomentumWOptimizer(0.5, 0.1, 0.9).apply_gradients([(gradient, weight)])
    assert_close(after(step, weight), 2 * 0.5 - 0.1 * 2)


def test_only_the_listed_variables_decay():
    first, second = tf.Variable(2.0), tf.Variable(2.0)
    extended = opt.extend_with_decoupled_weight_decay(tf.train.GradientDescentOptimizer)
    optimizer = extended(0.25, learning_rate=0.1)
    step = optimizer.apply_gradients(
        optimizer.compute_gradients(first + second), decay_var_list=[first]
    )
    assert_close(after(step, [first, second]), [1.4, 1.9])
    with pytest.raises(UsageError, match="ignored the decay_var_list"):
        optimizer.minimize(first, decay_var_list=[first])


def test_gradients_are_clipped_by_their_global_norm():
    first, second, inner = tf.Variable(0.0), tf.Variable(0.0), tf.train.MomentumOptimizer(1, 0.9)
    optimizer = tf.contrib.estimator.clip_gradients_by_norm(inner, 1.0)
    step = optimizer.minimize(3 * first + 4 * second)
    slot = optimizer.get_slot(first, *optimizer.get_slot_names())
    assert_close(after(step, [first, second, slot]), [-0.6, -0.8, 0.6])
    assert len(optimizer.variables()) == 2


def test_heads_average_their_losses():
    contrib, logits, labels = tf.contrib.estimator, normal(4, 3), np.array([[0], [1], [1], [0]])
    one, weights = logits[:, :1], np.float32([[1], [2], [0], [1]])
    losses = {
        contrib.regression_head("w"): (one, (one - labels) ** 2),
        contrib.binary_classification_head("w"): (one, np.log1p(np.exp(one)) - one * labels),
        contrib.multi_class_head(3, "w"): (
            logits,
            np.log(np.exp(logits).sum(1, keepdims=True)) - np.take_along_axis(logits, labels, 1),
        ),
    }
    for head, (given, expected) in losses.items():
        spec = head.create_estimator_spec(
            {"w": weights}, tf.contrib.learn.ModeKeys.EVAL, tf.constant(given), tf.constant(labels)
        )
        assert_close(run(spec.loss), (expected * weights).mean())


def doubling(features, mode):
    y = features["x"] * tf.get_variable("factor", initializer=2.0)
    if mode == tf.contrib.learn.ModeKeys.INFER:
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    step = tf.train.get_global_step().assign_add(1)
    return tf.estimator.EstimatorSpec(mode, loss=tf.reduce_sum(y), train_op=step)


def rows():
    tags = tf.SparseTensor([[1, 0]], [5], [2, 1])
    return tf.data.Dataset.from_tensors({"x": [1.0, 3.0], "id": [7, 8], "y": [0, 0], "tags": tags})


@pytest.fixture(scope="module")
def estimator(tmp_path_factory):
    return tf.estimator.Estimator(doubling, str(tmp_path_factory.mktemp("model"))).train(
        rows, steps=1
    )


def test_features_are_forwarded_to_predictions(estimator):
    forwarding = tf.contrib.estimator.forward_features(estimator, ["id", "tags"], {"tags": -1})
    found = [(each["id"], each["y"], *each["tags"]) for each in forwarding.predict(rows)]
    assert found == [(7, 2, -1), (8, 6, 5)]
    for key, problem in (("y", "already have"), ("z", "no feature 'z'"), ("tags", "is sparse")):
        with pytest.raises(ValueError, match=problem):
            next(tf.contrib.estimator.forward_features(estimator, key).predict(rows))


def test_a_predictor_serves_an_export_with_forwarded_features(estimator, tmp_path):
    inputs = {"x": tf.placeholder(tf.float32, [None]), "id": tf.placeholder(tf.int32, [None])}
    export = tf.contrib.estimator.forward_features(estimator, "id").export_savedmodel(
        str(tmp_path), tf.estimator.export.build_raw_serving_input_receiver_fn(inputs)
    )
    load = tf.contrib.predictor.from_saved_model
    predictor = load(export)
    assert predictor({"x": [4], "id": [9]}) == {"y": [8], "id": [9]}
    names = {"input_names": {"a": predictor.feed_tensors["x"].name}}
    by_name = load(export, **names, output_names={"b": predictor.fetch_tensors["y"].name})
    assert by_name({"a": [5]}) == {"b": [10]}
    with pytest.raises(ValueError, match=r"no inputs \['z'\]"):
        predictor({"z": [1]})
    with pytest.raises(ValueError, match="no signature 'other'"):
        load(export, "other")
    with pytest.raises(ValueError, match="only one of"):
        load(export, **names)


def test_framework_reads_checkpoints(estimator):
    framework, folder = tf.contrib.framework, estimator.model_dir
    assert framework.list_variables(checkpoint_dir=folder) == [("factor", []), ("global_step", [])]
    assert framework.load_variable(checkpoint_dir=folder, name="factor") == 2
    assert framework.load_checkpoint(filepattern=folder).get_tensor("global_step") == 1
    with tf.name_scope("outer"), tf.name_scope("inner"):
        assert framework.get_name_scope() == "outer/inner"
    variable = tf.get_variable("other", initializer=0.0)
    framework.init_from_checkpoint(checkpoint_dir=folder, assignment_map={"factor": "other"})
    assert run(variable) == 2


def test_a_mirrored_strategy_of_no_gpus_is_on_the_cpu():
    strategy = tf.contrib.distribute.MirroredStrategy(num_gpus=0)
    assert [each[-5:] for each in strategy.extended.worker_devices] == ["CPU:0"]
    with pytest.raises(ValueError, match="only one of"):
        tf.contrib.distribute.MirroredStrategy(["/cpu:0"], num_gpus=1)


def hparams():
    return HParams(rate=0.1, layers=2, sizes=[8, 4], name="a", bias=True, anything=None)


def test_hparams_are_parsed_as_their_types():
    parsed = hparams().parse("rate=1,layers=3, sizes=[1, 2,3],name=b/c.d,bias=false")
    expected = {"rate": 1.0, "layers": 3, "sizes": [1, 2, 3], "name": "b/c.d", "bias": False}
    assert repr(parsed.values()) == repr({**expected, "anything": None})
    assert hparams().parse_json(parsed.to_json()).values() == json.loads(parsed.to_json())
    assert hparams().parse("").values() == hparams().values()


def test_hparams_can_be_added_changed_and_removed():
    values = hparams().override_from_dict({"rate": 2, "anything": "x"})
    values.add_hparam("depth", 5)
    values.del_hparam("layers")
    values.name = "z"
    assert str(values) == "rate=2.0,sizes=[8, 4],name=z,bias=True,anything=x,depth=5"
    assert (values.get("depth", 1), values.get("layers", 1), "layers" in values) == (5, 1, False)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda h: h.parse("layers=1.5"), "of type int"),
        (lambda h: h.parse("bias=maybe"), "of type bool"),
        (lambda h: h.parse("sizes=3"), "of type list"),
        (lambda h: h.parse("depth=3"), "no hyperparameter 'depth'"),
        (lambda h: h.parse("rate=1,rate=2"), "twice"),
        (lambda h: h.parse("rate"), "Expected NAME=VALUE"),
        (lambda h: h.set_hparam("layers", 1.5), "of type int"),
        (lambda h: h.set_hparam("rate", "1"), "of type float"),
        (lambda h: h.set_hparam("name", 1), "of type str"),
        (lambda h: h.set_hparam("bias", 1), "of type bool"),
        (lambda h: h.get("layers", "two"), "of type int"),
        (lambda h: h.add_hparam("rate", 1), "is taken"),
        (lambda h: h.add_hparam("new", []), "empty list"),
    ],
)
def test_hparams_refuse(change, problem):
    with pytest.raises(ValueError, match=problem):
        change(hparams())


def test_hparams_have_no_protocol_buffer():
    with pytest.raises(UsageError, match="to_json"):
        hparams().to_proto()


def test_learns_run_config_drives_an_estimator(tmp_path):
    def model_fn(features, mode):
        step = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    config = tf.contrib.learn.RunConfig(master="", num_cores=3, save_checkpoints_steps=2)
    estimator = tf.estimator.Estimator(model_fn, config=config.replace(model_dir=str(tmp_path)))
    estimator.train(lambda: tf.constant(0), steps=3)
    assert sorted(each.stem[-1] for each in tmp_path.glob("*.index")) == ["0", "2", "3"]
    assert estimator.config.tf_config.intra_op_parallelism_threads == 3


@pytest.mark.parametrize(
    ("arguments", "seconds"),
    [({}, 600), ({"save_checkpoints_steps": 2}, None), ({"save_checkpoints_secs": None}, None)],
)
def test_learns_run_config_saves_by_time_unless_told_otherwise(arguments, seconds):
    assert tf.contrib.learn.RunConfig(**arguments).save_checkpoints_secs == seconds


def test_an_unmanaged_experiment_refuses_a_cluster(monkeypatch, tmp_path):
    tasks = {"master": ["localhost:1"], "ps": ["localhost:2"]}
    cluster = {"cluster": tasks, "task": {"type": "master", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    estimator = tf.estimator.Estimator(doubling, str(tmp_path), tf.contrib.learn.RunConfig())
    with pytest.raises(UsageError, match="with --managed"):
        tf.contrib.learn.Experiment(estimator, rows, rows)


def test_hooks_pass_for_monitors_and_monitors_are_refused():
    replace, hook = tf.contrib.learn.monitors.replace_monitors_with_hooks, tf.train.SessionRunHook()
    assert (replace([hook], None), replace(None, None)) == ([hook], [])
    with pytest.raises(UsageError, match="object is a monitor"):
        replace([hook, object()], None)
