"""A TensorFlow that is newer than the tested ones: the real one, under another number."""

import os
import sys

import pytest
import tensorflow as tf
from models import model_fn, trial_of
from search_models import BOWL
from support import COMMAND, run_process, sets
from tensorflow.python.client import session
from tensorflow.python.framework import config as tf_config

import estimator_harness as eh
from estimator_harness.compat import versions

RENUMBER = """
import wrapt
wrapt.register_post_import_hook(lambda tf: setattr(tf, "__version__", "2.99.0"), "tensorflow")
"""


@pytest.mark.skipif(versions.has_estimator(tf.__version__), reason="2.15 has no tf-keras")
def test_it_is_tried_with_one_warning_and_an_older_tf_keras(tmp_path, run_dir):
    (tmp_path / "sitecustomize.py").write_text(RENUMBER)
    (tmp_path / "tensorflow-2.99.0.dist-info").mkdir()
    (tmp_path / "tensorflow-2.99.0.dist-info/METADATA").write_text(
        "Name: tensorflow\nVersion: 2.99.0\n"
    )
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    config = {"max_steps": 1, "hyperparameters.x": {"type": "int", "min": 0, "max": 9}}
    config |= {"search.max_trials": 2, "search.method": "random"}
    done = run_process(
        *COMMAND, "search", BOWL, f"--run_dir={run_dir}", *sets(config), env=variables
    )
    assert done.returncode == 0, done.stderr
    logged = "".join(path.read_text() for path in run_dir.rglob("*.log"))
    assert done.stderr.count("TensorFlow 2.99.0 is newer than 2.22") == 1
    assert "is newer than" not in logged
    assert [trial["state"] for trial in eh.load_run(run_dir).trials] == ["completed"] * 2


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (tf_config, "is_op_determinism_enabled"),
        (session.BaseSession, "_make_callable_from_options"),
    ],
    ids=["of a module", "of a class"],
)
def test_a_missing_name_is_given_with_the_fix(owner, name, run_dir, monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.99.0")
    monkeypatch.delattr(owner, name)
    fix = r"missing with TensorFlow 2\.99\.0.*pip install 'tensorflow==2\.22\.\*'"
    with pytest.raises(eh.UsageError, match=rf"needs tensorflow\.python\S+\.{name}, .*{fix}"):
        eh.train(trial_of(), {"max_steps": 3}, run_dir=run_dir)


def test_the_users_own_missing_name_stays_their_error(run_dir, monkeypatch):
    def model(features, labels, mode):
        return model_fn(features, tf.no_such_op(labels), mode)

    monkeypatch.setattr(tf, "__version__", "2.99.0")
    with pytest.raises(AttributeError, match="no_such_op"):
        eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir)
