"""A script's calls of `train` share a graph where that changes nothing."""

import json
import textwrap

import psutil
import pytest
import support
import tensorflow as tf
from google.protobuf import text_format
from models import v1

from estimator_harness.estimator import trainer
from estimator_harness.estimator.input.position import InputPosition
from estimator_harness.scripts.reuse import training

SCRIPT = """
import json, os, random, sys
import numpy as np
import tensorflow as tf

v1, folder = tf.compat.v1, sys.argv[1]
os.makedirs(folder + "/data", exist_ok=True)
random.seed(0)
settings, noted, seed, options = {"rate": 0.01}, [], 1, {"steps": 3}
data = {"x": np.arange(20, dtype="f") / 10}

def write(name, text):
    with open(f"{folder}/data/{name}", "w") as file:
        file.write(text)

def records():
    return tf.data.Dataset.from_tensor_slices(data["x"])

def input_fn():
    return records().shuffle(20).repeat(2).batch(4).map(lambda x: ({"x": x}, x % 1)).prefetch(1)

def extra(hidden):
    return hidden

def model_fn(features, labels, mode):
    hidden = extra(tf.keras.layers.Dense(4)(features["x"][:, None]))
    loss = tf.reduce_mean((tf.reduce_sum(hidden, 1) - labels) ** 2)
    _, mean = v1.metrics.mean(loss)  # Its local variables start anew in each call.
    optimizer = v1.train.AdamOptimizer(settings["rate"] / (1 + tf.stop_gradient(mean)))
    step = optimizer.minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

def change():
    pass

write("a", "1\\n2\\n3\\n4\\n")
VARIATION
estimator = tf.estimator.Estimator(model_fn, folder, tf.estimator.RunConfig(tf_random_seed=seed))
estimator.train(input_fn, **options)
change()
estimator.train(input_fn, **options)
estimator.train(input_fn, **options)
with open(folder + "/effects.json", "w") as file:
    json.dump([len(noted), random.random()], file)
"""
DROPOUT = "def extra(hidden): return tf.nn.dropout(hidden, 0.5)\n"
TEXT = "tf.strings.to_number(tf.strings.split(tf.io.read_file(folder + '/data/a')))"
# What each adds to the script, and how many of its later two calls use the last one's graph.
VARIATIONS = {
    "no seed": ("seed = None", 2),
    "whole passes with a cache": (
        """
        options, whole = {}, records
        def records(): return whole().cache()
        """,
        2,
    ),
    "a new file": (
        """
        def records():
            files = tf.data.Dataset.list_files(folder + "/data/*", shuffle=False)
            return tf.data.TextLineDataset(files).map(tf.strings.to_number)
        def change(): write("b", "5\\n6\\n")
        options = {}
        """,
        2,
    ),
    "a file that is read whole": (
        f"""
        def records(): return tf.data.Dataset.from_tensor_slices({TEXT})
        def change(): write("a", "5 6 7 8")
        """,
        2,
    ),
    "a file in the model": (
        f"""
        def extra(hidden): return hidden * {TEXT}
        def change(): write("a", "5 6 7 8")
        """,
        0,
    ),
    "a file in a map": (
        f"""
        whole = records
        def records(): return whole().map(lambda x: x * {TEXT}[0])
        def change(): write("a", "5 6 7 8")
        """,
        0,
    ),
    "other vocabulary": (
        """
        def extra(hidden):
            words = v1.lookup.TextFileInitializer(folder + "/data/a", tf.string, -2, tf.int64, -1)
            place = v1.lookup.StaticHashTable(words, 9).lookup(tf.constant("2"))
            return hidden * tf.cast(place, tf.float32)
        def change(): write("a", "4\\n3\\n2\\n1\\n")
        """,
        1,
    ),
    "other data": ('def change(): data["x"] = data["x"] + 1', 1),
    "other setting": ('def change(): settings["rate"] = 0.1', 1),
    "an earlier checkpoint": (
        """
        def change():
            estimator.train(input_fn, steps=2)
            v1.train.update_checkpoint_state(folder, folder + "/model.ckpt-3")
        """,
        3,
    ),
    "dropout": (DROPOUT, 2),
    "dropout with no seed": (DROPOUT + "seed = None", 0),
    "an initializer's noise": (
        "def extra(hidden): return hidden + tf.keras.initializers.RandomNormal()([4])",
        0,
    ),
    "noise in a map": (
        """
        whole = records
        def records(): return whole().map(lambda x: x + tf.random.normal([]))
        """,
        0,
    ),
    "a shuffle in a function": ("input_fn, seed = tf.function(input_fn), None", 0),
    "a file that a library reads": (
        """
        def change(value=2.0):
            with tf.Graph().as_default():
                tf.constant(value, name="factor")
                v1.train.export_meta_graph(folder + "/data/graph")
        def extra(hidden):
            v1.train.import_meta_graph(folder + "/data/graph")
            return hidden * v1.get_default_graph().get_tensor_by_name("factor:0")
        change(1.0)
        """,
        0,
    ),
    "a registered gradient": (
        """
        @tf.RegisterGradient(folder)
        def scaled(op, gradient): return gradient * data["factor"]
        def extra(hidden):
            with v1.get_default_graph().gradient_override_map({"Identity": folder}):
                return tf.identity(hidden)
        def change(): data["factor"] = -1.0
        data, x = {"factor": 1.0}, data["x"]
        def records(): return tf.data.Dataset.from_tensor_slices(x)
        """,
        1,
    ),
    "a custom object": (
        """
        def scaled(x): return x * factors[-1]
        def extra(hidden): return tf.keras.layers.Activation("scaled")(hidden)
        def change(): factors.append(2.0)
        tf.keras.utils.get_custom_objects()["scaled"], factors = scaled, [1.0]
        """,
        1,
    ),
    "a look at a path": (
        """
        def extra(hidden): return hidden * (1.0 + os.path.lexists(folder + "/data/b"))
        def change(): write("b", "")
        """,
        0,
    ),
    "a summary": (
        "def extra(hidden): v1.summary.scalar('sum', tf.reduce_sum(hidden)); return hidden",
        2,
    ),
    "a canned model": (
        """
        columns = [tf.feature_column.numeric_column("x")]
        model_fn = tf.estimator.DNNLinearCombinedRegressor(
            folder, columns, dnn_feature_columns=columns, dnn_hidden_units=[3]
        )._model_fn
        """,
        2,
    ),
    "counted calls": ("def extra(hidden): noted.append(1); return hidden", 0),
    "hook": (
        """
        class Note(tf.estimator.SessionRunHook):
            def begin(self): noted.append(tf.constant(1).name)
        options["hooks"] = [Note()]
        """,
        0,
    ),
}
QUICK = ("no seed", "a new file", "other setting", "dropout with no seed")
# Stock draws these anew for each run, or in another way.
RANDOM = ("no seed", "dropout", "dropout with no seed", "a shuffle in a function")


