"""An iterator's state is used only where it restores exactly, and other inputs are replayed."""

import contextlib
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pipelines
import pytest
import tensorflow as tf
from models import IDS, X, Y, batches, logits_of, records, spec_of, trial_of, v1
from pipelines import EXACT, Dataset, experimental, files, numbers, with_options
from support import largest_difference, setup_of

import estimator_harness as eh
from estimator_harness.api.setup import InputCall
from estimator_harness.cluster.collective import OneWorker
from estimator_harness.compat.private import datasets, op_facts, sessions
from estimator_harness.config.schema import Config
from estimator_harness.determined.estimator import _v1_behavior as v1_behavior
from estimator_harness.estimator.input import iterator_state
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.input.iterator_state import TRUSTED_DATASETS, IteratorState
from estimator_harness.graphs import ancestry
from estimator_harness.graphs.pipelines import behind, inexact_causes
from estimator_harness.keras.data import to_dataset

# The op types of each pipeline that has been built, which takes a while.
COVERED = {}


@pytest.fixture(autouse=True)
def among_files(tmp_path, monkeypatch):
    pipelines.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


class Input:
    """A pipeline in a graph of its own, read as the harness reads it."""

    def __init__(self, make):
        estimator = tf.estimator.Estimator(lambda features: None, "unused")
        with tf.Graph().as_default() as self.graph:
            v1.set_random_seed(1)
            self.source = ModelInput(
                estimator, make, "train", setup_of(Config(), OneWorker()), InputCall()
            )
            self.one_epoch = self.source.initializer
            self.source.repeat()
            self.state = IteratorState(self.source, "auto")
        self.ops = ancestry.ancestors([self.source.initializer])

    @contextlib.contextmanager
    def session(self, initializer=None):
        # That optimiser takes most of the time. tf.data's own still runs.
        config = v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
        with v1.Session(graph=self.graph, config=config) as session:
            session.run(initializer or self.source.initializer)
            yield session

    def read(self, session, count):
        elements = []
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while len(elements) < count:
                elements.append([np.asarray(x).tolist() for x in session.run(self.source.tensors)])
        return elements

    def assert_restores_at_every_position(self):
        with self.session(self.one_epoch) as session:
            epoch = len(self.read(session, 99))
        elements, states = [], {}
        with self.session() as session:
            for position in range(1, 2 * epoch + 2):
                elements += self.read(session, 1)
                if state := self.state.take(session):
                    states[position] = state
            elements += self.read(session, epoch + 1)
        assert states
        for position, state in states.items():
            expected = elements[position : position + epoch + 1]
            with self.session() as session:
                assert self.state.restore(session, state)
                again = self.state.take(session)
                assert self.read(session, epoch + 1) == expected, position
                if again not in (None, state):
                    assert self.state.restore(session, again)
                    assert self.read(session, epoch + 1) == expected, position


def types_and_constants(ops):
    nodes = [node for op in ops for node in (op.node_def, *op_facts.nodes_in_functions(op))]
    return sorted((n.op, n.op == "Const" and n.attr["value"].SerializeToString()) for n in nodes)


@pytest.mark.parametrize("name", EXACT)
def test_a_trusted_pipeline_restores_at_every_position(name):
    with sessions.op_determinism(True):
        current = Input(EXACT[name])
        current.assert_restores_at_every_position()
        with v1_behavior():
            old = Input(EXACT[name])
            if types_and_constants(old.ops) != types_and_constants(current.ops):
                old.assert_restores_at_every_position()
    COVERED[name] = ancestry.op_types(current.ops)


def test_every_trusted_op_has_a_pipeline():
    types = [COVERED.get(name) or ancestry.op_types(Input(EXACT[name]).ops) for name in EXACT]
    assert set(filter(datasets.is_dataset, set().union(*types))) == TRUSTED_DATASETS


def twice(dataset):
    return dataset.concatenate(dataset)


def captured(dataset):
    return numbers(2).flat_map(lambda _: dataset)


