"""What a script that stopped under format 1 sees of a checkpoint that has been rotated away."""

import itertools
import shutil

import pytest
import tensorflow as tf

from estimator_harness.errors import RunError
from estimator_harness.storage import stock_names
from estimator_harness.storage.scripts.model_dir import ModelDir

v1 = tf.compat.v1
ENDINGS = ("index", "meta", "data-00000-of-00002", "data-00001-of-00002")


def save_in_two_shards(folder):
    with tf.Graph().as_default():
        for number in range(2):
            with tf.device(f"/cpu:{number}"):
                v1.Variable(number + 1, name=f"v{number}")
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            saver = v1.train.Saver(sharded=True, save_relative_paths=True)
            return saver.save(session, str(folder / "model.ckpt"), 6)


def store_with_view(folder, *, has_copy=True):
    prefix, view = save_in_two_shards(folder), folder / "harness/calls/0"
    view.mkdir(parents=True)
    (view / "latest").write_text("model.ckpt-6")
    for file in (folder / "checkpoint", *(stock_names.files_of(prefix) if has_copy else ())):
        shutil.copy(file, view)
    return ModelDir(folder).format_1_calls


def latest_in_view(store, folder):
    return tf.train.latest_checkpoint(str(folder), store.view(0))


def test_a_kill_in_the_middle_of_its_removal_loses_nothing(tmp_path):
    first = tmp_path / "first"
    first.mkdir()
    assert latest_in_view(store_with_view(first), first) == str(first / "model.ckpt-6")
    for count in range(1, len(ENDINGS) + 1):
        for removed in itertools.combinations(ENDINGS, count):
            folder = shutil.copytree(first, tmp_path / "+".join(removed))
            for ending in removed:
                (folder / f"model.ckpt-6.{ending}").unlink()
            prefix = latest_in_view(ModelDir(folder).format_1_calls, folder)
            assert [tf.train.load_variable(prefix, name) for name in ("v0", "v1")] == [1, 2]
            assert len(stock_names.files_of(prefix)) == len(ENDINGS)


@pytest.mark.parametrize("removed", ["index", "data-00001-of-00002"])
def test_with_no_room_for_a_copy_the_error_says_so(removed, tmp_path):
    store = store_with_view(tmp_path, has_copy=False)
    assert latest_in_view(store, tmp_path) == str(tmp_path / "model.ckpt-6")
    (tmp_path / f"model.ckpt-6.{removed}").unlink()
    with pytest.raises(RunError, match="no room to keep"):
        store.view(0)
