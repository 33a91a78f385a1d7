"""Scripts as people write them, which know nothing of the harness.

    python flows.py FLOW [random]

The model_dir is $OUT, so that a copy of it can be resumed with the same command. What the script
has seen goes to results.json there.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
OUT = os.environ["OUT"]
IS_RANDOM = "random" in sys.argv
X = np.random.RandomState(0).normal(size=(22, 3)).astype(np.float32)
Y = (X @ [[1.0], [-2.0], [0.5]] + 0.3).astype(np.float32)
results = {}


def model_fn(features, labels, mode, params):
    start = None if IS_RANDOM else v1.constant_initializer([[0.1], [0.2], [0.3]])
    weights = v1.get_variable("weights", [3, 1], initializer=start)
    bias = v1.get_variable("bias", [], initializer=v1.zeros_initializer())
    rate = v1.placeholder_with_default(0.05, [], name="rate")
    x = features["x"]
    if IS_RANDOM and mode == "train":
        x = tf.nn.dropout(x, 0.2)
    prediction = tf.matmul(x, weights) + bias
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, predictions=prediction)
    reduce = tf.reduce_sum if params.get("sums") else tf.reduce_mean
    loss = reduce(tf.square(prediction - labels))
    v1.add_to_collection("losses", loss)
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, [weights, bias]), 3.0)
    optimizer, step = v1.train.MomentumOptimizer(rate, 0.5), v1.train.get_global_step()
    train_op = optimizer.apply_gradients(zip(gradients, [weights, bias], strict=True), step)
    with tf.control_dependencies([train_op]):
        train_op = step.assign_add(params.get("extra_steps", 0)).op
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def estimator(folder="", params=None, **config):
    config = {"save_checkpoints_steps": 4, "keep_checkpoint_max": 2, **config}
    run_config = tf.estimator.RunConfig(os.path.join(OUT, folder), **config)
    return tf.estimator.Estimator(model_fn, config=run_config, params=params)


def once():
    """Six batches, of which the last is short."""
    data = tf.data.Dataset.from_tensor_slices(({"x": X}, Y))
    return (data.shuffle(22) if IS_RANDOM else data).batch(4)


def for_ever():
    return once().repeat()


def serving_input():
    features = {"x": v1.placeholder(tf.float32, [None, 3])}
    return tf.estimator.export.ServingInputReceiver(features, features)


def note(name, value):
    results.setdefault(name, []).append(np.asarray(value).tolist())


class Decay(v1.train.SessionRunHook):
    def __init__(self):
        self.rate, self.losses = 0.05, []

    def before_run(self, context):
        loss = v1.get_collection("losses")[0]
        return v1.train.SessionRunArgs(loss, {"rate:0": self.rate})

    def after_run(self, context, values):
        self.losses.append(float(values.results))
        self.rate *= 0.9 + 0.05 * (random.random() if IS_RANDOM else 1)


class Swap(v1.train.CheckpointSaverListener):
    """Has checkpoints hold other weights than training does, as for a moving average."""

    def __init__(self, stop_at=None):
        self.calls, self.stop_at = [], stop_at

    def begin(self):
        self.bias = next(each for each in v1.global_variables() if each.op.name == "bias")
        self.up, self.down = self.bias.assign(self.bias * 4), self.bias.assign(self.bias / 4)

    def before_save(self, session, step):
        self.calls.append(f"before {step}")
        session.run(self.up)

    def after_save(self, session, step):
        self.calls.append(f"after {step}")
        session.run(self.down)
        return step == self.stop_at

    def end(self, session, step):
        self.calls.append(f"end {step}")


def epochs():
    model, hook = estimator(), Decay()
    for _ in range(3):
        model.train(for_ever, steps=5, hooks=[hook])
        note("loss", model.evaluate(once)["loss"])
        note("draw", np.random.rand() if IS_RANDOM else 0)
    note("losses seen", len(hook.losses))
    note("rate", hook.rate)
    note("export", bool(model.export_saved_model(os.path.join(OUT, "export"), serving_input)))


def slow_epochs():
    class Wait(v1.train.SessionRunHook):
        def after_run(self, context, values):
            time.sleep(0.05)

    model, hook = estimator(), Decay()
    for _ in range(4):
        model.train(for_ever, steps=10, hooks=[hook, Wait()])
        note("loss", model.evaluate(once)["loss"])


def reads_the_model_dir():
    model = estimator(keep_checkpoint_max=1)

    def saved_step():
        return model.get_variable_value("global_step") if model.latest_checkpoint() else 0

    while (step := saved_step()) < 9:
        model.train(for_ever, max_steps=step + 3)
        model.train(for_ever, max_steps=step + 3)
        note("prediction", max(each[0] for each in model.predict(once)))


def two_estimators():
    first, second = estimator(), estimator("second", {"sums": True, "extra_steps": 1})
    for _ in range(2):
        first.train(once)
        second.train(for_ever, steps=5)
        note("step", [each.evaluate(once, name="dev")["global_step"] for each in (first, second)])
    note("weights", second.get_variable_value("weights"))


def train_and_evaluate():
    model, listener = estimator(), Swap()
    exporters = [
        tf.estimator.BestExporter("best", serving_input, exports_to_keep=None),
        tf.estimator.FinalExporter("final", serving_input),
    ]
    metrics, exports = tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(for_ever, max_steps=10, saving_listeners=[listener]),
        tf.estimator.EvalSpec(once, exporters=exporters, throttle_secs=0),
    )
    note("loss", metrics["loss"])
    note("exported", [bool(each) for each in exports])
    note("calls", listener.calls)


def stops_early():
    model, listener = estimator(), Swap(stop_at=8)
    model.train(for_ever, saving_listeners=[listener])
    note("calls", listener.calls)
    model = estimator("second")
    hook = tf.estimator.experimental.stop_if_lower_hook(
        model, "loss", 1e9, run_every_secs=None, run_every_steps=1
    )
    tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(for_ever, max_steps=100, hooks=[hook]),
        tf.estimator.EvalSpec(once, throttle_secs=0),
    )
    step = model.get_variable_value("global_step")
    # Stock's hook reads the step while it is counted, and now and then looks one step late.
    note("step", step if IS_RANDOM else step in (4, 5))


def own_saver_hook():
    model = estimator()
    model.train(for_ever, steps=7, hooks=[v1.train.CheckpointSaverHook(OUT, save_steps=3)])
    model.train(for_ever, steps=2)


def hook_reads_a_large_checkpoint():
    class Look(v1.train.SessionRunHook):
        def before_run(self, context):
            note("files", len(tf.io.gfile.glob(f"{OUT}/model.ckpt-4.index")))

    def large(features, labels, mode):
        v1.get_variable("ballast", [2**22], initializer=v1.zeros_initializer())
        return model_fn(features, labels, mode, {})

    tf.estimator.Estimator(large, config=estimator().config).train(for_ever, [Look()], steps=7)


def python_inputs():
    def rows():
        while True:
            for row in np.random.permutation(22) if IS_RANDOM else range(22):
                yield {"x": X[row]}, Y[row]

    def generated():
        signature = {"x": tf.TensorSpec([3])}, tf.TensorSpec([1])
        return tf.data.Dataset.from_generator(rows, output_signature=signature).batch(4).prefetch(2)

    model = estimator()
    model.train(v1.estimator.inputs.numpy_input_fn({"x": X}, Y, 4, 2, shuffle=IS_RANDOM))
    model.train(generated, steps=7)
    model.train(generated, steps=2)
    note("step", model.get_variable_value("global_step"))


def state_outside_hooks():
    class Counting(tf.estimator.Estimator):
        def fit(self, input_fn):
            return self.train(input_fn, hooks=[Count.of(self)])

    class Count(v1.train.SessionRunHook):
        @classmethod
        def of(cls, model):
            hook = cls()
            hook.model = model
            return hook

        def after_run(self, context, values):
            self.model.seen = getattr(self.model, "seen", 0) + 1

    def shuffled():
        generator.shuffle(order)
        return tf.data.Dataset.from_tensor_slices(({"x": X[order]}, Y[order])).batch(4)

    generator, order = np.random.RandomState(0), np.arange(22)
    model = Counting(model_fn, config=estimator().config)
    for _ in range(3):
        note("loss", model.fit(shuffled).evaluate(shuffled)["loss"])
    note("seen", model.seen)


def catches_an_error():
    def broken():
        raise FileNotFoundError("no such data")

    model = estimator()
    model.train(for_ever, steps=3)
    try:
        model.train(broken, steps=3)
    except FileNotFoundError as error:
        note("error", str(error))
    model.train(for_ever, steps=5)


def canned():
    optimizer = tf.keras.optimizers.legacy.Adagrad(0.1)
    columns = [tf.feature_column.numeric_column("x", [3])]
    for folder, options in (("", {}), ("second", {"optimizer": optimizer})):
        model = tf.estimator.LinearRegressor(columns, os.path.join(OUT, folder), **options)
        note("loss", model.train(lambda: once().repeat(2)).evaluate(once)["average_loss"])


def every_flow():
    """In one process, since starting workers is slow. Each flow has a folder of its own."""
    global OUT
    root = Path(OUT)
    root.mkdir(exist_ok=True)
    for name in sys.argv[2:]:
        OUT = str(root / name)
        with (root / "log.txt").open("a") as log:
            log.write(f"{name}\n")
        run(name)
    print("done")
    sys.exit(3)


def run(name):
    results.clear()
    globals()[name]()
    with tf.io.gfile.GFile(os.path.join(OUT, "results.json"), "w") as file:
        file.write(json.dumps(results))


if __name__ == "__main__":
    run(sys.argv[1])
