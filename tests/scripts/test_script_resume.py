"""A managed script that is killed and run again ends as an undisturbed one does."""

import random
import shutil

import pytest
import script_runs
import support

import estimator_harness as eh
from estimator_harness.compat.patches import file_events
from estimator_harness.storage import files

FLAGS = ("--managed", "--set=seed=0", "--set=checkpoint_every=3")
KILLS = 4


def run_with_copies(out, flow, monkeypatch):
    """Also returns the model_dir as a kill would have left it, before each write became durable."""
    copies, sync = [], files.sync

    @file_events.unobserved()
    def copy_and_sync(path):
        if "staging" not in path.parts:
            copy = out.with_name(f"killed-{len(copies)}")
            # Another thread may be removing these.
            copies.append(shutil.copytree(out, copy, ignore=shutil.ignore_patterns("pruned-*")))
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", copy_and_sync)
        return script_runs.run(out, flow, "random", flags=FLAGS), copies


def check_resumes(tmp_path, flow, monkeypatch, choose):
    undisturbed, copies = run_with_copies(tmp_path / "out", flow, monkeypatch)
    history = support.history(tmp_path / "out" / "harness")
    for copy in choose(copies):
        resumed = script_runs.run(copy, flow, "random", flags=FLAGS)
        resumed.assert_is_close_to(undisturbed, 0)
        assert support.history(copy / "harness") == history, copy.name
        assert eh.load_run(copy).exact_resume
        assert not (copy / "harness" / "journal").exists()
        if flow != "own_saver_hook":  # Which saves at every start, as it does with stock.
            assert resumed.checkpoints == undisturbed.checkpoints, copy.name


@pytest.mark.parametrize(
    "flow", support.cases(script_runs.ALL[:-1], slow=["two_estimators", "stops_early"])
)
def test_a_kill_changes_nothing(flow, tmp_path, monkeypatch):
    def spread(copies):
        size, generator = len(copies) // KILLS, random.Random(flow)
        return [generator.choice(copies[part * size :][:size]) for part in range(1, KILLS)]

    check_resumes(tmp_path, flow, monkeypatch, spread)


@pytest.mark.slow
@pytest.mark.parametrize("flow", script_runs.ALL[:-1])
def test_a_kill_at_any_write_changes_nothing(flow, tmp_path, monkeypatch):
    check_resumes(tmp_path, flow, monkeypatch, lambda copies: copies[::2])
