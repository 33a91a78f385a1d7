"""A wheel, an sdist and a git URL, each in an environment that has never seen this checkout."""

import importlib.metadata
import json
import os
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, copy_of_checkout, run_process

pytestmark = pytest.mark.any_stack


def succeed(*arguments, variables=None, **options):
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # Each module is compiled only once.
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    done = run_process(*arguments, timeout=900, env=environment | (variables or {}), **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed_dependencies(distribution, extras, found):
    """Adds to `found` what the distribution needs with these extras, as far as it is here."""
    for needed in map(Requirement, distribution.requires or []):
        marker, key = needed.marker, (canonicalize_name(needed.name), *sorted(needed.extras))
        applies = not marker or any(marker.evaluate({"extra": each}) for each in ("", *extras))
        if applies and key not in found:
            for installed in importlib.metadata.distributions(name=needed.name):
                found.setdefault(key, installed)
                installed_dependencies(installed, needed.extras, found)
    return found


def link_dependencies(wheel, extra, site):
    """Spares pip unpacking and compiling TensorFlow. pip installs whatever this leaves out."""
    (metadata,) = (x for x in zipfile.Path(wheel).iterdir() if x.name.endswith(".dist-info"))
    found = installed_dependencies(importlib.metadata.PathDistribution(metadata), [extra], {})
    by_name = {key[0]: distribution for key, distribution in found.items()}
    for name, distribution in by_name.items():
        if any(importlib.metadata.distributions(name=name, path=[str(site)])):
            continue  # A new environment has its own setuptools.
        for file in distribution.files:
            if ".." not in file.parts and not os.path.lexists(site / file):
                (site / file).parent.mkdir(parents=True, exist_ok=True)
                (site / file).symlink_to(file.locate())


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
    link_dependencies(sources[0], "models", next(tmp_path.glob("venv/lib/*/site-packages")))

    for number, source in enumerate(sources):
        # The extra's packages stay for the later ones.
        wanted = f"{source}[models]" if number == 0 else source
        # The wheel has been built from the sdist. The others install with no compiler.
        no_compiler = dict.fromkeys(("CC", "CXX"), "no-such-compiler")
        succeed(*pip, "install", "--no-compile", pins, wanted, variables=no_compiler)
        assert any(tmp_path.glob("venv/lib/*/*/estimator_harness/kernels/*.so")) == (number == 0)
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
