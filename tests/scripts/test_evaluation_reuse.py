"""A script's evaluations share a model where that changes nothing, and give stock's results."""

import json
import textwrap

import pytest
import support

from estimator_harness.scripts.reuse.model_graph import ModelGraph

SCRIPT = """
import json, os, random, sys
import numpy as np
import tensorflow as tf

v1, folder = tf.compat.v1, sys.argv[1]
random.seed(0)
settings, noted = {"scale": 1.0}, []
WORDS = os.path.join(folder, "words")
data = {"x": np.arange(6, dtype="f"), "word": np.array(list("abcabc"))}

def write_words(text):
    with open(WORDS, "w") as file:
        file.write(text)

def input_fn():
    return tf.data.Dataset.from_tensor_slices((data, data["x"] % 2)).batch(4)

def extra(features):
    return 0.0

def model_fn(features, labels, mode, params):
    tf.keras.layers.Dense(1).build([1])  # Its initializer draws from `random`.
    output = features["x"] * v1.get_variable("slope", initializer=0.5) * settings["scale"]
    loss = tf.reduce_mean((output + extra(features) - labels) ** 2)
    step = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_global_step())
    metrics = {"mean": v1.metrics.mean(output)}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops=metrics)

def change():
    pass

options = {}
os.makedirs(folder)
write_words("a\\nb\\nc\\n")
VARIATION
estimator = tf.estimator.Estimator(model_fn, folder)
estimator.train(input_fn, steps=2)
results = [estimator.evaluate(input_fn, **options)]
change()
results += [estimator.evaluate(input_fn, **options)]
estimator.train(input_fn, steps=2)
results += [estimator.evaluate(input_fn, steps=1, name="short", **options)]
with open(os.path.join(folder, "results.json"), "w") as file:
    json.dump([results, len(noted), random.random()], file, default=float)
"""
# What each adds to the script, and how many of its three evaluations must build a model to keep.
VARIATIONS = {
    "other data": ('def change(): data["x"] = data["x"] + 1', 1),
    "other setting": ('def change(): settings["scale"] = 2.0', 2),
    "counted calls": ("def extra(features): noted.append(1); return 0.0", 3),
    "printing": ("def extra(features): print('built'); return 0.0", 3),
    "other vocabulary": (
        """
        def extra(features):
            words = v1.lookup.TextFileInitializer(WORDS, tf.string, -2, tf.int64, -1)
            return tf.cast(v1.lookup.StaticHashTable(words, 9).lookup(features["word"]), tf.float32)
        def change(): write_words("c\\na\\nb\\n")
        """,
        2,
    ),
    "a constant feature": (
        """
        count, batches = 1, input_fn
        def input_fn():
            features, labels = v1.data.make_one_shot_iterator(batches()).get_next()
            return {**features, "count": tf.constant(count)}, labels
        def extra(features):
            return tf.reduce_mean(tf.math.top_k(features["x"], features["count"])[0])
        def change(): global count; count = 2
        """,
        0,
    ),
    "a table of weights": (
        """
        def extra(features):
            with v1.variable_scope("", reuse=True):
                slope = v1.get_variable("slope")
            pairs = tf.lookup.KeyValueTensorInitializer(["a"], tf.stop_gradient(slope)[None])
            return v1.lookup.StaticHashTable(pairs, 0.0).lookup(features["word"])
        """,
        3,
    ),
    "queue": (
        "input_fn = v1.estimator.inputs.numpy_input_fn(data, data['x'] % 2, 2, shuffle=False)",
        1,
    ),
    "hook": (
        """
        class Note(tf.estimator.SessionRunHook):
            def after_run(self, *_): noted.append(1)
        options["hooks"] = [Note()]
        """,
        0,
    ),
}
SLOW = ("printing", "hook", "a table of weights", "counted calls")


@pytest.mark.parametrize("name", support.cases(VARIATIONS, slow=SLOW))
def test_results_and_effects_are_stocks(name, tmp_path, monkeypatch):
    variation, expected_builds = VARIATIONS[name]
    script, builds, build = tmp_path / "script.py", [], ModelGraph.__init__
    script.write_text(SCRIPT.replace("VARIATION", textwrap.dedent(variation)))
    monkeypatch.setattr(ModelGraph, "__init__", lambda *args: builds.append(build(*args)))
    results = []
    for way, flags in (("stock", []), ("managed", ["--managed"])):
        assert support.command("exec", *flags, script, tmp_path / way) == 0
        results.append(json.loads((tmp_path / way / "results.json").read_text()))
        assert support.event_steps(tmp_path / way / "eval_short", "mean") == [4]

    (stock, *effects), (managed, *own_effects) = results
    assert managed == [pytest.approx(metrics, 1e-6) for metrics in stock]
    assert own_effects == effects or name == "queue"  # Which stock seeds from the system.
    assert len(builds) == expected_builds
