"""Runs one file of the suite as a Bazel test."""

import os
import sys

import pytest

if __name__ == "__main__":
    results = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    scratch = f"--basetemp={os.environ['TEST_TMPDIR']}/pytest"
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", results, scratch, *sys.argv[1:]]))
