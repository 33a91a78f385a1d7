"""Prints the table of docs/performance.md: `compare.py [--pairs=N] [PART ...]`."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile

from measure import HERE, job

from estimator_harness.cluster import environment
from estimator_harness.compat import versions

SCALES = {"step": (1000, "ms"), "peak": (1, "MiB")}
# The seeds of a peer's initial weights and shuffles can't all be made ours.
METRIC_TOLERANCE = 0.02
CLICK_MODELS = ("criteo", "criteo_sparse", "criteo_large", "deep_fm")
BATCH_SIZES = {"wide_deep": 128, **dict.fromkeys(CLICK_MODELS, 256)}


def config_of(workload, data, steps=4000, **others):
    cadence = {"max_steps": steps, "validate_every": 200, "checkpoint_every": 200, "seed": 0}
    if workload == "cnn":
        rates = {"learning_rate": 4e-3, "decay_steps": steps}
        return {**cadence, "hyperparameters": {"global_batch_size": 64, "dropout": 0.2, **rates}}
    size = {"global_batch_size": BATCH_SIZES.get(workload, 64)}
    return {**cadence, "hyperparameters": size, "data": {"folder": data}, **others}


def in_turn(pairs, *jobs):
    """Runs the jobs `pairs` times, in an order that flips. Returns each one's results."""
    results = [[] for _ in jobs]
    for number in range(pairs):
        for index in sorted(range(len(jobs)), reverse=number % 2):
            results[index].append(job(*jobs[index]))
    return results


def show(title, key, above, below):
    ratios = [a[key] / b[key] for a, b in zip(above, below, strict=True)]
    scale, unit = SCALES.get(key, (1, "s"))
    first, second = (scale * statistics.median(e[key] for e in side) for side in (above, below))
    print(
        f"{title}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{first:.3g} {unit} against {second:.3g} {unit}",
        flush=True,
    )


def check_metric(workload, theirs, ours):
    phases = {name: [each["seconds"][name] for each in ours] for name in ours[0].get("seconds", ())}
    spent = ", ".join(f"{name} {statistics.median(secs):.1f}" for name, secs in phases.items())
    if spent:
        print(f"{workload}, our seconds: {spent}")
    name = "auc" if "auc" in ours[0]["metrics"] else "accuracy"
    theirs, ours = (statistics.median(e["metrics"][name] for e in side) for side in (theirs, ours))
    print(f"{workload}, {name}: theirs {theirs:.4f}, ours {ours:.4f}", flush=True)
    if abs(theirs - ours) > METRIC_TOLERANCE:
        sys.exit("The two don't reach the same metric, so their times say nothing.")


def estimator(workload, pairs, data):
    config, contenders = config_of(workload, data), ("train_and_evaluate", "harness", "bare_loop")
    stock, ours, bare = in_turn(pairs, *((each, workload, config) for each in contenders))
    check_metric(workload, stock, ours)
    show(f"{workload}, whole job, stock over ours", "whole", stock, ours)
    show(f"{workload}, a step, bare loop over ours", "step", bare, ours)
    show(f"{workload}, a step, stock over ours", "step", stock, ours)
    show(f"{workload}, a validation, stock over ours", "validation", stock, ours)
    show(f"{workload}, to the first step, ours over stock", "first_step", ours, stock)


def steps_alone(workload, data, steps):
    return config_of(workload, data, steps, validate_every=None, checkpoint_every=None)


def columns(workload, pairs, data):
    # Stock copies each table in each step, which takes too long with large ones.
    config = steps_alone(workload, data, 101 if workload == "criteo_large" else 1000)
    stock, ours = in_turn(pairs, *((c, workload, config) for c in ("estimator_train", "harness")))
    check_metric(workload, stock, ours)
    show(f"{workload}, a step, stock over ours", "step", stock, ours)
    show(f"{workload}, to the first step, ours over stock", "first_step", ours, stock)


def pytorch(pairs, data):
    """TORCH_PYTHON names a Python that has `torch` and `fbgemm-gpu-cpu`."""
    if "TORCH_PYTHON" not in os.environ:
        print("PyTorch is left out, since TORCH_PYTHON is not set.")
        return
    config, layers = steps_alone("criteo", data, 1000), ("fbgemm", "embedding_bag")
    contenders = ("harness", *(f"pytorch:{layer}" for layer in layers))
    ours, *theirs = in_turn(pairs, *((name, "criteo", config) for name in contenders))
    for layer, results in zip(layers, theirs, strict=True):
        show(f"criteo, a step, PyTorch with {layer} over ours", "step", results, ours)


