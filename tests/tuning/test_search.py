import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from search_models import BOWL
from support import (
    COMMAND,
    TESTS,
    background,
    command,
    has_ended,
    history,
    largest_difference,
    on_a_terminal,
    run_process,
    sets,
    wait_until,
)

import estimator_harness as eh
from estimator_harness.config import sources
from estimator_harness.storage.record import ModelRecord
from estimator_harness.storage.search import Draw, SearchDirectory, SearchRecord
from estimator_harness.tuning.ledger import Ledger
from estimator_harness.tuning.sampler import Sampler

X = {"x": {"type": "float", "min": 0, "max": 10}}
ASHA = {"hyperparameters": X, "max_steps": 12, "validate_every": 1, "search": {"max_trials": 8}}


def choices(*values):
    return {"type": "categorical", "values": list(values)}


def outline(search):
    return [{**trial, "run_dir": None} for trial in search.trials]


@pytest.mark.slow
def test_digits_beats_a_poor_default_and_its_best_config_repeats_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    short = {"max_steps": 180, "validate_every": 60}
    poor = eh.train("digits", {**short, "hyperparameters": {"learning_rate": 1e-5}}, run_dir="poor")
    arguments = sets({**short, "search.max_trials": 6, "search.parallel": 2})
    status, screen = on_a_terminal(*COMMAND, "search", "digits", *arguments)
    assert status == 0, screen
    assert "of 6 trials ended" in screen and "anew" not in screen
    search = eh.load_run("runs/digits-search")
    assert search.best_metrics["accuracy"] > 0.85 > 0.5 > poor.metrics["accuracy"]

    best = eh.load_run(search.trials[search.best_trial]["run_dir"])
    assert (search.checkpoint, search.exports) == (best.checkpoint, best.exports)
    config = "--config=runs/digits-search/best_config.yaml"
    assert run_process(*COMMAND, "train", "digits", config).returncode == 0
    assert largest_difference(eh.load_run("runs/digits"), best) == 0
    assert history("runs/digits") == history(best)

    capsys.readouterr()
    assert command("evaluate", search.run_dir, "--json") == 0
    assert json.loads(capsys.readouterr().out)["metrics"] == pytest.approx(best.metrics)
    assert command("export", search.run_dir, "--output=served") == 0
    assert list(Path("served/digits").glob("*/saved_model.pb"))
    assert command("train", "digits", f"--run_dir={search.run_dir}") == 2
    assert "`search` resumes it" in capsys.readouterr().err


