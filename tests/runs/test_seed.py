"""What the user leaves unseeded follows from a secret that a run draws once, and keeps to."""

import os
import random
import re
import struct

import numpy as np
import pytest
import tensorflow as tf
from models import logits_of, raw_receiver, records, spec_of, trial_of, v1
from resuming import assert_resumes_exactly
from search_models import BOWL, Bowl
from support import command, largest_difference, weights

import estimator_harness as eh
from estimator_harness.config import seeds
from estimator_harness.graphs.random_streams import derive_seed
from estimator_harness.storage.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("drawn_seeds")

SOURCES = {
    "op": lambda: tf.random.uniform([]),
    "function": lambda: tf.function(lambda: tf.random.uniform([]))(),
    "raw": lambda: tf.raw_ops.RandomUniform(shape=tf.constant([], tf.int32), dtype=tf.float32),
    "python": lambda: tf.constant(random.random()),
    "numpy": lambda: tf.constant(np.random.rand(), tf.float32),
    "seeded": lambda: tf.random.uniform([], seed=3),
}


def noise_model_fn(features, mode):
    updates = [v1.train.get_global_step().assign_add(1)]
    for name, draw in {**SOURCES, "input": lambda: features}.items():
        updates.append(v1.get_variable(name, initializer=0.0).assign_add(draw()))
    return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=tf.group(updates))


def shuffled_numbers():
    return tf.data.Dataset.range(10**5, output_type=tf.float32).shuffle(10**5)


def noise_of(folder, config=(), run_config=None):
    def estimator():
        return tf.estimator.Estimator(noise_model_fn, config=run_config)

    trial = trial_of(
        None, shuffled_numbers, lambda: shuffled_numbers().take(1), estimator=estimator
    )
    return weights(eh.train(trial, {"max_steps": 2, **dict(config)}, run_dir=folder))


def equal_names(first, second):
    return {name for name in first if first[name] == second[name]} - {"global_step"}


def seed_of(run_dir):
    return RunDirectory(run_dir).read_seed()


def test_only_what_the_user_has_seeded_repeats(tmp_path):
    first = noise_of(tmp_path / "first")
    seed = seed_of(tmp_path / "first")
    assert equal_names(first, noise_of(tmp_path / "second")) == {"seeded"}
    assert equal_names(first, noise_of(tmp_path / "high", {"seed": seed ^ 2**127})) == {"seeded"}
    assert noise_of(tmp_path / "again", {"seed": seed}) == first


def test_a_run_configs_seed_is_honoured_as_in_stock(tmp_path):
    run_config = tf.estimator.RunConfig(tf_random_seed=7)
    first, second = (noise_of(tmp_path / name, run_config=run_config) for name in "ab")
    assert equal_names(first, second) == {"op", "function", "raw", "seeded", "input"}
    stock = tf.estimator.Estimator(noise_model_fn, tmp_path / "stock", run_config)
    assert stock.train(shuffled_numbers, steps=2).get_variable_value("input") == first["input"]


def test_a_resume_keeps_the_recorded_seed(tmp_path, monkeypatch):
    draws = iter([2**100, 2**100, *range(2**101, 2**101 + 9)])
    monkeypatch.setattr(seeds, "draw", lambda: next(draws))
    run_dir = assert_resumes_exactly(tmp_path, [3, 5], {"max_steps": 8}).run_dir
    with pytest.raises(eh.UsageError, match=r"seed: 'drawn, with checksum \w{8}' -> 0"):
        eh.train(trial_of(), {"seed": 0}, run_dir=run_dir)


def test_a_chosen_seed_is_kept_and_is_no_draw(run_dir):
    contexts = []
    trial = trial_of(contexts=contexts)
    eh.train(trial, {"seed": 5, "max_steps": 1}, run_dir=run_dir)
    eh.train(trial, {"max_steps": 2}, run_dir=run_dir)
    assert [each.get_trial_seed() for each in contexts] == [5, 5]
    with pytest.raises(eh.UsageError, match="another config:\n  seed: 5 -> None"):
        eh.train(trial, {"seed": None, "max_steps": 3}, run_dir=run_dir)


def varint(number):
    number %= 2**64
    parts = [number >> shift & 127 for shift in range(0, number.bit_length(), 7)]
    return bytes([*(part | 128 for part in parts[:-1]), parts[-1]])


