"""Exporters are called as often as stock calls them, and find what they find there."""

import os
from pathlib import Path

import pytest
import tensorflow as tf
from models import AtStep, raw_receiver, trial_of
from support import interrupt_self

import estimator_harness as eh

CONFIG = {"max_steps": 20, "validate_every": 5, "checkpoint_every": 5}


class Noting(tf.estimator.Exporter):
    def __init__(self, name, calls, action=lambda step: None):
        self._name, self.calls, self.action = name, calls, action

    @property
    def name(self):
        return self._name

    def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
        step = int(checkpoint_path.rpartition("-")[2])
        self.action(step)
        assert tf.train.load_variable(checkpoint_path, "global_step") == step
        assert estimator.latest_checkpoint() == checkpoint_path
        kept = tf.train.get_checkpoint_state(estimator.model_dir).all_model_checkpoint_paths
        assert kept[-1] == checkpoint_path and len(kept) >= min(2, step // 5)
        found = {Path(each).suffix for each in tf.io.gfile.glob(f"{checkpoint_path}*")}
        assert found == {".index", ".meta", ".data-00000-of-00001"}
        self.calls.append((self.name, step, is_the_final_export))


def test_each_exporter_gets_each_validation_once_however_the_run_went(run_dir):
    calls, failures = [], [10, 20]

    def fail_once(step):
        if step in failures:
            raise ZeroDivisionError(failures.pop(0))

    def train(*hooks):
        exporters = [Noting("first", calls), Noting("second", calls, fail_once)]
        return eh.train(trial_of(hooks=hooks, exporters=exporters), CONFIG, run_dir=run_dir)

    with pytest.raises(KeyboardInterrupt):
        train(AtStep(5, lambda _: interrupt_self()))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            train()
    assert train().state == "completed"
    steps = (5, 10, 15, 20)
    assert calls == [(name, step, step == 20) for step in steps for name in ("first", "second")]


def test_stock_exporters_keep_as_many_exports_as_they_are_told(run_dir):
    def is_early(best_eval_result, current_eval_result):
        return current_eval_result["global_step"] <= 15

    def trial():
        return trial_of(
            exporters=[
                tf.estimator.LatestExporter("latest", raw_receiver, exports_to_keep=3),
                tf.estimator.BestExporter("best", raw_receiver, None, is_early, exports_to_keep=2),
            ]
        )

    eh.train(trial(), {**CONFIG, "max_steps": 10}, run_dir=run_dir)
    eh.train(trial(), CONFIG, run_dir=run_dir)
    kept = {
        folder.name: [
            tf.train.load_variable(f"{folder}/{version}/variables/variables", "global_step")
            for version in sorted(os.listdir(folder))
        ]
        for folder in (run_dir / "exports").iterdir()
    }
    assert kept == {"latest": [10, 15, 20], "best": [10, 15]}
