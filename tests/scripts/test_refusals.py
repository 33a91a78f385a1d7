"""What can't be managed is refused before training, with the way forward."""

import json

import pytest
import support

SCRIPT = """
import sys
import flows
import tensorflow as tf

v1, out = tf.compat.v1, sys.argv[1]
{build}.train(lambda params: flows.for_ever(), max_steps=2)
"""
PLAIN = "tf.estimator.Estimator(flows.model_fn, out)"


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OUT", "")

    def run(build, *flags, out=tmp_path / "out", statuses=(2,)):
        (tmp_path / "script.py").write_text(SCRIPT.format(build=build))
        monkeypatch.syspath_prepend(support.TESTS / "scripts")
        monkeypatch.syspath_prepend(tmp_path)  # The script's own folder replaces the first entry.
        assert support.command("exec", *flags, tmp_path / "script.py", out) in statuses
        assert not (tmp_path / "out").exists()
        return " ".join(capsys.readouterr().err.split())

    return run


def test_a_script_that_changes_its_cluster(refusal, monkeypatch):
    def layout(**cluster):
        return json.dumps({"cluster": cluster, "task": {"type": "chief", "index": 0}})

    monkeypatch.setenv("TF_CONFIG", layout(chief=["127.0.0.1:1"]))
    value = layout(chief=["127.0.0.1:1"], worker=["127.0.0.1:2"])
    build = f"import os; os.environ['TF_CONFIG'] = {value!r}; {PLAIN}"
    assert "has 2 tasks that train, and the job was started with 1" in refusal(build, "--managed")


def test_a_real_tpu(refusal):
    config = "v1.estimator.tpu.RunConfig()"
    build = f"v1.estimator.tpu.TPUEstimator(flows.model_fn, out, {config}, train_batch_size=8)"
    # After TensorFlow 2.15, the constructor raises already.
    assert "use_tpu=False" in refusal(build, "--managed", statuses=(1, 2))


def test_a_model_dir_that_is_no_local_folder(refusal):
    assert "Give a folder, or an s3://" in refusal(PLAIN, "--managed", out="ram://model")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--managed", "--set=max_steps=5"], "'max_steps' does not apply to a script"),
        (["--managed", "--set=wrokers=2"], "workers"),
        (["--managed", "--set=metric=count"], "Set 'mode'"),
        (["--managed", "--set=workers=2", "--set=auto_wrap=false"], "Leave auto_wrap on"),
        (["--set=workers=2"], "--managed"),
    ],
)
def test_a_config_that_does_not_fit_a_script(flags, cause, refusal):
    assert cause in refusal(PLAIN, *flags)


@pytest.mark.horovod
def test_a_script_with_workers_of_its_own(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import horovod.tensorflow as hvd\nhvd.init()\nprint('went on')")
    process = support.run_process(*support.COMMAND, "exec", "--managed", "--set=workers=2", script)
    assert (process.returncode, process.stdout) == (2, "")
    assert "horovodrun -np N" in " ".join(process.stderr.split())
