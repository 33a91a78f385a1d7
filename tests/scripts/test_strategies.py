"""A strategy within one process keeps stock's meaning, in a script and in a trial."""

import distributed_models as models
import pytest
import support
import tensorflow as tf

import estimator_harness as eh

v1 = tf.compat.v1
STRATEGIES = {
    "one_device": "v1.distribute.OneDeviceStrategy('/cpu:0')",
    "one_replica": "tf.distribute.MirroredStrategy(models.cpus(1))",
    "mirrored": "v1.distribute.MirroredStrategy(models.cpus(2))",
    "mirrored_3": "tf.distribute.MirroredStrategy(models.cpus(3))",
    "central": "v1.distribute.experimental.CentralStorageStrategy(models.cpus(2), '/cpu:0')",
}
SCRIPT = """
import os, sys
sys.path.append({tests!r})
import distributed_models as models, tensorflow as tf
v1 = tf.compat.v1

def rows(input_context):
    assert tf.distribute.get_strategy().num_replicas_in_sync == input_context.num_replicas_in_sync
    return models.batches(size=12 // input_context.num_replicas_in_sync, rows=58)

class Interrupts(v1.train.SessionRunHook):
    calls = 0
    def after_run(self, *_):
        self.calls += 1
        if f"{{epoch}} {{self.calls}}" == os.environ.get("FAIL_AT"):
            os.kill(os.getpid(), 2)

model = models.estimator(sys.argv[1], {strategy}, params={params})
for epoch in range(2):
    model.train(rows, hooks=[Interrupts()])
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # The script's own folder replaces the first entry.

    def run(name, strategy, *flags, status=0, **params):
        script = tmp_path / "script.py"
        script.write_text(
            SCRIPT.format(tests=str(support.TESTS), strategy=STRATEGIES[strategy], params=params)
        )
        assert support.command("exec", *flags, script, tmp_path / name) == status
        return status or support.weights(tf.train.latest_checkpoint(str(tmp_path / name)))

    return run


@pytest.mark.parametrize(
    ("strategy", "params"),
    [
        ("one_device", {}),
        ("one_replica", {}),
        ("mirrored", {}),
        pytest.param("mirrored_3", {"reduction": v1.losses.Reduction.SUM}, marks=pytest.mark.slow),
        ("central", {}),
    ],
)
def test_a_script_ends_as_stock_does(strategy, params, run, tmp_path):
    ours = run("ours", strategy, "--managed", **params)
    assert support.largest_difference(ours, run("stock", strategy, **params)) < 1e-5
    assert ours["global_step"] == 10 and eh.load_run(tmp_path / "ours").exact_resume


def test_a_script_resumes_to_the_same_bits_on_the_same_replicas(run, monkeypatch, capsys):
    flags = "--managed", "--set=seed=0"
    straight = run("straight", "mirrored", *flags, dropout=True)
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", "1 3")
        run("stopped", "mirrored", *flags, status=130, dropout=True)
    assert (
        support.largest_difference(run("stopped", "mirrored", *flags, dropout=True), straight) == 0
    )


STOPPING = """
import sys
sys.path.append({tests!r})
import distributed_models as models, tensorflow as tf

strategy = tf.compat.v1.distribute.MirroredStrategy(models.cpus(2))
model = models.estimator(sys.argv[1], strategy, eval_distribute=strategy)
stop = tf.estimator.experimental.make_early_stopping_hook(model, lambda: True, None, 1)
training = tf.estimator.TrainSpec(models.batches, hooks=[stop])
validation = tf.estimator.EvalSpec(models.batches, 2)
metrics, _ = tf.estimator.train_and_evaluate(model, training, validation)
assert metrics == model.evaluate(models.batches, 2) and metrics["global_step"] == 2, metrics
"""


def test_early_stopping_and_evaluation_under_a_strategy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "script.py").write_text(STOPPING.format(tests=str(support.TESTS)))
    assert support.command("exec", "--managed", tmp_path / "script.py", tmp_path / "out") == 0


def test_replicas_on_launched_workers_are_refused(run, capfd):
    run("out", "mirrored", "--managed", "--set=workers=2", status=2)
    assert "2 replicas in each of 2 workers" in capfd.readouterr().err


class Mirrored(eh.EstimatorTrial):
    def build_estimator(self):
        devices = models.cpus(self.context.get_data_config()["replicas"])
        return models.estimator(None, v1.distribute.MirroredStrategy(devices))

    def build_train_spec(self):
        return tf.estimator.TrainSpec(models.batches)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(models.batches, steps=None)


@pytest.mark.parametrize("input_resume", [pytest.param("state", marks=pytest.mark.slow), "replay"])
def test_a_trial_ends_as_stock_does_and_resumes_exactly(input_resume, tmp_path):
    config = {"data": {"replicas": 2}, "seed": 3, "input_resume": input_resume}
    straight = eh.train(Mirrored, {**config, "max_steps": 9}, run_dir=tmp_path / "straight")
    stock = models.estimator(tmp_path / "stock", v1.distribute.MirroredStrategy(models.cpus(2)))
    stock.train(lambda: models.batches().repeat(), max_steps=9)
    assert support.largest_difference(straight, stock.latest_checkpoint()) < 1e-5
    assert straight.metrics["loss"] == pytest.approx(stock.evaluate(models.batches)["loss"], 1e-5)

    eh.train(Mirrored, {**config, "max_steps": 4}, run_dir=tmp_path / "resumed")
    resumed = eh.train(Mirrored, {**config, "max_steps": 9}, run_dir=tmp_path / "resumed")
    assert support.largest_difference(resumed, straight) == 0 and resumed.exact_resume


def test_a_run_keeps_its_number_of_replicas(tmp_path, monkeypatch):
    config = {"data": {"replicas": 2}, "max_steps": 2}
    run_dir = eh.train(Mirrored, config, run_dir=tmp_path / "run").run_dir
    monkeypatch.setattr(models, "cpus", lambda _: ["/cpu:0", "/cpu:1", "/cpu:2"])
    with pytest.raises(eh.UsageError, match=r"1 x 2 batches a step .* nothing to 1 x 3"):
        eh.train(Mirrored, {**config, "max_steps": 4}, run_dir=run_dir)
