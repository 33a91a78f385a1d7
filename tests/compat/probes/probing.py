"""Runs probes, and writes what they find as JSON.

    python probing.py FOLDER OUTPUT [--reference=OUTPUT_OF_THE_REAL_ONE] [--only FILE.PROBE ...]

A probe is a function `probe_*` in a file of FOLDER. The same probe runs on a real old TensorFlow
and under `exec`, and test_old_tensorflows.py compares the findings. It gets a new graph, and
returns any nest of tensors and plain values. The findings are:

- those values and their static shapes, after each weight has been set from its name;
- the gradients of the float tensors for all weights, unless the probe is marked `no_gradients`;
- each variable's name, shape and type, and how it is initialized.
"""

import argparse
import gc
import importlib
import json
import re
import shutil
import sys
import time
import traceback
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.training import training_util
from tensorflow.python.util import deprecation

v1 = tf.compat.v1
# Optimizing these small graphs would take longer than running them.
SESSION = v1.ConfigProto(
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}},
    inter_op_parallelism_threads=1,
    intra_op_parallelism_threads=1,
)


class Current:
    """The probe that is running."""

    # For its files.
    folder = None
    # The folder that it had on the real TensorFlow, or None if this is the real one.
    reference = None


def cases(**arguments):
    """Runs the probe once for each keyword, with that keyword's value."""

    def mark(probe):
        probe.cases = arguments
        return probe

    return mark


def no_gradients(probe):
    probe.has_gradients = False
    return probe


def normal(name, *shape):
    return np.asarray(np.random.RandomState(zlib.crc32(name.encode())).randn(*shape), "float32")


def given(name, *shape, dtype=tf.float32):
    """An input that is a weight, so that its gradient is compared too."""
    return tf.identity(v1.get_variable(name, shape, dtype, v1.zeros_initializer()))


def unsized(value, axes=1):
    """The same value, with no static size on its first axes."""
    value = tf.convert_to_tensor(value)
    return v1.placeholder_with_default(value, [None] * axes + value.shape.as_list()[axes:])


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
    raise AssertionError(f"{function} has not raised")


def new_session():
    """A session in which each weight has a value that follows from its name."""
    session = v1.Session(config=SESSION)
    session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
    session.run(v1.tables_initializer())
    weights = v1.trainable_variables()
    values = {
        each.initializer.inputs[1]: normal(each.op.name, *each.shape.as_list()) * 0.7
        for each in weights
    }
    session.run([each.initializer for each in weights], values)
    return session


def after(steps, train_op, feeds=None):
    """All variables, after some steps. `feeds` gives the feed_dict of a step's number."""
    with new_session() as session:
        for step in range(steps):
            session.run(train_op, feeds and feeds(step))
        return session.run({each.op.name: each for each in v1.global_variables()})


def run_config(**options):
    options = {"save_summary_steps": None, "log_step_count_steps": None, **options}
    return tf.estimator.RunConfig(session_config=SESSION, **options)


def continued(make_estimator, input_fn):
    """An Estimator that has trained on from a checkpoint of the real TensorFlow."""
    start = (Current.reference or Current.folder) / "start"
    if not Current.reference:
        make_estimator(str(start)).train(input_fn, steps=2)
    model_dir = Current.folder / "model"
    shutil.copytree(start, model_dir)
    v1.train.update_checkpoint_state(str(model_dir), str(model_dir / "model.ckpt-2"))
    return make_estimator(str(model_dir)).train(input_fn, steps=3)


def checkpoint_of(estimator):
    reader = tf.train.load_checkpoint(estimator.model_dir)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def leaves(value, path=""):
    if isinstance(value, (tf.SparseTensor, v1.SparseTensorValue)):
        value = {name: getattr(value, name) for name in ("indices", "values", "dense_shape")}
    if isinstance(value, tf.TensorArray):
        value = {"stacked": value.stack()}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, f"{path}/{key}")
    else:
        yield path, value


def plain(value):
    if not isinstance(value, (np.ndarray, np.generic, bytes)):
        return value if isinstance(value, (int, float, str, type(None))) else str(value)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        array = array.astype("S").astype("U").astype(object)
    return {"dtype": array.dtype.name, "shape": array.shape, "values": array.ravel().tolist()}


