"""`dataset.cache(path)` survives kills, workers and other runs, and holds its own input's data."""

import contextlib
import shutil
import types
from pathlib import Path

import pytest
import tensorflow as tf
from models import AtStep, records, trial_of, v1
from support import largest_difference, setup_of
from tensorflow.core.protobuf import snapshot_pb2

import estimator_harness as eh
from estimator_harness.config.schema import Config
from estimator_harness.estimator.input.file_cache import FileCaches

Dataset = tf.data.Dataset


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def cached(start=0, path="data/cache"):
    return lambda: Dataset.range(start, start + 4).cache(path)


@contextlib.contextmanager
def reading(make, mode="train", rank=0, size=1, **config):
    """Yields a function that reads so many elements, or all, from a one-shot iterator."""
    place = types.SimpleNamespace(rank=rank, size=size)
    caches = FileCaches.of_worker(mode, setup_of(Config(**config), place), is_sharded=True)
    graph = tf.Graph()
    with graph.as_default(), caches.active() if mode else contextlib.nullcontext():
        element = v1.data.make_one_shot_iterator(make()).get_next()

    def read(count=99):
        elements = []
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while len(elements) < count:
                elements.append(session.run(element))
        return elements

    with contextlib.closing(caches), v1.Session(graph=graph) as session:
        yield read


def read_all(make, **options):
    with reading(make, **options) as read:
        return read()


def whole_caches():
    return sorted(path.stem for path in Path("data").glob("*.index"))


def keep_files():
    shutil.copytree("data", "kept")


def as_if_killed():
    """Puts back what was on disk at `keep_files`, since ending a session tidies up."""
    shutil.rmtree("data")
    Path("kept").rename("data")


def test_a_whole_cache_is_read_from_the_users_path():
    def lines():
        return tf.data.TextLineDataset("lines").cache("data/cache")

    Path("lines").write_text("first")
    read_all(lines)
    Path("lines").unlink()
    assert read_all(lines) == [b"first"]
    assert whole_caches() == ["cache"]


@pytest.mark.parametrize("mode", ["train", None], ids=["ours", "stock"])
def test_another_pipelines_cache_is_not_read(mode):
    read_all(cached(), mode=mode)
    assert read_all(cached(10)) == [10, 11, 12, 13]
    assert whole_caches() == ["cache", "cache.1"]


def test_what_a_pipelines_python_refers_to_counts():
    def generated(start):
        numbers = list(range(start, start + 2))
        return lambda: Dataset.from_generator(lambda: numbers, tf.int64).cache("data/cache")

    assert [read_all(generated(start)) for start in (0, 5, 0)] == [[0, 1], [5, 6], [0, 1]]
    assert whole_caches() == ["cache", "cache.1"]


def test_a_dead_writers_files_are_cleared_and_no_others():
    read_all(cached(20, "data/cache_1"))
    with reading(cached()) as read:
        read(2)
        keep_files()
    as_if_killed()
    Path("data/cache.index").write_bytes(b"cut short")
    assert read_all(cached(10)) == [10, 11, 12, 13]
    assert whole_caches() == ["cache", "cache_1"]
    assert not [*Path("data").glob("*.lockfile"), *Path("data").glob("*.tempstate*")]


def test_an_unfinished_cache_with_no_owner_is_left_alone():
    with reading(cached(), mode=None) as read:
        read(2)
        keep_files()
    as_if_killed()
    leftovers = list(Path("data").iterdir())
    assert read_all(cached(10)) == [10, 11, 12, 13]
    assert leftovers and all(file.exists() for file in leftovers)
    assert whole_caches() == ["cache.1"]


@pytest.mark.parametrize("mode", ["train", None], ids=["ours", "stock"])
@pytest.mark.parametrize("scheme", ["", "file://"], ids=["locks", "no locks"])
def test_a_live_writer_is_left_alone(mode, scheme, tmp_path):
    path = f"{scheme}{tmp_path}/data/cache"
    with reading(cached(0, path), mode) as read:
        assert read(2) == [0, 1]
        assert read_all(cached(10, path)) == [10, 11, 12, 13]
        assert read() == [2, 3]
    assert read_all(cached(10, path)) == [10, 11, 12, 13]
    assert whole_caches() == ["cache", "cache.1"]


def test_a_trial_shares_a_cache_only_if_its_pipeline_is_the_same():
    for rate, start in (1, 0), (2, 0), (3, 10):
        assert read_all(cached(start), hyperparameters={"rate": rate})[0] == start
    assert whole_caches() == ["cache", "cache.1"]


def test_each_worker_of_each_number_has_its_own():
    for size in 1, 2, 3:
        for rank in range(size):
            start = 10 * size + rank
            assert read_all(cached(start), rank=rank, size=size)[0] == start
    assert read_all(cached(21), rank=1, size=2)[0] == 21
    assert len(whole_caches()) == 6


def test_a_path_that_is_computed_in_the_graph():
    def for_each_file():
        paths = Dataset.from_tensor_slices(["data/a", "", "data/b"])
        return paths.flat_map(lambda path: Dataset.range(2).cache(path))

    with reading(for_each_file, size=2) as read:
        read(1)
        keep_files()
    as_if_killed()
    assert read_all(for_each_file, size=2) == [0, 1] * 3
    assert whole_caches() == ["a.worker-0-of-2", "b.worker-0-of-2"]


def test_a_save_that_did_not_finish_is_not_loaded():
    def load():
        return Dataset.load("data", tf.TensorSpec([], tf.int64))

    Dataset.range(4).save("data")
    assert read_all(load) == [0, 1, 2, 3]
    metadata = Path("data/snapshot.metadata")
    record = snapshot_pb2.SnapshotMetadataRecord.FromString(metadata.read_bytes())
    record.finalized = False  # As a kill leaves it.
    metadata.write_bytes(record.SerializeToString())
    with pytest.raises(eh.UsageError, match="did not finish"):
        read_all(load)


def test_a_run_resumes_exactly_and_validates_on_its_own_data():
    def trial(*hooks):
        def input_fn(count):
            return records(count).shuffle(20).cache("data/cache").batch(8)

        return trial_of(
            train_input=lambda: input_fn(48), validation_input=lambda: input_fn(20), hooks=hooks
        )

    config = {"max_steps": 15, "validate_every": 8}
    straight = eh.train(trial(), config, run_dir="straight")
    shutil.rmtree("data")
    Path("data").mkdir()
    eh.train(trial(AtStep(3, lambda _: keep_files())), {**config, "max_steps": 3}, run_dir="run")
    as_if_killed()
    for max_steps in 9, 15:
        resumed = eh.train(trial(), {**config, "max_steps": max_steps}, run_dir="run")
    assert largest_difference(straight, resumed) == 0
    assert (resumed.metrics, resumed.exact_resume) == (straight.metrics, True)
    assert resumed.metrics["count"] == 20
    assert whole_caches() == ["cache", "cache.1"]
