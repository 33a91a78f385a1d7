"""The statements from which test_drawn_scripts.py draws scripts. They know nothing of the harness.

    python statements.py MODEL_DIR STATEMENT ...

All that a statement sees goes to seen.json, and into the learning rate of the next training.
"""

import glob
import json
import os
import re
import shutil
import subprocess
import sys
import zlib

import numpy as np
import tensorflow as tf

v1, gfile = tf.compat.v1, tf.io.gfile
OUT, seen = sys.argv[1], []
tick = getattr(sys, "tick", lambda: None)
X = np.random.normal(size=(12, 3)).astype("float32")


def model_fn(features, labels, mode, params):
    v1.get_variable("ballast", [600], trainable=False)
    rows = tf.nn.dropout(features["x"], 0.2) if mode == "train" else features["x"]
    guess = tf.reduce_sum(rows * v1.get_variable("w", [3]), 1)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"guess": guess})
    loss = tf.reduce_mean((guess - labels) ** 2)
    optimizer = v1.train.MomentumOptimizer(params["rate"], 0.5)
    train_op = optimizer.minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def batches():
    return tf.data.Dataset.from_tensor_slices(({"x": X}, X.sum(1))).shuffle(12).batch(4)


def serving():
    features = {"x": v1.placeholder(tf.float32, [None, 3])}
    return tf.estimator.export.ServingInputReceiver(features, features)


def model(folder=OUT):
    config = tf.estimator.RunConfig(folder, save_checkpoints_steps=2, keep_checkpoint_max=1)
    rate = 0.02 + zlib.crc32(repr(seen).encode()) % 100 / 2000
    return tf.estimator.Estimator(model_fn, config=config, params={"rate": rate})


def local(name=""):
    """In a bucket, it is a path in the working copy."""
    return os.path.join(model().model_dir, name)


class Log(v1.train.SessionRunHook):
    def after_run(self, context, values):
        with open(os.path.join(self.folder, "steps.txt"), "a") as file:
            print(context.session.run(v1.train.get_global_step()), "." * 300, file=file)
        tick()


def exports(folder=f"{OUT}/export"):
    names = gfile.listdir(folder) if gfile.exists(folder) else []
    return sorted(f"{folder}/{name.rstrip('/')}" for name in names)


def clear(folder):
    if gfile.exists(folder):
        gfile.rmtree(folder)


def train():
    hook = Log()
    hook.folder = local()
    model().train(lambda: batches().repeat(), steps=3, hooks=[hook])


def train_another():
    model(f"{OUT}/second").train(batches)


def train_and_evaluate():
    step = int(model().get_variable_value("global_step"))
    metrics, _ = tf.estimator.train_and_evaluate(
        model(),
        tf.estimator.TrainSpec(lambda: batches().repeat(), max_steps=step + 3),
        tf.estimator.EvalSpec(
            batches,
            name="during",
            exporters=tf.estimator.FinalExporter(f"final-{step}", serving),
            throttle_secs=0,
        ),
    )
    return float(metrics["loss"])


def evaluate():
    return float(model().evaluate(batches)["loss"])


def predict():
    return [float(row["guess"]) for row in model().predict(batches)]


def read_weights():
    return model().get_variable_value("w").tolist()


def export():
    model().export_saved_model(f"{OUT}/exports", serving)


def export_anew():
    clear(f"{OUT}/only")
    model().export_saved_model(f"{OUT}/only", serving)


def export_elsewhere():
    shutil.rmtree("exported", ignore_errors=True)
    path = model().export_saved_model("exported", serving).decode()
    shutil.rmtree("served", ignore_errors=True)
    shutil.move(path, "served")


def copy_checkpoint():
    clear(f"{OUT}/best")
    gfile.makedirs(f"{OUT}/best")
    for file in gfile.glob(f"{model().latest_checkpoint()}.*"):
        gfile.copy(file, f"{OUT}/best/{os.path.basename(file)}")


def copy_over():
    os.makedirs("kept", exist_ok=True)
    for file in glob.glob(f"{model().latest_checkpoint()}.*"):
        shutil.copy(file, f"kept/model{os.path.splitext(file)[1]}")


def copy_by_shell():
    command = f"rm -rf {local('shell')}; mkdir {local('shell')}; "
    command += f"cp {model().latest_checkpoint()}.* {local('shell')}"
    subprocess.run(command, shell=True, check=True)


def copy_export():
    for path in exports(local("exports"))[-1:]:
        shutil.rmtree(local("copied"), ignore_errors=True)
        shutil.copytree(path, local("copied"))


def move_export():
    for path in exports(local("exports"))[-1:]:
        shutil.rmtree(local("serving"), ignore_errors=True)
        os.rename(path, local("serving"))


def remove_export():
    for path in exports(f"{OUT}/exports")[:1]:
        gfile.rmtree(path)


def read_copy():
    found = gfile.glob(f"{OUT}/best/*.index")
    return [tf.train.load_variable(each.removesuffix(".index"), "w").tolist() for each in found]


def read_export():
    found = glob.glob(local("*/variables/variables.index"))
    readers = (tf.train.load_checkpoint(each.removesuffix(".index")) for each in sorted(found))
    return [reader.get_tensor("w").tolist() for reader in readers]


def read_events():
    files = gfile.glob(f"{OUT}/eval/events.*")
    events = (event for file in files for event in v1.train.summary_iterator(file))
    values = ((event.step, value) for event in events for value in event.summary.value)
    return sorted((step, value.simple_value) for step, value in values if value.tag == "loss")


def list_files():
    """Each process starts event files of its own, and a bucket keeps no empty folder."""
    paths = [os.path.relpath(f"{at}/{n}", local()) for at, _, ns in os.walk(local()) for n in ns]
    kept = (each for each in paths if "harness/" not in each and "tfevents" not in each)
    return sorted(re.sub(r"\d{10}", "TIME", each) for each in kept)


def append():
    with gfile.GFile(f"{OUT}/notes.txt", "a") as file:
        file.write(f"{len(seen)}\n")


for statement in sys.argv[2:]:
    seen.append(globals()[statement]())
    print("Seen by", statement, seen[-1], flush=True)
    tick()
with gfile.GFile(f"{OUT}/seen.json", "w") as results:
    results.write(json.dumps(seen))
