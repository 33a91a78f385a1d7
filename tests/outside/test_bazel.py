"""Real Bazel, on a copy of this workspace and on a second one that depends on it."""

import contextlib
import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, command, copy_of_checkout, missing_tool, run_process

import estimator_harness as eh
from estimator_harness.kernels import library

pytestmark = pytest.mark.any_stack


PINNED = (ROOT / ".bazelversion").read_text().strip()
# Later ones take their Python rules from a registry.
NEWEST_OFFLINE = "7.7.1"

# What Bazel's own module depends on, with what these stand-ins have to declare.
MODULES = {
    **dict.fromkeys(("apple_support", "buildozer", "protobuf", "zlib"), ""),
    **dict.fromkeys(("rules_cc", "rules_java", "rules_license", "rules_proto"), ""),
    "platforms": 'host = use_extension("//host:extension.bzl", "host_platform")\n'
    'use_repo(host, "host_platform")',
    "rules_python": 'register_toolchains("@bazel_tools//tools/python:autodetecting_toolchain")',
}


def as_modules(install_base, folder):
    """The flags for MODULE.bazel with no registry, and with the defaults of Bazel 8."""
    shutil.copytree(ROOT / "bazel/offline", folder)
    shutil.copytree(install_base / "platforms", folder / "platforms")
    for name, declarations in MODULES.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "MODULE.bazel").write_text(f'module(name = "{name}")\n{declarations}\n')
    return [
        *(f"--override_module={name}={folder / name}" for name in MODULES),
        f"--registry={folder.as_uri()}",
        "--noenable_workspace",
        "--incompatible_disallow_empty_glob",
    ]


@contextlib.contextmanager
def bazel_in(workspace, scratch, version=PINNED):
    found = run_process(ROOT / "bazel/find", version, timeout=900)
    if found.returncode:
        missing_tool(found.stderr)
    program = Path(found.stdout.strip())
    # The server ends too soon for Java's optimizing compiler to earn its time.
    quick_java = "--host_jvm_args=-XX:TieredStopAtLevel=1"
    startup = [program, f"--output_base={scratch / 'output'}", quick_java]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {**os.environ, "PATH": path, "USE_BAZEL_VERSION": version}
    if (java := program.parents[1] / "lib/jvm").is_dir() and version != PINNED:
        variables["JAVA_HOME"] = str(java)  # conda-forge's Bazel brings the one that it needs.
    offline = [
        f"--override_repository={each.name}={each}" for each in (ROOT / "bazel/offline").iterdir()
    ]

    def bazel(verb, *arguments, cwd=workspace, status=0):
        flags = offline if verb not in ("version", "shutdown") else []
        done = run_process(*startup, verb, *flags, *arguments, cwd=cwd, env=variables)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    try:
        assert f"Build label: {version}" in bazel("version")
        if version != PINNED:
            offline = as_modules((scratch / "output/install").resolve(), scratch / "modules")
        yield bazel
    finally:
        bazel("shutdown")


def test_this_workspace(tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    with bazel_in(checkout, tmp_path) as bazel:
        bazel("build", "//...")
        bazel("test", "//model_defs:digits_test", "//tests:test_ranges")
        bazel("run", "//:estimator-harness", "--", "init", "new", cwd=checkout / "docs")
        assert (checkout / "docs/new/model_def.py").exists()
        built = checkout / "bazel-bin/estimator_harness/kernels" / library.PATH.name
        assert ctypes.CDLL(built).harness_version() == library.VERSION
        targets = bazel("query", "//model_defs:all")
    for model in ROOT.glob("model_defs/*/model_def.py"):
        assert {f"//model_defs:{model.parent.name}_{kind}" for kind in ("train", "test")} <= {
            *targets.split()
        }


FROM_RUNFILES = """
import sys

strays = [name for name, each in sys.modules.items() if name.startswith("estimator_harness")
          and ".runfiles/" not in each.__file__]
assert not strays, strays
"""

TOO_STRICT = """
estimator_trial_test(
    name = "strict", at_most = {"average_loss": 1e-3}, steps = 1, deps = [":reading"]
)
"""


@pytest.mark.parametrize(
    ("declaration", "version"), [("WORKSPACE", PINNED), ("MODULE.bazel", NEWEST_OFFLINE)]
)
def test_a_second_workspace(declaration, version, tmp_path):
    workspace = shutil.copytree(ROOT / "examples/bazel", tmp_path / "workspace", symlinks=True)
    file = workspace / declaration
    file.write_text(file.read_text().replace("../..", str(copy_of_checkout(tmp_path / "harness"))))
    for name, addition in (("model_def.py", FROM_RUNFILES), ("BUILD", TOO_STRICT)):
        with (workspace / "line" / name).open("a") as file:
            file.write(addition)
    assert command("init", workspace / "circle") == 0
    (workspace / "here").mkdir()
    with (workspace / ".bazelrc").open("a") as file:
        file.write("build --action_env=CXX=no-such-compiler\n")  # All works without the kernels.

    with bazel_in(workspace, tmp_path, version) as bazel:
        bazel("build", "--nobuild", "@harness//...")
        said = bazel("test", "--test_output=errors", "//...", status=3)
        assert "2 tests pass and 1 fails" in said
        assert "but must be at most 0.001" in said
        assert "_tmp/" in (workspace / "bazel-testlogs/line/line_test/test.log").read_text()
        bazel("run", "//line", "--", "--rate=0.1", "--set=max_steps=5", cwd=workspace / "here")
    assert eh.load_run(workspace / "here/runs/line").step == 5
    assert "--rate=0.1" in (workspace / "here/runs/line/run.json").read_text()
