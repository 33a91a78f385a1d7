"""Plug-ins, `list`, `init` and `check`."""

import itertools
import os
import runpy
import sys

import models
import pytest
import tensorflow as tf
from models import FLEXIBLE, trial_of
from support import COMMAND, TESTS, command, run_process
from table_models import TABLES

import estimator_harness as eh

SHIPPED = '''"""Reads its steps from a file beside it."""
from pathlib import Path
import models, tensorflow as tf

class Shipped(models.Flexible):
    def build_train_spec(self):
        steps = int(Path(__file__).with_name("steps.txt").read_text())
        return tf.estimator.TrainSpec(models.batches, max_steps=steps)
'''

PACKAGE = {
    "pyproject.toml": """
        [project]
        name = "acme-models"
        version = "1.2"
        [project.entry-points."estimator_harness.models"]
        shipped = "acme.shipped.model_def:Shipped"
        gone = "acme.gone:Gone"
        typo = "acme.typo:Typo"
        raising = "acme.raising:Raising"
        [tool.setuptools.package-data]
        "*" = ["*.txt", "*.yaml"]
    """,
    "acme/__init__.py": "import tensorflow",
    "acme/typo.py": "def (",
    "acme/raising.py": "raise OSError('no licence file')",
    "acme/shipped/__init__.py": "",
    "acme/shipped/model_def.py": SHIPPED,
    "acme/shipped/steps.txt": "7",
    "acme/shipped/config.yaml": "hyperparameters: {global_batch_size: 8}",
}


@pytest.mark.any_stack
def test_a_package_adds_models(tmp_path, run_dir, monkeypatch, capsys):
    for name, text in PACKAGE.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_text(text)
    site = tmp_path / "site"
    done = run_process(
        sys.executable, "-m", "pip", "install", "--target", site, tmp_path / "source"
    )
    assert done.returncode == 0, done.stderr

    program = "import sys, support; support.command('list'); print('tensorflow' in sys.modules)"
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(TESTS)])}
    *lines, has_tensorflow = run_process(
        sys.executable, "-c", program, env=variables
    ).stdout.splitlines()
    listed = {line.split()[0]: line for line in lines}
    assert has_tensorflow == "False" and "digits" in listed
    assert "acme-models 1.2" in listed["shipped"] and "Reads its steps" in listed["shipped"]
    assert "broken: there is no module" in listed["gone"] and "line 1" in listed["typo"]

    monkeypatch.syspath_prepend(site)
    assert eh.train("shipped", run_dir=run_dir).step == 7
    for name, message in (
        ("gone", "plug-in gone of acme-models 1.2 is broken"),
        ("raising", "no licence file"),
        ("shiped", "Did you mean 'shipped'?"),
    ):
        assert command("train", name, f"--run_dir={tmp_path / name}") == 2
        assert message in capsys.readouterr().err


def test_init_writes_a_model_that_learns_and_passes_its_test(tmp_path, run_dir, capsys):
    folder = tmp_path / "my-churn"
    assert command("init", folder) == 0
    runpy.run_path(str(folder / "test_my_churn.py"))["test_my_churn"]()
    assert eh.train(f"{folder}:MyChurn", run_dir=run_dir).metrics["accuracy"] > 0.95
    (folder / "model_def.py").write_text("mine")
    assert (command("init", folder), command("init", tmp_path / '3"d')) == (2, 2)
    assert (folder / "model_def.py").read_text() == "mine"


def checked(model=FLEXIBLE, **options):
    config = {"max_steps": 10**9, "hyperparameters": {"global_batch_size": 8, **options}}
    return eh.testing.check_trial(model, config)


def test_check_passes_a_sound_model_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert (
        command("check", "digits", "--set=hyperparameters.dropout={type: float, min: 0, max: 1}")
        == 0
    )
    said = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert said[2:] == [["exports", "digits"], ["resume", "exact"], ["workers", "ready"]]
    assert os.listdir() == []
    tables = checked(TABLES, kind="words")
    assert tables.exact_resume and tables.ready_for_workers, tables


@pytest.mark.parametrize(
    ("option", "fix"),
    [
        ({"unsharded": True}, "wrap_dataset"),
        ({"global_batch_size": 7}, "does not divide by 2"),
    ],
)
def test_check_says_what_workers_need(option, fix):
    check = checked(**option)
    assert check.exact_resume and not check.ready_for_workers and fix in check.workers_problem


def test_check_finds_state_that_no_graph_shows():
    class Forgetful(tf.compat.v1.train.SessionRunHook):
        def begin(self):
            self.count = itertools.count()

        def after_run(self, run_context, run_values):
            variable = tf.compat.v1.trainable_variables()[-1]
            variable.load(run_context.session.run(variable) + next(self.count), run_context.session)

    check = checked(trial_of(hooks=[Forgetful()]))
    assert not check.exact_resume and "other weights" in check.inexact_resume_causes[0]


def test_check_raises_what_train_would():
    with pytest.raises(eh.UsageError, match="build_estimator returned a function"):
        checked(trial_of(estimator=lambda: models.model_fn))
    with pytest.raises(eh.UsageError, match="never ends"):
        checked(trial_of(validation_input=lambda: models.batches().repeat(), steps=None))
    with pytest.raises(ZeroDivisionError):
        checked(trial_of(serving={"broken": lambda: 1 / 0}))


@pytest.mark.local
@pytest.mark.any_stack
@pytest.mark.slow
def test_absls_logging_flags_reach_every_worker(tmp_path, run_dir):
    flagfile = tmp_path / "flags"
    flagfile.write_text(f"--verbosity=1\n--shift=2\n--set=workers=2\n--run_dir={run_dir}\n")
    done = run_process(sys.executable, TESTS / "flagged_binary.py", f"--flagfile={flagfile}")
    assert done.returncode == 0, done.stderr
    assert "] In detail: 2.0" in done.stderr
    assert "] In detail: 2.0" in (run_dir / "logs/worker-1.log").read_text()


@pytest.mark.any_stack
def test_log_dir_takes_a_models_logs(tmp_path, run_dir):
    flags = f"--run_dir={run_dir}", f"--log_dir={tmp_path / 'logs'}"
    done = run_process(*COMMAND, "train", TESTS / "flagged_binary.py", *flags)
    assert done.returncode == 0, done.stderr
    logged = next((tmp_path / "logs").glob("*.INFO")).read_text()
    assert "In brief" in logged and "In detail" not in logged and "In brief" not in done.stderr
