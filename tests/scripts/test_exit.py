"""A managed script's process ends as Python's would."""

import pytest
import support

SCRIPT = """
import gc, sys

log = open(sys.argv[1], "w")

def main():  # It makes a cycle with the script's globals.
    pass

import tensorflow

log.write(f"{gc.get_freeze_count() > 0} {gc.get_threshold()[2]}")
"""


@pytest.mark.slow
def test_a_file_that_was_frozen_with_tensorflow_is_still_flushed(tmp_path):
    script, log = tmp_path / "script.py", tmp_path / "log"
    script.write_text(SCRIPT)
    # Through `env`, since a fork would have TensorFlow already.
    done = support.run_process("env", *support.COMMAND, "exec", "--managed", script, log)
    assert done.returncode == 0
    assert log.read_text() == "True 10"