def start_of(variable):
    """The random ops behind the first value, with their float constants, or else the value."""
    pending, ops = [variable.initial_value.op], set()
    while pending:
        op = pending.pop()
        if op not in ops and "Variable" not in op.type:
            ops.add(op)
            pending += [each.op for each in op.inputs]
    random = sorted(op.type for op in ops if re.search("Uniform|Normal", op.type))
    if not random:
        return variable.initial_value
    constants = (op.outputs[0] for op in ops if op.type == "Const")
    sizes = {abs(float(tf.get_static_value(each))) for each in constants if _is_number(each)}
    return {"ops": re.sub("Stateless|Standard|V2", "", " ".join(random)), "scale": max(sizes)}


def _is_number(tensor):
    return tensor.dtype.is_floating and tensor.shape.ndims == 0


def gradients_of(tensors):
    floats = {path: each for path, each in tensors.items() if each.dtype.is_floating}
    weights = v1.trainable_variables()
    if not floats or not weights:
        return {}
    # Each element counts differently, or errors could cancel out.
    factors = [
        tf.reshape(tf.cos(tf.cast(tf.range(tf.size(y)), y.dtype)), tf.shape(y))
        for _, y in sorted(floats.items())
    ]
    found = tf.gradients([y for _, y in sorted(floats.items())], weights, factors)
    return {
        f"gradient/{weight.op.name}": tf.zeros_like(weight)
        if g is None
        else tf.convert_to_tensor(g)
        for weight, g in zip(weights, found)
    }


def findings_of(probe, arguments):
    found = dict(leaves(probe(*arguments), "value"))
    tensors = {path: each for path, each in found.items() if tf.is_tensor(each)}
    for path, tensor in tensors.items():
        found[f"static shape/{path}"] = str(tensor.shape.ndims and tensor.shape.as_list())
    if getattr(probe, "has_gradients", True):
        found.update(gradients_of(tensors))
    for each in v1.global_variables():
        kind = f"{each.dtype.base_dtype.name} {each.shape.as_list()} trainable={each.trainable}"
        found[f"variable/{each.op.name}"] = kind
        if each.trainable:
            found.update(leaves(start_of(each), f"start/{each.op.name}"))
    fetches = {path: each for path, each in found.items() if tf.is_tensor(each)}
    if fetches:
        starts = {path: fetches.pop(path) for path in list(fetches) if path.startswith("start/")}
        with new_session() as session:
            found.update(session.run(fetches))
            found.update(session.run(starts))
    return {path: plain(value) for path, value in found.items()}


def all_probes(folder):
    sys.path.insert(0, str(folder))
    for file in sorted(folder.glob("*.py")):
        for name, probe in list(vars(importlib.import_module(file.stem)).items()):
            if name.startswith("probe_"):
                yield f"{file.stem}.{name[len('probe_') :]}", probe


def save_time():
    """Turns off what no finding depends on. Each of these takes about a tenth of the time."""
    gc.disable()
    deprecation._PRINT_DEPRECATION_WARNINGS = False
    training_util.write_graph = lambda *args, **kwargs: None


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--reference", type=Path)
    parser.add_argument("--only", nargs="+")
    flags = parser.parse_args()
    v1.logging.set_verbosity(v1.logging.ERROR)
    save_time()
    for name, probe in all_probes(flags.folder):
        if flags.only and name not in flags.only:
            continue
        results, start = {}, time.process_time()
        shutil.rmtree(flags.output / name, ignore_errors=True)
        each_case = {case: [value] for case, value in getattr(probe, "cases", {}).items()}
        for case, arguments in (each_case or {"only": []}).items():
            Current.folder = flags.output / name / case
            Current.reference = flags.reference and flags.reference / name / case
            Current.folder.mkdir(parents=True)
            try:
                with tf.Graph().as_default():
                    results[case] = findings_of(probe, arguments)
            except Exception:
                results[case] = {"failure": traceback.format_exc()}
        (flags.output / f"{name}.json").write_text(json.dumps(results))
        print(f"{name}: {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    # The probes import this file by its name, and must share `Current` with it.
    importlib.import_module("probing").main()
