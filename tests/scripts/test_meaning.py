"""A managed script does what it does under plain `exec`, which is stock Estimator."""

import shutil

import pytest
import script_runs
import support

import estimator_harness as eh


@pytest.mark.parametrize("flow", script_runs.ALL)
def test_a_script_ends_as_with_stock(flow, stock_dir_of, tmp_path):
    stock = script_runs.Left.at(stock_dir_of(flow))
    managed = script_runs.run(tmp_path / "managed", flow)

    managed.assert_is_close_to(stock)
    assert managed.checkpoints == stock.checkpoints
    files = [script_runs.checkpoint_files(x) for x in (stock_dir_of(flow), tmp_path / "managed")]
    assert files[0] == files[1] or flow == "own_saver_hook"  # Whose files are never deleted.
    assert (tmp_path / "managed" / "graph.pbtxt").exists()
    status = eh.load_run(tmp_path / "managed")
    assert (status.state, status.inexact_resume_causes) == ("completed", [])


def test_a_hook_finds_a_large_checkpoint_as_soon_as_with_stock(tmp_path):
    left = script_runs.run(tmp_path, "hook_reads_a_large_checkpoint")
    assert left.results["files"] == [0, 0, 0, 0, 1, 1, 1]


def test_a_finished_script_runs_again_as_with_stock(stock_dir_of, tmp_path):
    shutil.copytree(stock_dir_of("epochs"), tmp_path / "stock")
    stock = script_runs.run(tmp_path / "stock", "epochs", flags=())
    for _ in range(2):
        managed = script_runs.run(tmp_path / "managed", "epochs")
    assert managed.weights["global_step"] == 30
    managed.assert_is_close_to(stock)
    assert managed.checkpoints == stock.checkpoints


def test_a_stock_model_dir_is_continued_and_its_files_stay(stock_dir_of, tmp_path, capsys):
    for name in ("stock", "managed"):
        shutil.copytree(stock_dir_of("epochs"), tmp_path / name)
    before = {each: each.read_bytes() for each in (tmp_path / "managed").glob("model.ckpt*")}

    stock = script_runs.run(tmp_path / "stock", "epochs", flags=())
    script_runs.run(tmp_path / "managed", "epochs").assert_is_close_to(stock)
    assert {each: each.read_bytes() for each in before} == before
    assert "from step 15, with all its variables. The input starts anew" in capsys.readouterr().err


def test_status_and_report_take_the_model_dir(tmp_path, capsys):
    left = script_runs.run(tmp_path, "epochs")

    run = eh.load_run(tmp_path)
    assert (run.model, run.step) == ("flows.py", 15)
    assert run.metrics == {"loss": left.results["loss"][-1]}
    assert support.steps(run, "validation") == [5, 10, 15]
    assert support.event_steps(tmp_path, "loss") == [5, 10, 15]
    assert support.command("status", tmp_path / "harness") == 0
    assert support.command("report", tmp_path, f"--output={tmp_path / 'page.html'}") == 0
    assert "flows.py" in (tmp_path / "page.html").read_text()
    assert support.command("evaluate", tmp_path) == 2
    assert "only the script can build its model" in capsys.readouterr().err


def test_the_seed_decides_what_the_script_leaves_to_chance(tmp_path):
    first, again, other = (
        script_runs.run(tmp_path / name, "epochs", "random", flags=("--managed", f"--set=seed={n}"))
        for name, n in zip("abc", (0, 0, 1), strict=True)
    )

    again.assert_is_close_to(first, 0)
    assert support.largest_difference(first.weights, other.weights) > 1e-3
    assert len(set(first.results["draw"] + other.results["draw"])) == 6
