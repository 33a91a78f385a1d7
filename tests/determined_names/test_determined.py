"""Models and experiment files as Determined 0.21 had them."""

import dataclasses

import pytest
import tensorflow as tf
import yaml
from support import command, largest_difference, setup_of, steps

import estimator_harness as eh
from estimator_harness.cluster.collective import OneWorker
from estimator_harness.config import sources

EXPERIMENT = """
name: mnist_const
entrypoint: trials:Mine
hyperparameters:
  global_batch_size: 8
  rate: {type: const, val: 0.1}
data: {source: here}
records_per_epoch: 200
searcher:
  name: single
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 2}
min_validation_period: {batches: 10}
min_checkpoint_period: {records: 160}
optimizations: {aggregation_frequency: 2, tensor_fusion_threshold: 64}
reproducibility: {experiment_seed: 7}
resources: {slots_per_trial: 1, resource_pool: gpus}
checkpoint_storage: {type: s3, secret_key: hunter2, save_trial_latest: 3, save_trial_best: 0}
environment: {image: some/image}
"""

ESTIMATOR = """
from typing import Dict

import models
import tensorflow as tf

import estimator_harness.determined as det
from estimator_harness.determined import estimator
from estimator_harness.determined.estimator import EstimatorTrial, ServingInputReceiverFn


class Other(models.Flexible):
    pass


class Mine(EstimatorTrial):
    def __init__(self, context: estimator.EstimatorTrialContext) -> None:
        self.context = context
        if context.get_hparam("rate") > 1:
            raise det.InvalidHP("too high")
        experiment, workers = context.get_experiment_config(), context.distributed
        print(
            context.get_global_batch_size(), context.get_per_slot_batch_size(),
            context.get_hparams()["global_batch_size"], context.get_initial_batch(),
            experiment["records_per_epoch"], experiment["searcher"]["max_length"],
            experiment["resources"]["slots_per_trial"], context.get_data_config(),
            workers.get_rank(), workers.get_size(), workers.get_num_agents(), workers.allgather(5),
            context.get_trial_id() > 0,
        )

    def model_fn(self, features, labels, mode):
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(self.context.get_hparam("rate"))
        optimizer = self.context.wrap_optimizer(optimizer)
        minimize = lambda loss: optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
        return models.spec_of(models.logits_of(features), labels, mode, minimize)

    def input_fn(self):
        records = self.context.wrap_dataset(models.records(192))
        return records.batch(self.context.get_per_slot_batch_size())

    def build_estimator(self):
        return tf.estimator.Estimator(self.model_fn)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(self.input_fn)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(self.input_fn, steps=None)

    def build_serving_input_receiver_fns(self) -> Dict[str, ServingInputReceiverFn]:
        # As TensorFlow 1 allowed.
        x, ids = (tf.compat.v1.placeholder(*each) for each in [("float32", [1, 4]), ("int64", [1])])
        assert x.shape[1].value == 4
        return {"raw": tf.estimator.export.build_raw_serving_input_receiver_fn({"x": x, "id": ids})}
"""

KERAS = """
import models
from tensorflow import keras

import estimator_harness.determined as det
from estimator_harness.determined.keras import InputData, TFKerasTrial, TFKerasTrialContext


class Mine(TFKerasTrial):
    def __init__(self, context: TFKerasTrialContext) -> None:
        self.context = context
        context.configure_fit(verbose=False, workers=2, **context.get_hparams().get("fit", {}))

    def build_model(self):
        model = keras.Sequential([keras.layers.Dense(1, "sigmoid", input_shape=[4])])
        model = self.context.wrap_model(model)
        optimizer = self.context.wrap_optimizer(keras.optimizers.legacy.Adam(0.1))
        model.compile(optimizer=optimizer, loss="binary_crossentropy", metrics=["accuracy"])
        return model

    def keras_callbacks(self):
        return [det.keras.callbacks.TensorBoard(update_freq="batch", profile_batch=0)]

    def build_training_data_loader(self) -> InputData:
        return models.X, models.Y

    def build_validation_data_loader(self) -> InputData:
        return models.X, models.Y
"""


def experiment(**changes):
    values = yaml.safe_load(EXPERIMENT)
    for key, value in changes.items():
        values[key] = {**values[key], **value} if key == "searcher" else value
    return values


