"""A script that stopped under an earlier format ends as that release would have ended it."""

import json
import shutil

import numpy as np
import pytest
from support import TESTS

import estimator_harness as eh

RELEASED = TESTS / "released"


@pytest.mark.any_stack
@pytest.mark.parametrize("kills", [(), (17, 21)], ids=["at once", "killed again"])
def test_it_goes_on(kills, forks, tmp_path):
    shutil.copytree(RELEASED / "script-1", tmp_path / "script-1")
    assert eh.load_run(tmp_path / "script-1").state == "interrupted"
    arguments = "exec", "--managed", RELEASED / "epochs.py"
    for step in kills:
        assert forks.run(*arguments, cwd=tmp_path, OUT="script-1", KILL_AT=step).was_killed
    warnings = forks.run(*arguments, cwd=tmp_path, OUT="script-1").check().warnings
    assert [each for each in warnings if "TensorFlow has changed" not in each] == []

    results = json.loads((tmp_path / "script-1/results.json").read_text())
    expected = json.loads((RELEASED / "script-1-results.json").read_text())
    np.testing.assert_allclose(results, expected, rtol=1e-5)  # This may be another kind of CPU.
    assert not (tmp_path / "script-1/harness/calls").exists()