@pytest.mark.any_stack
def test_each_fate_of_a_trial(run_dir, capsys):
    fates = choices(None, "invalid", "raises", "dies", "diverges", "validates_nan")
    config = {"max_steps": 2, "search": {"method": "grid", "parallel": 2}}
    config["hyperparameters"] = {"fate": fates, "x": {"type": "int", "min": 2, "max": 4}}
    search = eh.search(BOWL, config, run_dir=run_dir)  # Whose first trial happens to succeed.
    assert [trial["number"] for trial in search.trials] == list(range(15))
    assert sorted(map(int, os.listdir(run_dir / "trials"))) == list(range(15))
    causes = {
        "raises": 'KeyError: "the user\'s own bug"',
        "dies": "killed by SIGKILL",
        "diverges": "loss is NaN at step 1",
        "validates_nan": "It diverged",
    }
    for trial in search.trials:
        fate, x = (trial["hyperparameters"][name] for name in ("fate", "x"))
        if fate:
            assert trial["state"] == "failed" and causes[fate] in trial["error"]
        else:
            assert trial["score"] == (x - 3) ** 2 + 0.5
            assert eh.load_run(trial["run_dir"]).metrics["built"] == 1
    assert search.trials[search.best_trial]["hyperparameters"] == {"fate": None, "x": 3}
    assert search.metrics["threads"] == max(1, len(os.sched_getaffinity(0)) // 2)
    assert command("status", run_dir) == 0
    assert "failed: KeyError" in capsys.readouterr().out


@pytest.mark.any_stack
def test_a_search_ends_alike_however_it_was_stopped(tmp_path):
    straight = eh.search(BOWL, ASHA, run_dir=tmp_path / "straight")
    # Successive halving, worked out from the known losses: the best third goes on at each rung.
    rungs = {1: [], 3: [], 9: []}
    for trial in straight.trials:
        loss, end = (trial["hyperparameters"]["x"] - 3) ** 2, 12
        for step, rivals in rungs.items():
            rivals.append(loss)
            if sorted(rivals).index(loss) >= max(1, (len(rivals) + 1) // 3):
                end = step
                break
        assert (trial["step"], trial["state"]) == (end, "completed" if end == 12 else "pruned")
    finishers = [trial["number"] for trial in straight.trials if trial["state"] == "completed"]
    assert 2 <= len(finishers) < 8

    run_dir, marker = tmp_path / "stopped", tmp_path / "waiting"
    arguments = [*COMMAND, "search", BOWL, f"--run_dir={run_dir}", *sets(ASHA)]
    for number, stop in zip(finishers, (signal.SIGTERM, signal.SIGKILL), strict=False):
        variables = {**os.environ, "WAITING": str(marker), "WAITING_TRIAL": str(number)}
        with background(*arguments, env=variables) as process:
            trial = psutil.Process(
                int(wait_until(lambda: marker.exists() and marker.read_text(), process))
            )
            assert eh.load_run(run_dir).trials[number]["state"] == "running"
            family = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(stop)
            if stop == signal.SIGTERM:
                trial.terminate()  # As a scheduler does, which must not count as a second signal.
                marker.unlink()
            assert process.wait(60) in (128 + stop, -stop)
            wait_until(lambda family=family: all(map(has_ended, family)), seconds=30)
        marker.unlink(missing_ok=True)
        stopped = eh.load_run(run_dir)
        assert stopped.state == stopped.trials[number]["state"] == "interrupted"
    resumed = eh.search(BOWL, ASHA, run_dir=run_dir)
    assert outline(resumed) == outline(straight)
    restarts = [
        json.loads(Path(t["run_dir"], "run.json").read_text())["restarts"] for t in resumed.trials
    ]
    assert [number for number, steps in enumerate(restarts) if steps] == finishers[:2]

    assert eh.search(BOWL, ASHA, run_dir=run_dir) == resumed
    with pytest.raises(eh.UsageError, match="max_steps: 12 -> 13"):
        eh.search(BOWL, {**ASHA, "max_steps": 13}, run_dir=run_dir)


@pytest.mark.any_stack
def test_it_stops_if_the_first_trials_fail_and_goes_on_once_mended(run_dir, monkeypatch):
    config = {**ASHA, "max_steps": 1, "search": {"max_trials": 5}}
    monkeypatch.setenv("BROKEN", "1")
    with pytest.raises(eh.RunError, match=r"(?s)first 3 trials all failed.*search_models.py.*bug"):
        eh.search(BOWL, config, run_dir=run_dir)
    assert eh.load_run(run_dir).state == "failed"
    assert command("evaluate", run_dir) == 2
    monkeypatch.delenv("BROKEN")
    states = [trial["state"] for trial in eh.search(BOWL, config, run_dir=run_dir).trials]
    assert states == ["completed"] * 5


@pytest.mark.any_stack
def test_a_model_that_runs_ops_as_it_is_imported(tmp_path, run_dir, capsys):
    model = tmp_path / "eager.py"
    model.write_text(
        "import tensorflow as tf, search_models\n"
        "ONE = tf.reduce_sum(tf.ones([999, 999]) @ tf.ones([999, 999]))\n"
        "class Eager(search_models.Bowl): pass"
    )
    search = eh.search(
        model, {**ASHA, "max_steps": 1, "search": {"max_trials": 2}}, run_dir=run_dir
    )
    assert [trial["state"] for trial in search.trials] == ["completed"] * 2
    said = capsys.readouterr().err
    assert "imports the model anew, because its import starts threads" in said
    assert "tensorflow anew" not in said


@pytest.mark.any_stack
@pytest.mark.slow
def test_trials_of_two_workers_are_pruned_together(engine, run_dir):
    search = eh.search(
        BOWL,
        {**ASHA, "workers": 2, "engine": engine, "search": {"max_trials": 2}, "seed": 3},
        run_dir=run_dir,
    )
    assert [trial["state"] for trial in search.trials] == ["completed", "pruned"]
    assert (search.metrics["workers"], search.engine) == (2, engine)


def test_the_summary_and_the_best_config_leave_nothing_out(run_dir, capsys):
    directory = SearchDirectory(shutil.copytree(TESTS / "released/search-1", run_dir))
    record = directory.find_record()
    record.model.flags["note"] = ["--note=a b"]
    spare = {"hyperparameters": {"x": 1}, "drawn": {"x": 1}, "threads": None, "score": 1e9}
    record.draws += [Draw(number, **spare, state="pruned") for number in range(10, 20)]
    record.draws.append(Draw(None, **spare, state="rejected"))
    Ledger(directory, directory.read_config(), record).save()
    assert directory.best_config.read_text().startswith(
        "# Give `train` these flags too: '--note=a b'"
    )
    assert command("status", run_dir) == 0
    said = capsys.readouterr().out
    rejected = sum(each.state == "rejected" for each in record.draws)
    more = f"and {len(record.trials) - 10} more"
    assert all(each in said for each in ("'--note=a b'", f"{rejected} rejected", "lowest", more))


def test_a_value_with_number_keys_survives_the_record(run_dir):
    config = sources.resolve([{"hyperparameters": {"weights": choices({0: 1, 1: 5})}}])
    directory = SearchDirectory(run_dir)
    with directory.locked():
        Ledger(directory, config, SearchRecord(ModelRecord(None, "", None, {}), {})).next_trial(
            None
        )
        again = Ledger(directory, config, directory.find_record())
    assert again.config_of(again.next_trial(None)).hyperparameters == {"weights": {0: 1, 1: 5}}


def drawn(method, count, restart_at=None, seed=0):
    config = sources.resolve([{"hyperparameters": X, "seed": seed, "search": {"method": method}}])
    draws, advisor = [], Sampler(config, [])
    for number in range(count):
        if number == restart_at:
            draws = [Draw(**json.loads(json.dumps(vars(each)))) for each in draws]
            advisor = Sampler(config, draws)
        draw = advisor.draw(number, None)
        draw.state, draw.score = "completed", (draw.hyperparameters["x"] - 3) ** 2
        advisor.note_end(draw)
        draws.append(draw)
    return [draw.score for draw in draws]


def test_tpe_learns_and_a_restart_changes_no_draw():
    assert sorted(drawn("tpe", 40)[20:])[10] < sorted(drawn("random", 40)[20:])[10] / 2
    assert drawn("tpe", 16, restart_at=13) == drawn("tpe", 16) != drawn("tpe", 16, seed=1)


def test_refusals_come_before_any_work(run_dir, capsys):
    assert command("train", BOWL, f"--run_dir={run_dir}", *sets(ASHA)) == 2
    assert "Pin it with --set=hyperparameters.x=VALUE" in capsys.readouterr().err
    assert command("search", BOWL, f"--run_dir={run_dir}") == 2
    assert "nothing to search" in capsys.readouterr().err
    assert not run_dir.exists()
    assert (
        command("train", BOWL, f"--run_dir={run_dir}", *sets(ASHA), "--set=hyperparameters.x=1")
        == 0
    )
    assert command("search", BOWL, f"--run_dir={run_dir}", *sets(ASHA)) == 2
    assert "`train` resumes it" in capsys.readouterr().err
