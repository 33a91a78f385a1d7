"""A small script to vary, run in real processes that really get killed."""

import json
import textwrap

HEAD = '''
import glob, json, os, shutil, subprocess, sys, tempfile, time
import numpy as np
import tensorflow as tf

v1, out, day = tf.compat.v1, "out", int(os.environ.get("DAY", 1))

def die(where="here"):
    if os.environ.get("KILL") == where:
        os.kill(os.getpid(), 9)

def show(*values):
    text = json.dumps(values, default=lambda each: each.tolist())
    print(f"shown: {text}\\n", end="", flush=True)  # In one write, which no log line can split.

def model_fn(features, mode, params):
    """It counts how often it has seen each of the numbers 0, 1 and 2."""
    v1.get_variable("ballast", [params.get("ballast", 500)], trainable=False)
    seen = v1.get_variable("seen", initializer=[0.0] * 3, trainable=False)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"seen": seen[None]})
    ones = tf.reduce_sum(tf.one_hot(tf.reshape(tf.cast(features, tf.int32), [-1]), 3), 0)
    with tf.control_dependencies([seen.assign_add(params.get("weight", 1) * ones)]):
        train_op = v1.train.get_global_step().assign_add(tf.constant(1, tf.int64)).op
    return tf.estimator.EstimatorSpec(mode, loss=tf.reduce_sum(seen + ones), train_op=train_op)

def estimator(folder=out, **params):
    config = tf.estimator.RunConfig(folder, save_checkpoints_steps=2, keep_checkpoint_max=1)
    return tf.estimator.Estimator(model_fn, config=config, params=params)

def rows(number=0):
    return tf.data.Dataset.from_tensors(number).repeat(4)

def serving():
    return tf.estimator.export.ServingInputReceiver(*[{"x": v1.placeholder(tf.int32, [None])}] * 2)

def counts(folder=out):
    return tf.train.load_variable(folder, "seen")

class Die(v1.train.SessionRunHook):
    def after_run(self, context, values):
        die(f"step {context.session.run(v1.train.get_global_step())}")
'''


class Job:
    def __init__(self, forks, folder, body):
        self.folder, self.out, self._forks = folder, folder / "out", forks
        folder.mkdir(exist_ok=True)
        self.write(body)

    def write(self, body):
        (self.folder / "script.py").write_text(HEAD + textwrap.dedent(body))

    def start(self, *flags, **variables):
        return self._forks.run(
            "exec", "--managed", *flags, "script.py", cwd=self.folder, **variables
        )

    def kill(self, where="here", *flags, **variables):
        done = self.start(*flags, KILL=where, **variables)
        assert done.was_killed, done.output
        return shown_in(done)

    def run(self, *flags, **variables):
        """Returns what the script has shown since it last started."""
        self.last = self.start(*flags, **variables).check()
        return shown_in(self.last)


def shown_in(done):
    lines = done.output.rpartition("starts again from its first line")[2].splitlines()
    return [json.loads(line.removeprefix("shown:")) for line in lines if line.startswith("shown:")]