def script(function, pairs, data):
    """An unedited script with ten evaluations."""
    config = config_of("wide_deep", data, validate_every=400, checkpoint_every=400)
    jobs = ((f"{way}:{function}", "wide_deep", config) for way in ("exec", "managed"))
    plain, managed = in_turn(pairs, *jobs)
    check_metric("wide_deep", plain, managed)
    show(f"wide_deep, a script's {function}, plain over managed", "whole", plain, managed)


def checkpoints(pairs, data):
    config = config_of("large_mlp", data, 6000, validate_every=None, checkpoint_every=2000)
    configs = ({**config, "async_checkpoints": is_on} for is_on in (True, False))
    on, off = in_turn(pairs, *(("waiting_for_checkpoints", "large_mlp", each) for each in configs))
    show("1 GB, the wait for a checkpoint, in the background over not", "wait", on, off)
    show("1 GB, the time of all steps and waits, in the background over not", "training", on, off)
    show("1 GB, peak memory, in the background over not", "peak", on, off)


def turns(pairs, data):
    for workload in ("mlp", "wide_deep"):
        config = steps_alone(workload, data, 2000)
        (both,) = in_turn(pairs, ("taking_turns", workload, config))
        bare, ours = ([{"step": each[side]} for each in both] for side in ("bare", "ours"))
        show(f"{workload}, a step in one process, bare loop over ours", "step", bare, ours)


def keras(pairs, data):
    config = config_of("cnn", data, steps=600)
    fit, ours = in_turn(pairs, ("fit", "cnn", config), ("harness", "cnn", config))
    check_metric("cnn", fit, ours)
    show("cnn, whole job, fit over ours", "whole", fit, ours)


def mlp_at_batch(data, batch, steps, **others):
    values = config_of("mlp", data, steps, validate_every=steps, checkpoint_every=None, **others)
    return {**values, "hyperparameters": {"global_batch_size": batch}}


def workers(pairs, data):
    small = mlp_at_batch(data, 64, 1200, workers=2)
    script, local, mpi, horovod = in_turn(
        pairs,
        ("horovod_script", "mlp", small),
        *(("harness", "mlp", {**small, "engine": name}) for name in ("local", "mpi", "horovod")),
    )
    check_metric("mlp", script, local)
    show("mlp, a step at 32 a worker, Horovod script over ours on local", "step", script, local)
    show("mlp, a step at 32 a worker, Horovod script over ours on MPI", "step", script, mpi)
    show("mlp, a step at 32 a worker, Horovod script over ours on Horovod", "step", script, horovod)


def scaling(pairs, data):
    alone, both = in_turn(
        pairs,
        ("harness_on_one_core", "mlp", mlp_at_batch(data, 512, 600)),
        ("harness", "mlp", mlp_at_batch(data, 1024, 600, workers=2)),
    )
    alone = [{"step": 2 * each["step"]} for each in alone]
    show("mlp, 1,024 examples at 512 a worker, one core over two", "step", alone, both)


def growth(pairs, data):
    jobs = (("harness", "mlp", config_of("mlp", data, steps)) for steps in (6000, 600))
    long, short = in_turn(pairs, *jobs)
    show("mlp, peak memory, 6,000 steps over 600", "peak", long, short)
    show("mlp, a step, 6,000 steps over 600", "step", long, short)


PARTS = {
    "mlp": lambda *arguments: estimator("mlp", *arguments),
    "wide_deep": lambda *arguments: estimator("wide_deep", *arguments),
    **{name: functools.partial(columns, name) for name in CLICK_MODELS},
    "pytorch": pytorch,
    "script": functools.partial(script, "train_and_evaluate"),
    "script_loop": functools.partial(script, "train_evaluate_loop"),
    "checkpoints": checkpoints,
    "turns": turns,
    "keras": keras,
    "workers": workers,
    "scaling": scaling,
    "growth": growth,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--data", help="A folder that prepare.py has filled. Default: a new one.")
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}. Default: all.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    print(f"TensorFlow {versions.installed_tensorflow()}, {environment.core_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        data = arguments.data or scratch
        if not arguments.data:
            subprocess.run([sys.executable, HERE / "prepare.py", data], check=True)
        for part in arguments.parts or PARTS:
            PARTS[part](arguments.pairs, data)
