import json
import sys

import forking
import pytest
from models import FLEXIBLE
from support import COMMAND, TESTS, command, on_a_terminal, run_process

import estimator_harness as eh

SHORT = ["--set=max_steps=3", "--set=hyperparameters.global_batch_size=8"]

MODEL = """
import estimator_harness as eh
import models
import sibling

class Mine(models.Flexible):
    def build_estimator(self):
        print("sibling", sibling.NAME)
        return super().build_estimator()
"""


def model_folder(parent, name):
    folder = parent / name
    folder.mkdir()
    (folder / "model_def.py").write_text(MODEL)
    (folder / "sibling.py").write_text(f"NAME = {name!r}")
    (folder / "config.yaml").write_text("max_steps: 2\nhyperparameters: {global_batch_size: 8}")
    return folder


@pytest.mark.any_stack
def test_quick_answers_need_no_tensorflow(tmp_path, run_dir):
    eh.train(
        FLEXIBLE, {"max_steps": 1, "hyperparameters": {"global_batch_size": 8}}, run_dir=run_dir
    )
    calls = [
        ["--help"],
        ["train", "--help"],
        ["status", str(run_dir)],
        ["train", "digits", "--set=max_step=1"],
        ["train", "digits", "--rundir=x"],
        ["train", "digitz"],
        ["train", FLEXIBLE, f"--run_dir={run_dir}"],
        ["predict", str(run_dir), "--input=x"],
        ["search", FLEXIBLE],
        ["report", str(run_dir)],
    ]
    program = (
        "import sys; from support import command; from absl import flags\n"
        f"print([command(*each) for each in {calls}],"
        "'tensorflow' in sys.modules, 'set' in flags.FLAGS)"
    )
    done = run_process(sys.executable, "-c", program, cwd=tmp_path, env={"PYTHONPATH": str(TESTS)})
    assert done.stdout.endswith("[0, 0, 0, 2, 2, 2, 2, 2, 2, 0] False False\n"), done.stderr
    for hint in ("'max_steps'", "'--run_dir'", "'digits'"):
        assert f"Did you mean {hint}?" in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "form", ["{}", "{}/", "{}/model_def.py", "{}/model_def.py:Mine", "mine.model_def:Mine"]
)
def test_each_form_of_model(form, tmp_path, monkeypatch, capsys):
    folder = model_folder(tmp_path, "mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    assert command("train", form.format("mine")) == 0
    assert "completed at step 2" in capsys.readouterr().out
    monkeypatch.chdir("/")
    assert command("evaluate", tmp_path / "runs/mine") == 0


def test_two_folders_keep_their_own_siblings(tmp_path, capsys):
    first, second = (model_folder(tmp_path, name) for name in ("first", "second"))
    for folder in (first, second):
        eh.train(folder, run_dir=tmp_path / f"run-{folder.name}")
    assert capsys.readouterr().out == "sibling first\nsibling second\n"


def test_config_sources_in_order_and_status_as_json(tmp_path, run_dir, capsys):
    folder = model_folder(tmp_path, "mine")
    (tmp_path / "more.json").write_text('{"max_steps": 5, "validate_every": 2, "seed": 3}')
    (tmp_path / "flags").write_text(f"--config={tmp_path}/more.json\n--run_dir={run_dir}\n")
    assert command("train", "--set", "max_steps=4", folder, f"--flagfile={tmp_path}/flags") == 0
    capsys.readouterr()
    assert command("status", run_dir, "--json") == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], status["exports"]) == ("completed", 4, {})
    assert status["checkpoint"] == f"{run_dir}/checkpoints/4/model.ckpt"
    assert status == {name: getattr(eh.load_run(run_dir), name) for name in status}
    assert "seed: 3" in (run_dir / "config.yaml").read_text()
    assert command("evaluate", run_dir, "--checkpoint=best", "--json") == 0
    result = json.loads(capsys.readouterr().out.partition("\n")[2])
    assert result == {"step": status["best_step"], "metrics": status["best_metrics"]}
    assert command("evaluate", run_dir, "--checkpoint=3") == 2