def test_an_estimator_trial_runs_from_its_experiment_file(tmp_path, run_dir, capsys):
    (tmp_path / "trials.py").write_text(ESTIMATOR)
    (tmp_path / "const.yaml").write_text(EXPERIMENT)
    assert command("train", tmp_path / "const.yaml", f"--run_dir={run_dir}") == 0
    said = capsys.readouterr()
    assert "8 8 8 0 200 {'epochs': 2} 1 {'source': 'here'} 0 1 1 [5] True" in said.out
    assert said.err.count("resources.resource_pool") == said.err.count("environment") == 1
    run = eh.load_run(run_dir)
    assert (steps(run, "validation"), list(run.exports)) == ([5, 10, 15, 20, 25], ["raw"])
    assert run.checkpoints == [10, 20, 25]
    assert "hunter2" not in (run_dir / "config.yaml").read_text() + said.err

    # Two aggregated batches of 8 are one of 16.
    own = {"hyperparameters": {"global_batch_size": 16, "rate": 0.1}, "max_steps": 25, "seed": 7}
    at_once = eh.train(f"{tmp_path}/trials.py:Mine", own, run_dir=tmp_path / "own")
    assert largest_difference(run, at_once) < 1e-6

    longer = [f"--config={tmp_path / 'const.yaml'}", "--set=max_steps=26"]
    assert command("train", tmp_path, f"--run_dir={run_dir}", *longer) == 0
    assert "8 8 8 50 200" in capsys.readouterr().out
    assert tf.executing_eagerly() and tf.TensorShape([1])[0] is not tf.TensorShape([1]).dims[0]
    assert command("train", tmp_path, *longer, "--set=searcher.max_length.batches=9") == 2
    assert "such as max_steps" in capsys.readouterr().err


def test_env_has_what_a_trial_can_know_without_a_cluster():
    setup = setup_of(sources.resolve([experiment()]), OneWorker())
    context = eh.TrialContext(dataclasses.replace(setup, first_step=5))
    env = context.env
    assert env.hparams == {"global_batch_size": 8, "rate": 0.1}
    assert (env.trial_seed, env.steps_completed, env.on_cluster) == (7, 10, False)
    assert env.experiment_config["records_per_epoch"] == 200
    assert "hunter2" not in repr(env)
    context.env.container_gpus = ["mine"]
    assert context.env.container_gpus == ["mine"]
    with pytest.raises(AttributeError, match=r"no 'master_url' outside Determined. .* hparams"):
        _ = env.master_url


def test_a_keras_trial_ranks_by_its_val_metric_and_shuffles(tmp_path, capsys):
    (tmp_path / "trials.py").write_text(KERAS)

    def train(name, **fit):
        config = experiment(searcher={"metric": "val_accuracy"}, optimizations={})
        config["hyperparameters"]["fit"] = fit
        return eh.train(tmp_path, config, run_dir=tmp_path / name)

    run = train("default")
    assert "The TensorBoard callback is left out" in capsys.readouterr().err
    assert run.best_metrics["val_accuracy"] == run.best_metrics["accuracy"] > 0.7
    assert largest_difference(run, train("in_order", shuffle=False)) > 1e-3
    with pytest.raises(eh.UsageError, match="class_weight"):
        train("weighted", class_weight={0: 2})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from determined import keras", "write estimator_harness.determined for determined"),
        (
            "from estimator_harness.determined.keras.callbacks import EarlyStopping",
            "callbacks.EarlyStopping, but `fit` is never called",
        ),
    ],
)
def test_an_import_that_cannot_work_says_why(line, message, tmp_path, run_dir):
    (tmp_path / "trials.py").write_text(line)
    with pytest.raises(eh.UsageError, match=message):
        eh.train(tmp_path, experiment(), run_dir=run_dir)


def test_the_keys_translate():
    config = sources.resolve(
        [experiment(resources={"slots_per_trial": 4}, checkpoint_policy="all")]
    )
    assert config.hyperparameters == {"global_batch_size": 16, "rate": 0.1}
    assert (config.workers, config.accumulate_steps, config.per_slot_batch_size()) == (4, 2, 2)
    assert (config.max_steps, config.validate_every, config.checkpoint_every) == (25, 5, 5)
    assert (config.seed, config.keep_latest, config.keep_best, config.mode) == (7, 3, 0, "max")
    pinned = sources.resolve([experiment(), {"hyperparameters": {"global_batch_size": 40}}])
    assert pinned.max_steps == 10
    assert sources.resolve([experiment(), experiment(data=None)]).data == {}


