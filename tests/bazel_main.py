"""Runs one file of the suite as a Bazel test."""

import os
import sys

import pytest

if __name__ == "__main__":
    os.environ.pop("PYTHONSAFEPATH", None)  # Scripts that the tests start import their siblings.
    results = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    scratch = f"--basetemp={os.environ['TEST_TMPDIR']}/pytest"
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", results, scratch, *sys.argv[1:]]))
