"""A wheel, an sdist and a git URL, each in an environment that has never seen this checkout."""

import json
import os
import sys

import pytest
from support import ROOT, copy_of_checkout, run_process

pytestmark = pytest.mark.any_stack


def succeed(*arguments, **options):
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # TensorFlow is compiled only once.
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    done = run_process(*arguments, timeout=900, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_way_of_installing_trains_digits(tmp_path):
    checkout, bin_folder = copy_of_checkout(tmp_path / "checkout"), tmp_path / "venv/bin"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        succeed(*git, *arguments, cwd=checkout)
    succeed(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
    succeed(sys.executable, "-m", "venv", bin_folder.parent)
    pip = [bin_folder / "pip", "--disable-pip-version-check", "--quiet"]
    sources = [*sorted((tmp_path / "dist").iterdir()), f"git+{checkout.as_uri()}"]
    assert [each.suffix for each in sources[:2]] == [".whl", ".gz"]

    pins = f"--constraint={ROOT / 'constraints/current.txt'}"
    # uv unpacks the dependencies far sooner than pip, which installs whatever it has left out.
    uv = [sys.executable, "-m", "uv", "--no-config", "pip"]
    there = f"--python={bin_folder / 'python'}"
    run_process(*uv, "install", there, pins, f"{sources[0]}[models]", timeout=900)
    run_process(*uv, "uninstall", there, "estimator-harness")

    for number, source in enumerate(sources):
        # The extra's packages stay for the later ones.
        wanted = f"{source}[models]" if number == 0 else source
        succeed(*pip, "install", "--no-compile", pins, wanted)
        elsewhere = tmp_path / f"elsewhere-{number}"
        (elsewhere / "model_defs").mkdir(parents=True)
        (elsewhere / "model_defs/__init__.py").write_text("raise ImportError('not ours')")

        def harness(*arguments, cwd=elsewhere):
            return succeed(bin_folder / "python", "-m", "estimator_harness", *arguments, cwd=cwd)

        harness("train", "digits", "--set=max_steps=200")
        assert json.loads(harness("status", "runs/digits", "--json"))["metrics"]["accuracy"] > 0.9
        # These need the files that are not Python.
        assert "BUILD" in succeed(bin_folder / "estimator-harness", "init", "new", cwd=elsewhere)
        if number == 0:
            assert harness("report", "runs/digits").endswith("report.html\n")
        succeed(*pip, "uninstall", "--yes", "estimator-harness")
