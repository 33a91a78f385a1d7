"""Drawn models, hooks, inputs and stop points, against stock and against a run left alone."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from models import IDS, TRAIN, X, Y, logits_of, records, spec_of, trial_of, v1
from support import history, interrupt_self, largest_difference

import estimator_harness as eh
from estimator_harness.estimator import seeding

STEPS = 14
Hook = v1.train.SessionRunHook


def counting(features):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0, name="counts")
    counts = table.lookup(features["id"])
    with tf.control_dependencies([table.insert(features["id"], counts + 0.1)]):
        return logits_of(features) + counts


def with_reference_variables(features):
    with v1.variable_scope(v1.get_variable_scope(), use_resource=False):
        return logits_of(features)


def partitioned(features):
    with v1.variable_scope("parts", partitioner=v1.fixed_size_partitioner(2)):
        return logits_of(features)


MODELS = {
    "plain": logits_of,
    "batch norm": lambda features: logits_of(features, batch_norm=True),
    "mutable table": counting,
    "reference variables": with_reference_variables,
    "partitioned": partitioned,
    "keras layer": lambda features: tf.keras.layers.Dense(1)(features["x"])[:, 0],
    "ragged": lambda features: logits_of(
        {**features, "x": tf.RaggedTensor.from_tensor(features["x"]).to_tensor(shape=[None, 4])}
    ),
}
OPTIMIZERS = {
    "adam": lambda: v1.train.AdamOptimizer(0.01),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "decay": lambda: v1.train.MomentumOptimizer(
        v1.train.exponential_decay(0.1, v1.train.get_global_step(), 3, 0.5), 0.9
    ),
}


class Shrink(Hook):
    """Changes the weights on a stock timer."""

    def begin(self):
        self.timer = v1.train.SecondOrStepTimer(every_steps=4)
        self.op = tf.group([each.assign(each * 0.9) for each in v1.trainable_variables()])

    def after_run(self, run_context, run_values):
        step = run_context.session.run(v1.train.get_global_step())
        if self.timer.should_trigger_for_step(step):
            self.timer.update_last_triggered_step(step)
            run_context.session.run(self.op)


class TakeABatch(Hook):
    def before_run(self, run_context):
        run_context.session.run(v1.get_collection("labels"))


HOOKS = {
    "shrink": Shrink,
    "take a batch": TakeABatch,
    "stop at step": lambda: v1.train.StopAtStepHook(num_steps=STEPS - 2),
    "log": lambda: v1.train.LoggingTensorHook(["global_step"], 3),
}


def from_csv(folder):
    np.savetxt(folder / "rows.csv", np.c_[X, IDS, Y][:50], "%.9g", ",", header="a", comments="")
    types = [*[tf.float32] * 4, tf.int64, tf.float32]
    rows = tf.data.experimental.CsvDataset(str(folder / "rows.csv"), types, header=True)
    return rows.map(lambda *row: ({"x": tf.stack(row[:4]), "id": row[4]}, row[5]))


def from_generator(folder):
    def rows():
        return (({"x": X[index], "id": IDS[index]}, Y[index]) for index in range(50))

    return tf.data.Dataset.from_generator(rows, output_signature=records().element_spec)


SOURCES = {"slices": lambda folder: records(50), "csv": from_csv, "generator": from_generator}
STAGES = {
    "shuffle": lambda data: data.shuffle(20),
    "filter": lambda data: data.filter(lambda features, _: features["id"] > 3),
    "cache": lambda data: data.cache(),
    "prefetch": lambda data: data.prefetch(3),
    "interleave": lambda data: data.interleave(lambda *row: data.from_tensors(row).repeat(2), 3),
}


class Stop(Hook):
    def __init__(self, stops):
        self.stops = stops

    def after_run(self, run_context, run_values):
        how = self.stops.pop(run_context.session.run(v1.train.get_global_step()), None)
        if how == "signal":
            interrupt_self()
        elif how == "error":
            raise ZeroDivisionError


def choice(options):
    return st.sampled_from(sorted(options))


def some(options, most):
    return st.lists(choice(options), max_size=most, unique=True)


@settings(max_examples=6, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(
    model=choice(MODELS),
    optimizer=choice(OPTIMIZERS),
    hooks=some(HOOKS, 3),
    source=choice(SOURCES),
    stages=some(STAGES, 3),
    stops=st.dictionaries(
        st.integers(1, STEPS - 3), choice({"signal", "error"}), min_size=1, max_size=2
    ),
    cadences=st.fixed_dictionaries(
        {}, optional=dict.fromkeys(["validate_every", "checkpoint_every"], st.integers(3, 7))
    ),
)
def test_any_run_ends_as_stock_does(
    tmp_path_factory, model, optimizer, hooks, source, stages, stops, cadences
):
    folder = tmp_path_factory.mktemp("drawn")

    def model_fn(features, labels, mode):
        def minimize(loss):
            # After the loss, which stock would otherwise read while the weights change.
            with tf.control_dependencies([loss, *v1.get_collection(v1.GraphKeys.UPDATE_OPS)]):
                return OPTIMIZERS[optimizer]().minimize(loss, v1.train.get_global_step())

        v1.add_to_collection("labels", labels)
        spec = spec_of(MODELS[model](features), labels, mode, minimize)
        return spec._replace(training_hooks=[HOOKS[each]() for each in hooks if mode == TRAIN])

    def data(mode):
        dataset = SOURCES[source](folder)
        for stage in stages:
            dataset = STAGES[stage](dataset)
        return dataset.batch(8).repeat(None if mode == TRAIN else 1)

    seeding.seed_globals(0)  # Keras initialisers take their seeds from there.
    config = tf.estimator.RunConfig(str(folder / "stock"), tf_random_seed=0)
    stock = tf.estimator.Estimator(model_fn, config=config).train(data, max_steps=STEPS)
    expected = stock.evaluate(data)

    def train(name, *more_hooks):
        trial = trial_of(model_fn, data, data, hooks=more_hooks)
        return eh.train(trial, {"max_steps": STEPS, **cadences}, run_dir=folder / name)

    straight = train("straight")
    assert largest_difference(straight, stock.latest_checkpoint()) == 0
    assert {**straight.metrics, "global_step": straight.step} == pytest.approx(expected, rel=1e-6)
    while stops:
        with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
            train("resumed", Stop(stops))
    resumed = train("resumed")
    assert largest_difference(resumed, straight) == 0 and resumed.exact_resume
    assert history(resumed) == history(straight)