REPLAYED = {
    "csv": lambda: experimental.CsvDataset(files("csv"), [tf.int64] * 2, header=True),
    "csv in a function": lambda: experimental.make_csv_dataset(files("csv"), 2, shuffle=False),
    # Restored after one of its inputs has run out, it never ends.
    "sample": lambda: Dataset.sample_from_datasets([numbers(1), numbers()]),
    "shuffle used twice": lambda: twice(numbers().shuffle(3).skip(1)),
    "captured shuffle": lambda: captured(numbers().shuffle(3)),
    "shuffle in a function": lambda: numbers().flat_map(lambda _: numbers().shuffle(3)),
    "cache used twice": lambda: twice(numbers().cache()),
    "file cache": lambda: numbers().cache("cache"),
    "snapshot": lambda: numbers().snapshot("snapshot"),
    "symbolic": lambda: with_options(numbers(), experimental_symbolic_checkpoint=True),
    "random op": lambda: numbers().map(lambda _: tf.random.uniform([])),
    "python": lambda: numbers().map(lambda n: tf.numpy_function(abs, [n], n.dtype, stateful=False)),
}


@pytest.mark.parametrize("behavior", [contextlib.nullcontext, v1_behavior])
def test_other_pipelines_neither_give_nor_take_a_state(behavior):
    for name, make in REPLAYED.items():
        with behavior():
            state = Input(make).state
        assert (state.take(session=None), state.restore(None, b"")) == (None, False), name


def position_file(run):
    return Path(run.checkpoint).with_name("state") / "0/input.json"


def test_an_untrusted_state_is_replayed_though_required_or_already_saved(capsys, monkeypatch):
    np.savetxt("rows.csv", np.c_[X, IDS, Y], delimiter=",", header="a,b,c,d,id,y", comments="")

    def from_csv():
        rows = experimental.CsvDataset("rows.csv", [tf.float32] * 6, header=True).batch(8)
        return rows.map(lambda *c: ({"x": tf.stack(c[:4], 1), "id": tf.cast(c[4], "int64")}, c[5]))

    trial, config = trial_of(train_input=from_csv), {"max_steps": 9, "input_resume": "state"}
    straight = eh.train(trial, config, run_dir="straight")
    assert "it has CSVDatasetV2" in capsys.readouterr().err
    with monkeypatch.context() as earlier_release:
        trusted = TRUSTED_DATASETS | {"CSVDatasetV2"}
        earlier_release.setattr(iterator_state, "TRUSTED_DATASETS", trusted)
        half = eh.train(trial, {**config, "max_steps": 4}, run_dir="resumed")
    assert json.loads(position_file(half).read_text())["state_at_batch"] == 4
    resumed = eh.train(trial, config, run_dir="resumed")
    assert largest_difference(straight, resumed) == 0
    assert json.loads(position_file(resumed).read_text())["state_at_batch"] is None


class Masked(tf.experimental.BatchableExtensionType):
    __name__ = "tests.Masked"
    values: tf.Tensor
    mask: tf.Tensor


def composite_batches():
    def pack(features, labels):
        x = features["x"]
        return {
            "ragged": tf.RaggedTensor.from_tensor(x),
            "nested": (tf.sparse.from_dense(x), {"masked": Masked(x, x > 0), "none": None}),
            "optional": tf.experimental.Optional.from_value(features["id"]),
            "y": tf.RaggedTensor.from_tensor(labels[:, None]),
        }

    return records(40).batch(8).map(pack).shuffle(2)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_composite_tensors():
    def labelled():
        return composite_batches().map(lambda each: (each, each["y"]))

    def unlabelled():
        return composite_batches().map(lambda each: (each, None))

    def model(features, labels, mode):
        sparse, masked = features["nested"][0], features["nested"][1]["masked"]
        x = features["ragged"].to_tensor() + tf.sparse.to_dense(sparse)
        x += tf.where(masked.mask, masked.values, 0)
        logits = logits_of({"x": x, "id": features["optional"].get_value()})
        return spec_of(logits, (features["y"] if labels is None else labels).flat_values, mode)

    trial, config = trial_of(model, labelled, unlabelled), {"max_steps": 6, "validate_every": 3}
    straight = eh.train(trial, config, run_dir="straight")
    half = eh.train(trial, {**config, "max_steps": 1}, run_dir="half")
    assert json.loads(position_file(half).read_text())["state_at_batch"] == 1
    for mode in "state", "replay":
        shutil.copytree("half", mode)
        run = eh.train(trial, {**config, "input_resume": mode}, run_dir=mode)
        assert largest_difference(straight, run) == 0
        assert (run.metrics, run.metrics["count"], run.exact_resume) == (straight.metrics, 40, True)


