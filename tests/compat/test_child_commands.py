import pytest

from estimator_harness.compat.patches.child_commands import parse


@pytest.mark.parametrize("command", ["nvidia-smi", ["/bin/date", "-u"], "sleep 1 && echo done"])
def test_a_harmless_command_reads_and_changes_nothing(command):
    found = parse(command)
    assert found.is_harmless and found.reads == () and found.paths == ()


@pytest.mark.parametrize(
    "command",
    [
        "python score.py out",
        "echo $(cat out/checkpoint)",
        "mv a b; gsutil cp -r b gs://models",
        "date\npython score.py",
        "echo 'unclosed",
        ["sh", "upload.sh"],
    ],
)
def test_any_other_program_may_read_everything(command):
    found = parse(command)
    assert found.reads is None and not found.is_harmless


def test_only_what_is_copied_is_read(tmp_path):
    (tmp_path / "model.index").touch()
    found = parse(["bash", "-c", "rm -rf old; cp model.* 'best one'"], tmp_path)
    assert found.reads == (str(tmp_path / "model.index"), str(tmp_path / "best one"))
    assert found.paths == (str(tmp_path / "old"), *found.reads)


def test_a_redirection_changes_a_file(tmp_path):
    found = parse("date > stamp", tmp_path)
    assert not found.is_harmless and found.paths == (str(tmp_path / "stamp"),)
