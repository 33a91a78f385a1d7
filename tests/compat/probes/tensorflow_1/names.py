"""That the real TensorFlow has each name that we provide, with the same arguments."""

import contextlib
import functools
import importlib
import inspect
import json
from pathlib import Path

import tensorflow as tf
from probing import Current

ROOT = Path(__file__).parents[4]
# Python 3.7 can't import the harness, but can run this one file if it skips the annotations.
SOURCE = (ROOT / "estimator_harness/compat/tf1/contrib/successors.py").read_text()
TABLES = {"__package__": "own"}
exec(f"from __future__ import annotations\n{SOURCE}", TABLES)

# Earlier releases of TensorFlow 1 had these, or they are not among the names that it exported.
NOT_IN_1_15 = """data.Dataset data.Iterator data.TFRecordDataset data.TextLineDataset
    distribute.AllReduceCrossTowerOps distribute.ReductionToOneDeviceCrossDeviceOps
    distribute.ReductionToOneDevice estimator.BaselineEstimator estimator.DNNEstimator
    estimator.DNNLinearCombinedEstimator estimator.InMemoryEvaluatorHook estimator.LinearEstimator
    estimator.make_early_stopping_hook estimator.make_stop_at_checkpoint_step_hook
    estimator.read_eval_metrics estimator.stop_if_higher_hook estimator.stop_if_lower_hook
    estimator.stop_if_no_decrease_hook estimator.stop_if_no_increase_hook"""


def named(path):
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, path.split("."), tf.contrib)
    module, _, name = f"tensorflow.contrib.{path}".rpartition(".")
    with contextlib.suppress(ImportError):
        return importlib.import_module(f"{module}.{name}")
    return getattr(importlib.import_module(module), name)


def arguments(value):
    """Each argument's name, and its default if that is a number, a string or a truth value."""
    try:
        signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    except (TypeError, ValueError):
        return []
    return [
        f"{each.name}={each.default}" if isinstance(each.default, (int, float, str)) else each.name
        for each in signature.parameters.values()
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def probe_arguments():
    """Ours may take more arguments after those of the real one."""
    paths = set(TABLES["NAMES"]) - set(NOT_IN_1_15.split())
    for module in ("framework", "layers", "losses", "metrics", "slim"):
        paths |= {f"{module}.{name}" for name in dir(named(module)) if name[0] != "_"}
    found = {path: arguments(named(path)) for path in paths}
    if not Current.reference:
        (Current.folder / "arguments").write_text(json.dumps(found))
    real = json.loads(((Current.reference or Current.folder) / "arguments").read_text())
    shared = found.keys() & real.keys()
    assert len(shared) > 600
    return {
        path: found[path] for path in shared if found[path][: len(real[path])] != real[path]
    } or "the same"


def probe_import_paths():
    return [path for path in TABLES["ALIASES"] if named(path) is not None]
