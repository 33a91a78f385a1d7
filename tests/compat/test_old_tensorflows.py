"""The same probes find the same on a real TensorFlow 1.15 or 2.1 as under `exec`.

probes/probing.py says what a probe is. `PROBES=PATTERN` runs only those whose names match.
"""

import functools
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, ROOT, run_process

# One worker runs them all, since each side is one process.
pytestmark = pytest.mark.xdist_group("old_tensorflows")

PROBES = Path(__file__).with_name("probes")
ONLY = os.environ.get("PROBES", "")
# Each folder's real TensorFlow, and the flags of `exec` that stand in for it.
SIDES = {"tensorflow_1": ("1.15", ["--tf1"]), "tensorflow_2": ("2.1", [])}


def probe_names():
    for folder in SIDES:
        for file in sorted((PROBES / folder).glob("*.py")):
            for name in re.findall(r"(?m)^def probe_(\w+)", file.read_text()):
                if re.search(ONLY, f"{file.stem}.{name}"):
                    yield folder, f"{file.stem}.{name}"


def real_python(version):
    found = run_process(ROOT / "tests/find_tensorflow", version, timeout=900)
    if found.returncode and not os.environ.get("CI"):
        pytest.skip(found.stderr)
    assert found.returncode == 0, found.stderr
    return found.stdout.strip()


@pytest.fixture(scope="module")
def outputs_of(tmp_path_factory):
    @functools.cache
    def run_both(folder):
        (version, flags), work = SIDES[folder], tmp_path_factory.mktemp(folder)
        script = [PROBES / "probing.py", PROBES / folder, f"--only={ONLY}"]
        commands = (
            [real_python(version), "-E", "-s", *script, work / "real"],
            [*COMMAND, "exec", *flags, *script, work / "ours", f"--reference={work / 'real'}"],
        )
        return work, [run_process(*command, timeout=900) for command in commands]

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


@pytest.mark.usefixtures("fresh_processes")
@pytest.mark.parametrize(("folder", "name"), probe_names())
def test_a_probe_finds_the_same(folder, name, outputs_of):
    work, processes = outputs_of(folder)
    for done in processes:
        assert done.returncode == 0, done.stderr
    real, ours = (
        json.loads((work / side / f"{name}.json").read_text()) for side in ("real", "ours")
    )
    problems = []
    for case, expected in real.items():
        failures = [side["failure"] for side in (expected, ours[case]) if "failure" in side]
        problems += [f"{case}: {each}" for each in failures or differences(expected, ours[case])]
        assert expected
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
