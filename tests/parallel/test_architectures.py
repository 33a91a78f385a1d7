"""Models of the usual kinds end as on one worker, with their work split."""

import itertools

import architectures
import pytest
import tensorflow as tf
import threads
from architectures import classify, cross_entropy, records, training, v1

from estimator_harness.errors import UsageError
from estimator_harness.parallel import rules

SETTINGS = list(itertools.product(threads.WAYS, [False, True], [True, False]))

# These need all rows more than once before their gradients' exchange.
MANY_ROUNDS = ("batch_norm", "convolutions", "hard_examples", "function")


def cases():
    """CI has each model in one setting, and all settings among them."""
    for number, model in enumerate(architectures.MODELS):
        for index, (way, is_fixed, is_v1) in enumerate(SETTINGS):
            if (model, way) != (architectures.loop_across_rows, "accumulated"):
                marks = () if index == 7 * number % len(SETTINGS) else pytest.mark.slow
                name = f"{model.__name__}-{way}{'-fixed' * is_fixed}{'-v1' * is_v1}"
                yield pytest.param(model, way, is_fixed, is_v1, id=name, marks=marks)


@pytest.mark.parametrize(("model", "way", "is_fixed", "is_v1"), list(cases()))
def test_the_result_is_one_workers(model, way, is_fixed, is_v1):
    step = threads.compare(training(model), records, way, is_fixed=is_fixed, is_v1=is_v1)
    assert step.is_split and step.split_share == 1
    assert step.rounds <= (5 if model.__name__ in MANY_ROUNDS else 2) + (way == "shards")


def test_a_time_major_input_is_cut_along_its_second_axis():
    def model(batch):
        cell = v1.nn.rnn_cell.BasicRNNCell(2)
        outputs, _ = v1.nn.dynamic_rnn(cell, batch, dtype=tf.float32, time_major=True)
        return tf.reduce_mean(tf.square(outputs - 1))

    def batches():
        images = records().map(lambda row: tf.reshape(row["image"], [4, 8])).batch(6)
        return images.map(lambda each: tf.transpose(each, [1, 0, 2]))

    with threads.as_in_tensorflow_1():
        many = threads.on_workers(2, training(model), batches, 3)
        threads.assert_alike(many, threads.Trained(training(model), batches, 3))
    assert many[0].step.split_share == 1


def running_total(batch):
    hidden = tf.cumsum(v1.layers.dense(batch["x"], 4))
    masked = tf.sort(tf.concat([hidden, hidden[:, :1] - float("inf")], 1), axis=0)
    return classify(hidden, batch) + tf.reduce_mean(masked[:, :4])


@pytest.mark.parametrize("way", threads.WAYS)
def test_a_wrong_rule_is_found_before_it_does_harm(way, monkeypatch, caplog):
    monkeypatch.setitem(rules.RULES, "Cumsum", lambda op: rules.RULES["Softmax"](op))
    assert not threads.compare(training(running_total), records, way).is_split
    assert f"slices gave another result at {__file__}:" in caplog.text


def test_a_model_that_cannot_be_split_is_told_the_line(caplog):
    def flattened(batch):
        everything = tf.nn.softmax(tf.reshape(batch["x"], [1, -1]))
        return tf.reduce_sum(tf.square(v1.layers.dense(everything, 2)))

    line = flattened.__code__.co_firstlineno + 1
    assert not threads.compare(training(flattened), records, "slices", is_fixed=True).is_split
    assert f"each whole batch, because {__file__}:{line} needs all rows" in caplog.text


def test_tensors_of_other_lengths_take_the_plain_graph(caplog):
    def model(batch):
        logits = v1.layers.dense(batch["x"], 3)
        return tf.reduce_mean(cross_entropy(logits, batch["label"])) * tf.reduce_sum(batch["more"])

    def batches():
        return records().batch(6).map(lambda x: {**x, "more": tf.tile(x["x"], [2, 1])})

    many = threads.on_workers(2, training(model), batches, 2)
    threads.assert_alike(many, threads.Trained(training(model), batches, 2))
    assert "differ in their numbers of rows" in caplog.text


def test_a_scalar_in_the_batch_costs_no_batch_in_the_check():
    def model(batch):
        return architectures.mlp(batch) * batch["largest"]

    def batches():
        return records().batch(6).map(lambda x: {**x, "largest": tf.reduce_max(x["x"])})

    many = threads.on_workers(2, training(model), batches, 3)
    threads.assert_alike(many, threads.Trained(training(model), batches, 3))
    assert many[0].step.is_split


def many_batch_norms(batch):
    hidden = batch["x"]
    for _ in range(3):
        hidden = v1.layers.batch_normalization(v1.layers.dense(hidden, 3), training=True)
    return classify(hidden, batch)


def center_loss(batch):
    centers, hidden = v1.get_variable("centers", [3, 4], trainable=False), batch["x"]
    distance = v1.layers.dense(hidden, 4) - tf.gather(centers, batch["label"])
    with tf.control_dependencies([v1.scatter_add(centers, batch["label"], 0.1 * distance)]):
        return tf.reduce_mean(tf.square(distance))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (architectures.loop_across_rows, r"architectures\.py:\d+ .*inside a tf.cond or a loop"),
        (many_batch_norms, r"architectures\.py:\d+ .*passes"),
        (center_loss, "waits for an update of 'centers'"),
    ],
)
def test_what_accumulation_cannot_do_is_refused(model, cause):
    with pytest.raises(UsageError, match=cause):
        threads.on_workers(1, training(model), lambda: records().batch(4), 1, accumulate=2)


@pytest.mark.parametrize(("same_batches", "error"), [(0, UsageError), (2, tf.errors.OpError)])
def test_workers_that_read_other_batches_stop(same_batches, error):
    ranks = itertools.count()

    def batches():
        all_batches = records().batch(4)
        return all_batches.take(same_batches).concatenate(all_batches.skip(next(ranks)))

    with pytest.raises(error, match="have read different batches"):
        threads.on_workers(2, training(architectures.mlp), batches, 3)
