"""What a script does when it starts again, and something has changed since it stopped."""

import os
import signal

import pytest
import script_runs
import support
import tensorflow as tf

import estimator_harness as eh

SCRIPT = """
import os, shutil, signal, sys
import flows
import tensorflow as tf

class Fault(tf.compat.v1.train.SessionRunHook):
    def after_run(self, context, values):
        if context.session.run(tf.compat.v1.train.get_global_step()) == 7:
            exec(os.environ.get("FAULT", ""))

flows.OUT = os.environ["OUT"]
if "afresh" in sys.argv:
    shutil.rmtree(flows.OUT, ignore_errors=True)
model = flows.estimator()
model.train(flows.for_ever, steps=5)
model.train(flows.for_ever, steps=int(os.environ.get("STEPS", 5)), hooks=[Fault()])
"""
CTRL_C = "os.kill(os.getpid(), signal.SIGINT)"


class Job:
    def __init__(self, folder, monkeypatch, capsys):
        self.script, self.out = folder / "script.py", folder / "out"
        self._monkeypatch, self._capsys = monkeypatch, capsys
        self.script.write_text(SCRIPT)

    def run(self, *arguments, flags=("--managed",), **variables):
        with self._monkeypatch.context() as patch:
            for name, value in {"OUT": str(self.out), **variables}.items():
                patch.setenv(name, value)
            patch.syspath_prepend(script_runs.FLOWS.parent)
            patch.syspath_prepend(self.script.parent)
            try:
                return support.command("exec", *flags, self.script, *arguments)
            finally:
                self.said = " ".join(self._capsys.readouterr().err.split())

    def interrupt(self, *arguments):
        assert self.run(*arguments, FAULT=CTRL_C) == 128 + signal.SIGINT

    @property
    def weights(self):
        return support.weights(tf.train.latest_checkpoint(str(self.out)))

    @property
    def step(self):
        return self.weights["global_step"]


@pytest.fixture
def job(tmp_path, monkeypatch, capsys):
    return Job(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize("fault", [CTRL_C, "1 / 0"])
def test_the_step_of_a_signal_or_an_error_is_saved_and_resumed(fault, job, tmp_path):
    assert job.run(flags=(), OUT=str(tmp_path / "stock")) == 0
    if fault == CTRL_C:
        job.interrupt()
        assert job.step == 7  # For the script's own tools, until the next save.
    else:
        assert job.run(FAULT=fault) == 1 and "ZeroDivisionError" in job.said
    assert eh.load_run(job.out).step == 7

    assert job.run() == 0
    assert "Resuming from step 7" in job.said
    stock = tf.train.latest_checkpoint(str(tmp_path / "stock"))
    assert support.largest_difference(job.weights, stock) < 1e-6
    assert script_runs.checkpoint_files(job.out) == script_runs.checkpoint_files(tmp_path / "stock")


def test_other_arguments_start_from_the_latest_checkpoint(job):
    job.interrupt()
    assert job.run("other") == 0
    assert "Another command has stopped midway" in job.said and job.step == 17


def test_a_call_with_other_limits_runs_anew(job):
    job.interrupt()
    assert job.run(STEPS="6") == 0
    assert "now calls train(steps=6" in job.said and job.step == 13


def test_training_by_another_program_is_kept(job):
    job.interrupt()
    assert job.run(flags=()) == 0
    assert job.run() == 0
    assert "Another program has trained" in job.said and job.step == 27


def test_an_edited_script_resumes_and_is_marked(job):
    job.interrupt()
    job.script.write_text(SCRIPT + "# edited")
    assert job.run() == 0
    assert job.step == 10
    assert "has been edited" in eh.load_run(job.out).inexact_resume_causes[0]


def test_another_seed_is_refused_and_nothing_is_lost(job):
    job.interrupt()
    assert job.run(flags=("--managed", "--set=seed=1")) == 2
    assert "with another config: seed" in job.said
    assert (job.run(), job.step) == (0, 10)


def test_a_script_that_clears_its_model_dir_starts_afresh(job):
    job.interrupt("afresh")
    assert (job.run("afresh"), job.step) == (0, 10)
    assert "Resuming" not in job.said


def test_a_script_that_skips_its_unfinished_call_is_not_completed(job):
    job.interrupt()
    job.script.write_text(SCRIPT.rpartition("model.train")[0])
    assert job.run() == 1 and "is not finished" in job.said
    assert eh.load_run(job.out).state == "interrupted"
    job.script.write_text(SCRIPT)
    assert (job.run(), job.step) == (0, 10)


def test_a_nan_loss_raises_what_stock_raises(job):
    fault = "context.session.run('bias/Assign', {'bias/Initializer/zeros:0': float('nan')})"
    assert job.run(FAULT=fault) == 1 and "NanLossDuringTrainingError" in job.said
    assert eh.load_run(job.out).state == "failed"


@pytest.mark.usefixtures("fresh_processes")
def test_sigterm_saves_and_runs_no_more_of_the_script(job):
    job.script.write_text(SCRIPT + "print('went on')")
    variables = {"OUT": str(job.out), "PYTHONPATH": str(script_runs.FLOWS.parent)}
    variables["FAULT"] = CTRL_C.replace("SIGINT", "SIGTERM")
    process = support.run_process(
        *support.COMMAND, "exec", "--managed", job.script, env={**os.environ, **variables}
    )
    assert (process.returncode, process.stdout) == (128 + signal.SIGTERM, ""), process.stderr
    assert (eh.load_run(job.out).state, job.step) == ("interrupted", 7)
    assert (job.run(), job.step) == (0, 10)