def run(script, folder, *flags):
    assert support.command("exec", *flags, script, folder) == 0
    return tf.train.latest_checkpoint(str(folder)), json.loads(
        (folder / "effects.json").read_text()
    )


@pytest.mark.parametrize("name", support.cases(VARIATIONS, slow=VARIATIONS.keys() - QUICK))
def test_the_result_is_that_of_new_graphs(name, tmp_path, monkeypatch):
    variation, expected_reuses = VARIATIONS[name]
    script, reuses, run_again = tmp_path / "script.py", [], trainer.run_again
    script.write_text(SCRIPT.replace("VARIATION", textwrap.dedent(variation)))
    monkeypatch.setattr(trainer, "run_again", lambda *args: reuses.append(run_again(*args)))

    kept, effects = run(script, tmp_path / "kept", "--managed", "--set=seed=0")
    assert len(reuses) == expected_reuses
    if name in RANDOM:
        monkeypatch.setattr(training, "_is_plain", lambda plan: False)
        other, other_effects = run(script, tmp_path / "rebuilt", "--managed", "--set=seed=0")
        assert len(reuses) == expected_reuses
    else:
        other, other_effects = run(script, tmp_path / "stock")
    assert support.largest_difference(kept, other) <= (0 if name in RANDOM else 1e-6)
    assert effects == other_effects


def test_a_call_on_a_kept_graph_resumes_on_a_new_one(tmp_path, monkeypatch):
    script, flags = tmp_path / "script.py", ("--managed", "--set=seed=0")
    script.write_text(SCRIPT.replace("VARIATION", "seed = None"))
    straight, _ = run(script, tmp_path / "straight", *flags)
    advance = InputPosition.advance

    def advance_and_interrupt(position, *args):
        advance(position, *args)
        if position.step == 5:
            support.interrupt_self()

    with monkeypatch.context() as patch:
        patch.setattr(InputPosition, "advance", advance_and_interrupt)
        assert support.command("exec", *flags, script, tmp_path / "resumed") == 130
    resumed, _ = run(script, tmp_path / "resumed", *flags)
    assert support.largest_difference(resumed, straight) == 0


def test_a_session_that_takes_much_of_the_memory_is_not_kept(tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    ballast = "def extra(hidden): return hidden + v1.get_variable('ballast', [1000])[0]"
    script.write_text(SCRIPT.replace("VARIATION", ballast))
    # With Adam's slots, the ballast has 12,000 bytes.
    memory = psutil.virtual_memory()._replace(total=20 * 12_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(trainer, "run_again", lambda *_: pytest.fail("The session was kept."))
    checkpoint, _ = run(script, tmp_path / "run", "--managed")
    assert checkpoint.endswith("-9")


def test_a_call_on_a_kept_graph_closes_its_input_and_writes_stocks_files(tmp_path, monkeypatch):
    variation = """
    import psutil
    def records():
        return tf.data.TextLineDataset(folder + "/data/a").repeat().map(tf.strings.to_number)
    def change():
        assert not [file for file in psutil.Process().open_files() if "/data/" in file.path]
        os.remove(folder + "/graph.pbtxt")
    write("a", "1\\n2\\n" * 1000)
    """
    script, reuses, run_again = tmp_path / "script.py", [], trainer.run_again
    script.write_text(SCRIPT.replace("VARIATION", textwrap.dedent(variation)))
    monkeypatch.setattr(trainer, "run_again", lambda *args: reuses.append(run_again(*args)))
    checkpoint, _ = run(script, tmp_path / "run", "--managed")
    assert len(reuses) == 2

    written = text_format.Parse((tmp_path / "run/graph.pbtxt").read_text(), v1.GraphDef())
    assert "dense/kernel" in {node.name for node in written.node}
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(f"{checkpoint}.meta").restore(session, checkpoint)
        assert session.run(v1.train.get_global_step()) == 9
