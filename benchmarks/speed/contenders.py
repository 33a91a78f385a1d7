"""One job in one process: `contenders.py CONTENDER WORKLOAD FOLDER CONFIG`.

It leaves the job's last metrics, and what it has timed itself, in FOLDER.json.
"""

import itertools
import json
import os
import re
import statistics
import sys
import time
from pathlib import Path

import wrapt

import estimator_harness as eh


def _timing(owner, method):
    """Returns a list that gets the seconds of each call of a method."""
    function, seconds = getattr(owner, method), []

    def timed(*arguments, **keywords):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(owner, method, timed)
    return seconds


def harness(workload, folder, config):
    timings = []
    wrapt.register_post_import_hook(
        lambda module: timings.append(_timing(module.Validator, "validate")),
        "estimator_harness.estimator.validation.validator",
    )
    model = f"workloads:{workload.title().replace('_', '')}"
    run = eh.train("fashion_mnist" if workload == "cnn" else model, config, run_dir=folder)
    later = timings[0][1:] if timings else []  # Other processes are not timed.
    validation = statistics.mean(later) if later else None
    return {"metrics": run.metrics, "validation": validation, "seconds": run.seconds}


def harness_on_one_core(workload, folder, config):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return harness(workload, folder, {**config, "threads": 1})


def _trial(workload, config, **replaced):
    import workloads

    return workloads.trial_class(workload)(workloads.stock_context(config, **replaced))


def train_and_evaluate(workload, folder, config):
    import tensorflow as tf

    trial = _trial(workload, config)
    estimator = trial.build_estimator(
        tf.estimator.RunConfig(
            folder, tf_random_seed=0, save_checkpoints_steps=config["checkpoint_every"]
        )
    )
    seconds = _timing(estimator, "evaluate")
    metrics, _ = tf.estimator.train_and_evaluate(
        estimator,
        trial.build_train_spec()._replace(max_steps=config["max_steps"]),
        trial.build_validation_spec()._replace(start_delay_secs=0, throttle_secs=0),
    )
    assert len(seconds) == config["max_steps"] // config["validate_every"]
    return {"metrics": metrics, "validation": statistics.mean(seconds[1:])}


def estimator_train(workload, folder, config):
    """Stock Estimator's steps, or under `exec --managed` a script's."""
    import tensorflow as tf

    trial = _trial(workload, config)
    run_config = tf.estimator.RunConfig(folder, 0, save_checkpoints_steps=config["max_steps"])
    estimator = trial.build_estimator(run_config)
    estimator.train(trial.build_train_spec().input_fn, max_steps=config["max_steps"])
    return {"metrics": estimator.evaluate(trial.build_validation_spec().input_fn, steps=None)}


def train_evaluate_loop(workload, folder, config):
    import tensorflow as tf

    trial = _trial(workload, config)
    estimator = trial.build_estimator(tf.estimator.RunConfig(folder, 0))
    for _ in range(config["max_steps"] // config["validate_every"]):
        estimator.train(trial.build_train_spec().input_fn, steps=config["validate_every"])
        metrics = estimator.evaluate(trial.build_validation_spec().input_fn, steps=None)
    return {"metrics": metrics}


def waiting_for_checkpoints(workload, folder, config):
    """Adds up the pauses between steps, wherever they come from, up to the last checkpoint."""
    import workloads

    result = harness(workload, folder, config)
    gaps = [b - a for a, b in itertools.pairwise(workloads.STEP_ENDS)][200:]
    usual, checkpoints = statistics.median(gaps), config["max_steps"] // config["checkpoint_every"]
    wait = sum(gap - usual for gap in gaps if gap > 20 * usual) / (checkpoints - 1)
    return {**result, "wait": wait, "training": sum(gaps)}


def _bare_steps(workload, folder, config):
    """Returns a function that takes 100 steps, and gives the seconds of one."""
    import tensorflow as tf

    v1, trial = tf.compat.v1, _trial(workload, config)
    estimator = trial.build_estimator(tf.estimator.RunConfig(folder))
    with tf.Graph().as_default():
        v1.train.create_global_step()
        iterator = v1.data.make_initializable_iterator(trial.build_train_spec().input_fn())
        spec = estimator.model_fn(*iterator.get_next(), "train", estimator.config)
        session = v1.Session(config=estimator.config.session_config)
        session.run([v1.global_variables_initializer(), iterator.initializer])
        step = session.make_callable(spec.train_op)

    def window():
        start = time.perf_counter()
        for _ in range(100):
            step()
        return (time.perf_counter() - start) / 100

    return window


def bare_loop(workload, folder, config):
    window = _bare_steps(workload, folder, config)
    return {"step": statistics.median(window() for _ in range(11))}


def taking_turns(workload, folder, config):
    """A run that lets a bare loop take 100 steps at each of its reports, 100 steps apart.

    Both then meet the same spells of a machine whose speed drifts.
    """
    from estimator_harness.estimator.reporting.recorder import Recorder

    window, report = _bare_steps(workload, f"{folder}-bare", config), Recorder.training
    bare, ours, resumed_at = [], [], [time.perf_counter()]

    def report_and_yield(*arguments, **keywords):
        report(*arguments, **keywords)
        ours.append((time.perf_counter() - resumed_at[-1]) / 100)
        bare.append(window())
        resumed_at.append(time.perf_counter())

    Recorder.training = report_and_yield
    harness(workload, folder, config)
    return {"bare": statistics.median(bare[1:]), "ours": statistics.median(ours[1:])}


def fit(workload, folder, config):
    import tensorflow as tf

    tf.keras.utils.set_random_seed(0)
    trial, size = _trial(workload, config), config["hyperparameters"]["global_batch_size"]
    records = tf.data.Dataset.from_tensor_slices(trial.build_training_data_loader())
    history = trial.build_model().fit(
        records.shuffle(len(records)).repeat().batch(size).prefetch(2),
        steps_per_epoch=config["validate_every"],
        epochs=config["max_steps"] // config["validate_every"],
        validation_data=trial.build_validation_data_loader(),
        validation_batch_size=size,
        callbacks=[tf.keras.callbacks.ModelCheckpoint(folder + "/{epoch}", save_weights_only=True)],
        verbose=0,
    )
    return {"metrics": {"accuracy": history.history["val_accuracy"][-1]}}


def horovod_script(workload, folder, config):
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvd.init()
    trial = _trial(
        workload,
        config,
        wrap_optimizer=hvd.DistributedOptimizer,
        wrap_dataset=lambda records: records.shard(hvd.size(), hvd.rank()),
    )
    own_folder = f"{folder}-{hvd.rank()}" if hvd.rank() else folder
    estimator = trial.build_estimator(tf.estimator.RunConfig(own_folder, 0))
    hooks = [hvd.BroadcastGlobalVariablesHook(0)]
    estimator.train(trial.build_train_spec().input_fn, hooks, config["max_steps"])
    metrics = estimator.evaluate(trial.build_validation_spec().input_fn)
    return None if hvd.rank() else {"metrics": metrics}


if __name__ == "__main__":
    contender, workload, folder, config = sys.argv[1:]
    if result := globals()[contender](workload, folder, json.loads(config)):
        # Not getrusage, which counts the parent's memory up to the start of this program.
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        result["peak"] = int(peak[1]) / 1024
        Path(f"{folder}.json").write_text(json.dumps(result, default=float))
