"""Which libraries get TensorFlow 1, and that the others work beside them."""

import importlib
import sys
import sysconfig

import pytest
import tensorflow as tf
from graphs import assert_close, normal, run

from estimator_harness.compat.tf1 import requirements

OLD, NEW, EITHER = "tf.placeholder", "tf.summary.create_file_writer", "tf.nn.relu"


@pytest.mark.parametrize(
    ("name", "uses", "requirement", "major"),
    [
        ("old_names", [OLD], None, "1"),
        ("common_names", [EITHER], None, "1"),
        ("new_names", [NEW], None, "2"),
        ("new_names_and_compat", [NEW, "tf.compat.v1.placeholder"], None, "2"),
        ("both_names", [OLD, NEW], None, "1"),
        ("new_names_and_contrib", [NEW, "tf.contrib.layers"], None, "1"),
        ("needs_two", [EITHER], "tensorflow>=2.1", "2"),
        ("needs_two_in_an_extra", [EITHER], "tensorflow-cpu>=2; extra == 'tf'", "2"),
        ("needs_tf_keras", [EITHER], "tf-keras", "2"),
        ("takes_any", [EITHER], "tensorflow>=1.13", "1"),
        ("bad_metadata", [EITHER], "tensorflow>=two!", "1"),
    ],
)
def test_a_library_gets_the_interface_it_was_written_for(
    name, uses, requirement, major, tmp_path, monkeypatch
):
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text(
        f"import tensorflow as tf\ndef names():\n    return {', '.join(uses)}\n"
    )
    if requirement:
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Name: {name}\nVersion: 1.0\nRequires-Dist: {requirement}\n"
        )
        (info / "RECORD").write_text(f"{name}/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module(name).tf.__version__[0] == major


def test_the_harness_and_tensorflows_companions_have_the_real_package():
    for name in (
        "estimator_harness.compat.private.lazy_adam",
        "tensorflow_estimator.python.estimator.estimator",
    ):
        assert importlib.import_module(name).tf is sys.modules["tensorflow"]


def test_tensorflow_2s_functions_work_in_a_graph():
    v2, x = tf.compat.v2, normal(2, 3)
    layer = v2.keras.layers.Dense(2)
    doubled = v2.function(lambda value: value * 2)(layer(tf.constant(x)))
    found, kernel = run([doubled, layer.kernel])
    assert_close(found, 2 * x @ kernel)


def test_tensorboard_writes_summaries():
    from tensorboard.plugins.scalar import summary

    written = tf.Summary.FromString(run(summary.op("loss", tf.constant(0.5))))
    assert tf.make_ndarray(written.value[0].tensor) == 0.5


def test_a_command_belongs_to_the_packages_that_were_installed_with_it(tmp_path, monkeypatch):
    (tmp_path / "zoo-1.dist-info").mkdir()
    (tmp_path / "zoo-1.dist-info/RECORD").write_text("../bin/feed,,\nzoo/a.py,,\nkeeper.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "bin"))
    assert requirements.packages_of_file(str(tmp_path / "bin/feed")) == {"zoo", "keeper"}
    assert requirements.packages_of_file(str(tmp_path / "bin/other")) == set()