RANGES = {
    "global_batch_size": {"type": "categorical", "vals": [4, 8]},
    "optimizer": {"rate": {"type": "log", "base": 10, "minval": -4, "maxval": -1, "count": 4}},
    "dropout": {"type": "double", "minval": 0.1, "maxval": 0.5, "count": 3},
    "layers": {"type": "int", "minval": 1, "maxval": 2, "count": 5},
}


@pytest.mark.parametrize(
    ("searcher", "expected"),
    [
        ({"name": "single"}, ("random", 1, None)),
        ({"name": "random", "max_trials": 9}, ("random", 9, None)),
        ({"name": "grid"}, ("grid", 2 * 4 * 3 * 2, None)),
        ({"name": "adaptive_asha", "max_trials": 16, "mode": "standard"}, ("asha", 16, 100)),
        (
            {"name": "async_halving", "max_trials": 5, "num_rungs": 4, "divisor": 2},
            ("asha", 5, 200),
        ),
    ],
)
def test_the_searchers_translate(searcher, expected):
    searcher = {**searcher, "max_length": {"batches": 3200}}
    given = experiment(hyperparameters=RANGES, searcher=searcher, min_checkpoint_period=None)
    config = sources.resolve([given])
    assert (config.search.method, config.search.max_trials, config.search.min_steps) == expected
    rate = {"type": "log", "min": 1e-4, "max": 0.1, "count": 4}
    assert config.hyperparameters["optimizer"] == {"rate": rate}
    assert config.hyperparameters["global_batch_size"]["values"] == [8, 16]


@pytest.mark.any_stack
def test_a_grid_of_exponents_runs(tmp_path, run_dir):
    (tmp_path / "trials.py").write_text(ESTIMATOR)
    rate = {"type": "log", "base": 10, "minval": -3, "maxval": 1, "count": 3}
    config = experiment(searcher={"name": "grid"})
    config["hyperparameters"]["rate"] = rate
    search = eh.search(tmp_path, config, run_dir=run_dir)
    assert sorted(trial["hyperparameters"]["rate"] for trial in search.trials) == [0.001, 0.1]
    assert search.trials[search.best_trial]["hyperparameters"] == {"rate": 0.1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"optimizations": {"aggregation_frequency": 2, "average_aggregated_gradients": False}},
            "always averaged",
        ),
        ({"optimizations": {"mixed_precision": "O1"}}, "Set 'precision'"),
        ({"optimizations": {"aggregation_frequncy": 2}}, "Did you mean 'aggregation_frequency'"),
        ({"searcher": {"source_trial_id": 4}}, "set warm_start"),
        ({"searcher": {"name": "pbt"}}, "must be one of single, random"),
        ({"searcher": {"max_length": 100}}, "must be a mapping"),
        ({"searcher": {"max_length": {"batches": 1, "epochs": 1}}}, "one unit"),
        ({"searcher": {"name": "random"}}, "max_trials' must be a whole number"),
        ({"records_per_epoch": None}, "needs 'records_per_epoch'"),
        ({"hyperparameters": RANGES}, "needs one global_batch_size"),
        ({"hyperparameters": {"rate": {"type": "Log"}}}, "rate.type' must be one of int, double"),
        ({"entrypoint": "python3 train.py"}, "must name a trial"),
        ({"entrypoint": "elsewhere:Mine"}, "has no elsewhere.py"),
        ({"serchers": {}}, "unknown key 'serchers'"),
    ],
)
def test_what_cant_be_honoured_is_refused(changes, message, tmp_path, run_dir):
    (tmp_path / "trials.py").write_text(ESTIMATOR)
    with pytest.raises(eh.UsageError, match=message):
        eh.train(tmp_path, experiment(**changes), run_dir=run_dir)


@pytest.mark.local
@pytest.mark.slow
def test_two_slots_give_the_answer_of_one(tmp_path):
    (tmp_path / "trials.py").write_text(ESTIMATOR)
    one, two = (
        eh.train(tmp_path, experiment(resources={"slots_per_trial": n}), run_dir=tmp_path / str(n))
        for n in (1, 2)
    )
    assert largest_difference(one, two) < 1e-5
    assert " 1 2 1 [5, 5] True" in (tmp_path / "2/logs/worker-1.log").read_text()
    assert eh.testing.check_trial(tmp_path, experiment()).exact_resume