def test_no_file_that_others_can_read_has_a_secret(run_dir, capsys):
    def model_fn(features, labels, mode):
        return spec_of(logits_of(features, dropout=0.3), labels, mode)

    def train_input():
        return records().shuffle(50).batch(8)

    def validation_input():
        return records().map(lambda x, y: (x, y + 0 * tf.random.uniform([]))).batch(64)

    hooks = [v1.train.CheckpointSaverHook(str(run_dir / "own"), save_steps=1)]
    exporters = [tf.estimator.LatestExporter("latest", raw_receiver)]
    trial = trial_of(model_fn, train_input, validation_input, hooks=hooks, exporters=exporters)
    eh.train(trial, {"max_steps": 2}, run_dir=run_dir)
    assert command("report", run_dir) == command("status", run_dir, "--json") == 0

    seed, secrets = seed_of(run_dir), []
    for stream in ("training", "validation", "other"):
        for place in range(12):
            pair = [half - 2**63 for half in divmod(seeds.derive(seed, (stream, place)), 2**64)]
            secrets += [*pair, derive_seed(*pair, 0), derive_seed(*pair, 0, "offset")]
    forms = [str(seed).encode()]
    for secret in secrets:
        forms += [str(secret).encode(), varint(secret), struct.pack("<q", secret)]
    files = [each for each in run_dir.rglob("*") if each.is_file()]
    assert {"graph.pbtxt", "saved_model.pb", "model.ckpt.meta"} <= {each.name for each in files}
    telling = {each for each in files if any(map(each.read_bytes().__contains__, forms))}
    assert telling == {run_dir / "seed.yaml"}
    private = {each.name for each in files if each.stat().st_mode & 0o777 == 0o600}
    assert private == {"seed.yaml", "iterator.bin"}
    assert str(seed) not in "".join(capsys.readouterr())


class ShowsItsSeed(Bowl):
    def build_estimator(self):
        print(f"my seed: {self.context.get_trial_seed()}", flush=True)
        np.random.seed(self.context.get_trial_seed())
        return super().build_estimator()


@pytest.mark.any_stack
def test_without_its_seed_a_run_can_be_read_but_not_resumed(run_dir):
    config = {"max_steps": 1, "hyperparameters": {"x": 1}}
    run = eh.train(ShowsItsSeed, config, run_dir=run_dir)
    os.remove(run_dir / "seed.yaml")
    assert eh.load_run(run_dir).metrics == run.metrics
    assert command("status", run_dir) == command("report", run_dir) == 0
    with pytest.raises(eh.UsageError, match=r"seed\.yaml, which is missing"):
        eh.train(ShowsItsSeed, {**config, "max_steps": 2}, run_dir=run_dir)
    with pytest.raises(eh.UsageError, match="asks for its seed"):
        run.estimator()


@pytest.mark.any_stack
def test_check_draws_once():
    contexts = []
    assert eh.testing.check_trial(trial_of(contexts=contexts)).exact_resume
    assert len({each.get_trial_seed() for each in contexts}) == 1


@pytest.mark.any_stack
def test_a_search_draws_once_and_its_seed_repeats_the_best_trial(tmp_path, run_dir):
    config = {"max_steps": 1, "hyperparameters": {"x": {"type": "float", "min": 0, "max": 9}}}
    for count in (1, 2):
        best = eh.search(BOWL, {**config, "search": {"max_trials": count}}, run_dir=run_dir)
    seed = seed_of(run_dir)
    assert seeds.is_drawn(seed)
    assert [seed_of(run_dir / "trials" / each) for each in "01"] == [seed] * 2
    files = [each for each in run_dir.rglob("*") if each.is_file()]
    assert {each.name for each in files if b"%d" % seed in each.read_bytes()} == {"seed.yaml"}

    given = [f"--config={run_dir / name}" for name in ("best_config.yaml", "seed.yaml")]
    assert command("train", BOWL, f"--run_dir={tmp_path / 'again'}", *given) == 0
    assert seed_of(tmp_path / "again") == seed
    assert largest_difference(eh.load_run(tmp_path / "again"), best) == 0


@pytest.mark.any_stack
def test_the_ranks_of_a_joined_job_share_the_draw(two_workers, run_dir):
    said = ""
    for steps in (1, 2):
        config = {"hyperparameters": {"x": 1}, "threads": 1, "max_steps": steps}
        model = f"{__file__}:ShowsItsSeed"
        said += two_workers.train(model, config, run_dir, DRAWS_SEEDS="1").said
    assert seeds.is_drawn(seed_of(run_dir))
    assert re.findall(r"my seed: (\d+)", said) == [str(seeds.narrow(seed_of(run_dir), "trial"))] * 4


@pytest.mark.any_stack
def test_a_run_in_a_bucket_keeps_its_seed(bucket, run_dir):
    url = f"{bucket.url}/run"
    for steps in (1, 2):
        eh.train(trial_of(), {"max_steps": steps}, run_dir=url)
    again = eh.train(trial_of(), {"max_steps": 2, "seed": seed_of(url)}, run_dir=run_dir)
    assert seeds.is_drawn(seed_of(url)) and again.metrics == eh.load_run(url).metrics
