"""The same probes find the same on a real TensorFlow 1.15 or 2.1 as under `exec`.

probes/probing.py says what a probe is. Only the probes of the selected tests run, so `-k` saves
time. The real side's findings stay in pytest's cache until a file that they depend on changes.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import forking
import numpy as np
import pytest
from support import COMMAND, ROOT, run_process

from estimator_harness.compat.tf1.contrib import successors

PROBES = Path(__file__).with_name("probes")
FIND = ROOT / "tests/find_tensorflow"
# Each folder's real TensorFlow, and the flags of `exec` that stand in for it.
SIDES = {"tensorflow_1": ("1.15", ["--tf1"]), "tensorflow_2": ("2.1", [])}
# These lean most on Keras and on private names. CI has time for no others on the legacy stack.
CORE = re.compile(r"tensorflow_2/|.*/(names\.|cells\.cells|.*keras_layers|.*canned_estimator)")


def probe_names():
    for folder in SIDES:
        for file in sorted((PROBES / folder).glob("*.py")):
            for name in re.findall(r"(?m)^def probe_(\w+)", file.read_text()):
                is_core = CORE.match(f"{folder}/{file.stem}.{name}")
                marks = () if is_core else pytest.mark.any_stack
                yield pytest.param(folder, f"{file.stem}.{name}", marks=marks)


def real_python(version):
    found = run_process(FIND, version, timeout=900)
    if found.returncode and not os.environ.get("CI"):
        pytest.skip(found.stderr)
    assert found.returncode == 0, found.stderr
    return found.stdout.strip()


def run_probes(launcher, folder, output, names, *flags, **options):
    script = [PROBES / "probing.py", PROBES / folder, output, *flags, "--only", *names]
    done = run_process(*launcher, *script, timeout=900, **options)
    assert done.returncode == 0, done.stderr


def checksum_of(folder):
    files = [FIND, PROBES / "probing.py", Path(successors.__file__)]
    files += sorted((PROBES / folder).glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def real_findings(folder, names, cache):
    """Returns their folder, after running the probes that have none there, or that failed."""
    output = cache / checksum_of(folder)
    for stale in set(cache.iterdir()) - {output}:
        shutil.rmtree(stale)
    files = {name: output / f"{name}.json" for name in names}
    missing = [n for n, file in files.items() if not file.exists() or "failure" in file.read_text()]
    if missing:
        # This process's TensorFlow has set it, and it would turn TensorFlow 1's behaviour off.
        variables = {name: value for name, value in os.environ.items() if name != "TF2_BEHAVIOR"}
        python = [real_python(SIDES[folder][0]), "-E", "-s"]
        run_probes(python, folder, output, missing, env=variables)
    return output


@pytest.fixture(scope="module")
def outputs_of(request, tmp_path_factory):
    """Gives the real side's folder and ours. Each side is one process, for all selected probes."""
    cases = [
        item.callspec.params for item in request.session.items if "outputs_of" in item.fixturenames
    ]
    cache = getattr(request.config, "cache", None)

    @functools.cache
    def run_both(folder):
        names = [case["name"] for case in cases if case["folder"] == folder]
        kept = cache.mkdir(folder) if cache else tmp_path_factory.mktemp("real")
        lock = os.open(kept, os.O_RDONLY)
        request.addfinalizer(lambda: os.close(lock))
        fcntl.flock(lock, fcntl.LOCK_EX)  # The other stack's tests may be running too.
        real, ours = real_findings(folder, names, kept), tmp_path_factory.mktemp(folder)
        flags = SIDES[folder][1]
        # The early names wait for the script's import of TensorFlow, which a fork is past.
        with contextlib.nullcontext() if flags else forking.fresh():
            run_probes([*COMMAND, "exec", *flags], folder, ours, names, f"--reference={real}")
        return real, ours

    return run_both


def differences(expected, found):
    for path in sorted(expected.keys() | found.keys()):
        real, ours = (side.get(path, "nothing") for side in (expected, found))
        if not (knows_as_much if path.startswith("static shape") else agree)(real, ours):
            yield f"{path}:\n  the real one has {real}\n  and we have {ours}"


def knows_as_much(real, ours):
    """A static shape of ours may have a rank or a size that the real one lacks."""
    pattern = ".*" if real == "None" else re.escape(real).replace("None", r"\w+")
    return re.fullmatch(pattern, ours)


def agree(real, ours):
    if isinstance(real, float) and isinstance(ours, float):
        return np.isclose(ours, real, rtol=1e-4, atol=1e-6)
    if not (isinstance(real, dict) and isinstance(ours, dict) and "float" in real["dtype"]):
        return real == ours
    if (real["dtype"], real["shape"]) != (ours["dtype"], ours["shape"]):
        return False
    tolerance = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-7}[real["dtype"]]
    return np.allclose(ours["values"], real["values"], rtol=5 * tolerance, atol=tolerance)


@pytest.mark.parametrize(("folder", "name"), probe_names())
def test_a_probe_finds_the_same(folder, name, outputs_of):
    real, ours = (json.loads((side / f"{name}.json").read_text()) for side in outputs_of(folder))
    problems = []
    for case, expected in real.items():
        failures = [side["failure"] for side in (expected, ours[case]) if "failure" in side]
        problems += [f"{case}: {each}" for each in failures or differences(expected, ours[case])]
        assert expected
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def test_each_name_that_is_our_own_code_has_a_probe():
    sources = " ".join(file.read_text() for file in PROBES.glob("tensorflow_1/*.py"))
    own = {
        path for path, place in successors.NAMES.items() if place.startswith("estimator_harness")
    }
    unprobed = {path for path in own if path.rpartition(".")[2] not in re.findall(r"\w+", sources)}
    assert {path for path in unprobed if not path.startswith("distribute.")} == set()