def causes_of(make, deterministic=True):
    with tf.Graph().as_default():
        iterator = v1.data.make_initializable_iterator(make())
        ops = ancestry.ancestors([iterator.get_next().op])
        v1.train.Saver(allow_empty=True)
        return " ".join(inexact_causes(behind(ops), deterministic=deterministic))


def test_an_input_that_reads_what_training_changes_is_reported():
    def scheduled():
        step = v1.train.get_global_step()
        return batches().map(lambda features, y: (features, y / tf.cast(step + 1, tf.float32)))

    run = eh.train(trial_of(train_input=scheduled), {"max_steps": 1}, run_dir="run")
    assert "the input reads global_step" in run.inexact_resume_causes[0]

    def counting():
        count = v1.get_variable("count", initializer=0, use_resource=True)
        return numbers().map(lambda _: count.assign_add(1))

    def frozen():
        scale = v1.get_variable("scale", initializer=np.int64(2), use_resource=True)
        return numbers().map(lambda n: n * scale)

    def looking_up(is_filled_at_start):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0, name="seen")
        insert = table.insert(np.int64(1), np.int64(2))
        if is_filled_at_start:
            v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, insert)
        return numbers().map(table.lookup)

    assert "reads count" in causes_of(counting)
    assert "reads seen" in causes_of(lambda: looking_up(False))
    assert causes_of(frozen) == causes_of(lambda: looking_up(True)) == ""


def slow_at_first(n):
    return tf.numpy_function(
        lambda n: time.sleep(0.05 * (n == 0)) or n, [n], n.dtype, stateful=False
    )


def sloppy():
    return numbers().map(slow_at_first, 2, deterministic=False)


def test_an_order_that_depends_on_timing_is_reported():
    for make in (
        sloppy,
        lambda: numbers(1).flat_map(lambda _: sloppy()),
        lambda: with_options(numbers().map(slow_at_first, 2), deterministic=False),
        lambda: numbers().apply(
            experimental.parallel_interleave(
                lambda n: Dataset.from_tensors(n).map(slow_at_first), 2, sloppy=True
            )
        ),
    ):
        assert "depends on timing" in causes_of(make, deterministic=False)
        assert causes_of(make) == ""
        with sessions.op_determinism(True), (source := Input(make)).session() as session:
            assert source.read(session, 5) == [[0], [1], [2], [3], [4]]
    assert "timing" in causes_of(lambda: numbers().map(lambda _: tf.random.uniform([]), 2), False)
    assert causes_of(lambda: numbers().map(tf.square, 2).prefetch(2), deterministic=False) == ""


def test_a_keras_trials_arrays_keep_their_state():
    context = eh.TrialContext(
        setup_of(Config(hyperparameters={"global_batch_size": 2}), OneWorker())
    )
    options = {"repeat": True, "shuffle": True, "is_built": True}
    source = Input(lambda: to_dataset(lambda: (X, Y), context, **options))
    with source.session() as session:
        source.read(session, 1)
        assert source.state.take(session)


def test_a_snapshot_that_is_read_in_another_order_is_reported():
    assert causes_of(lambda: numbers().snapshot("snapshot")) == ""
    assert "snapshot" in causes_of(
        lambda: numbers().snapshot("snapshot", shard_func=lambda n: n // 3)
    )
