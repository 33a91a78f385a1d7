"""A managed script's process ends as Python's would."""

import pytest
import support

SCRIPT = """
import gc, sys

class Log:
    def __init__(self):
        self.file, self.itself = open(sys.argv[1], "w"), self

log = Log()
import tensorflow

log.file.write(f"{gc.get_freeze_count() > 0} {gc.get_threshold()[2]}")
"""


@pytest.mark.slow
def test_a_file_that_was_frozen_with_tensorflow_is_still_flushed(tmp_path):
    script, log = tmp_path / "script.py", tmp_path / "log"
    script.write_text(SCRIPT)
    assert support.run_process(*support.COMMAND, "exec", "--managed", script, log).returncode == 0
    assert log.read_text() == "True 10"