def test_a_moved_model_is_named_again_and_an_edit_is_told(tmp_path, run_dir, capsys):
    folder = model_folder(tmp_path, "old")
    eh.train(folder, run_dir=run_dir)
    moved = folder.rename(tmp_path / "new")
    assert command("evaluate", run_dir) == 2
    assert "is gone. Name it with --model" in capsys.readouterr().err
    assert command("evaluate", run_dir, f"--model={moved}") == 0
    assert eh.train(moved, {"max_steps": 3}, run_dir=run_dir).step == 3
    (moved / "model_def.py").write_text(MODEL + "# edited\n")
    assert eh.train(moved, {"max_steps": 4}, run_dir=run_dir).step == 4
    assert "has been edited" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("x = 1", 2, "has no trial"),
        ("import nothing_of_the_kind", 2, 'broken.py", line 1'),
        ("def broken(:", 2, "SyntaxError"),
        (
            "import estimator_harness as eh\nclass A(eh.EstimatorTrial): pass",
            2,
            "must define build_",
        ),
        (
            "import models\nclass A(models.Flexible): pass\nclass B(A): pass",
            2,
            "several trials: A, B",
        ),
        (
            "import models\nclass A(models.Flexible):\n def option(*_): 1 / 0",
            1,
            'broken.py", line 3',
        ),
    ],
)
def test_a_broken_definition(source, status, message, tmp_path, run_dir, capsys):
    (tmp_path / "broken.py").write_text(source)
    assert command("train", tmp_path / "broken.py", f"--run_dir={run_dir}", *SHORT) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "needs a MODEL"),
        (["train", "digits", "max_steps=3"], "Did you mean --set=max_steps=3"),
        (["train", "digits", "--set=seed"], "KEY=VALUE"),
        (["train", "digits", "--config=nowhere.yaml"], "Can't read the config file"),
        (["train", "digits", "--flagfile=nowhere"], "Can't read a flagfile"),
        (["status", "nowhere"], "does not exist"),
        (["export", "nowhere"], "needs --output"),
        (["exec", "nowhere.py"], "no script"),
    ],
)
def test_wrong_usage(arguments, message, capsys):
    assert command(*arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.any_stack
def test_a_binary_records_its_own_flags(run_dir):
    binary = [sys.executable, TESTS / "flagged_binary.py"]
    with forking.fresh():
        done = run_process(*binary, "--shift=2", "--verbosity=0", f"--run_dir={run_dir}")
    assert (done.returncode, "completed at step 3" in done.stdout) == (0, True), done.stderr
    done = run_process(*COMMAND, "evaluate", run_dir, "--json")
    assert json.loads(done.stdout)["metrics"]["shifts"] == [2]
    done = run_process(*COMMAND, "train", binary[1], "--shift=3", f"--run_dir={run_dir}")
    assert (done.returncode, "--shift: '2.0' -> '3.0'" in done.stderr) == (2, True), done.stderr
    assert "--shift: A number" in run_process(*binary, "--help").stdout


@pytest.mark.usefixtures("fresh_processes")
def test_digits_on_a_terminal_shows_a_bar_and_no_noise(run_dir):
    status, shown = on_a_terminal(*COMMAND, "train", "digits", f"--run_dir={run_dir}")
    assert status == 0
    assert all(part in shown for part in ("/2000 [", "step/s", "loss=", str(run_dir)))
    assert "tensorflow" not in shown.lower()
    assert "deprecated" in (run_dir / "logs/worker-0.log").read_text()
    assert eh.load_run(run_dir).metrics["accuracy"] >= 0.95


def test_doctor_names_a_missing_compiler(monkeypatch, tmp_path, capsys):
    assert command("doctor") == 0
    assert "CPU:0" in capsys.readouterr().out
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert command("install-horovod") == 2
    assert "'no-such-compiler' was not found" in capsys.readouterr().err


def test_a_runs_flags_hold_only_while_it_is_open(tmp_path):
    program = f"""
import estimator_harness as eh, flagged_binary, models
from absl import flags
plain = eh.train(flagged_binary.Flagged, run_dir="{tmp_path}/plain")
flags.FLAGS.shift = 5.0
shifted = eh.train(flagged_binary.Flagged, run_dir="{tmp_path}/shifted")
flags.FLAGS.shift = 1.0
estimators = [shifted.estimator(), plain.estimator()]
print([int(each.evaluate(models.batches)["shifts"][0]) for each in estimators], flags.FLAGS.shift)
"""
    done = run_process(sys.executable, "-c", program, cwd=TESTS)
    assert done.stdout == "[5, 0] 1.0\n", done.stderr
