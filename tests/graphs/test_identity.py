"""Two pipelines have one identity only if they give the same elements."""

import itertools

import tensorflow as tf

from estimator_harness.compat.private import datasets, seeds
from estimator_harness.graphs import identity

Dataset, v1 = tf.data.Dataset, tf.compat.v1


def looked_up(words):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, [0, 1]), -1)
    return Dataset.from_tensors("a").map(table.lookup)


def hashed(buckets):
    return Dataset.from_tensors("a").map(lambda x: tf.strings.to_hash_bucket_fast(x, buckets))


def pairs():
    return Dataset.zip((Dataset.range(3), Dataset.range(5, 8)))


PIPELINES = [
    *(lambda: hashed(2), lambda: hashed(10)),
    *(lambda: looked_up(["a", "b"]), lambda: looked_up(["b", "a"])),
    *(lambda: pairs().map(lambda a, b: a - b), lambda: pairs().map(lambda a, b: b - a)),
    *(lambda: pairs().map(lambda a, b: (a, b)), lambda: pairs().map(lambda a, b: (b, a))),
    *(lambda: Dataset.range(9).take(4).skip(2), lambda: Dataset.range(9).skip(2).take(4)),
    *(lambda: Dataset.range(9).take(2).skip(4), lambda: Dataset.range(9).shuffle(9)),
    *(lambda: Dataset.range(9).shuffle(9, seed=1), lambda: Dataset.range(9).shuffle(9, seed=2)),
    lambda: Dataset.range(9).map(lambda n: n + tf.random.uniform([], 0, 9, tf.int64)),
]


def digest_of(make, ops_before=0):
    with tf.Graph().as_default(), seeds.marking_unseeded_ops():
        v1.set_random_seed(7)
        for _ in range(ops_before):
            Dataset.range(2).map(lambda n: n + 1)
        return identity.of([datasets.dataset_op(make())]).digest


def test_attributes_constants_wiring_and_tables_count():
    digests = [digest_of(each) for each in PIPELINES]
    same = [
        (a, b)
        for a, b in itertools.combinations(range(len(digests)), 2)
        if digests[a] == digests[b]
    ]
    assert same == []


def test_names_and_the_rest_of_the_graph_do_not():
    assert [digest_of(each, 3) for each in PIPELINES] == [digest_of(each) for each in PIPELINES]


def test_a_one_shot_iterator_leaves_no_mark_for_a_later_op():
    with tf.Graph().as_default() as graph, seeds.marking_unseeded_ops():
        v1.data.make_one_shot_iterator(v1.data.Dataset.range(3))
        # TensorFlow sets attributes of its own around an initializer.
        v1.get_variable("weight", [2], initializer=v1.random_normal_initializer(seed=1))
        v1.random_normal([], seed=1)
        v1.random_normal([])
    nodes = [node for node in graph.as_graph_def().node if "seed2" in node.attr]
    assert [seeds.is_unseeded(node) for node in nodes] == [False, False, True]
