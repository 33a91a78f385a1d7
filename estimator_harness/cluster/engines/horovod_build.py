"""Builds Horovod, which has no wheels, for the TensorFlow that is installed."""

import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from estimator_harness.compat import versions
from estimator_harness.errors import RunError, UsageError
from estimator_harness.logs import logger

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_FIX = "Run: estimator-harness install-horovod"
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def problem() -> str | None:
    """Why Horovod can't be used here, with the fix, or None if it can."""
    spec = importlib.util.find_spec("horovod")
    if spec is None or spec.origin is None:
        return f"Horovod is not installed. {_FIX}"
    metadata = Path(spec.origin).with_name("metadata.json")
    try:
        built_for = json.loads(metadata.read_text())["tensorflow"]
    except (OSError, ValueError, KeyError):
        built_for = None
    installed = versions.installed_tensorflow()
    if not (built_for and installed and versions.is_same_build(built_for, installed)):
        other = f"TensorFlow {built_for}" if built_for else "no TensorFlow"
        return f"Horovod was built for {other}, not for {installed}. {_FIX}"
    return None


def missing_build_tool(*, mpi: bool = False, nccl: bool = False) -> str | None:
    """The first program that a build needs and can't find, with the fix."""
    compiler = (shlex.split(os.environ.get("CXX", "")) or ["c++"])[0]
    needs = [
        (compiler, "a C++17 compiler", "apt install g++"),
        ("make", "make", "apt install make"),
    ]
    if mpi:
        needs.append(("mpicxx", "MPI", "apt install libopenmpi-dev"))
    if nccl:
        needs.append(("nvcc", "CUDA with NCCL", "put the CUDA toolkit's bin folder on PATH"))
    for program, what, fix in needs:
        if shutil.which(program) is None:
            return f"Building Horovod needs {what}, and '{program}' was not found. Try: {fix}"
    return None


def install(*, mpi: bool = False, nccl: bool = False) -> Path:
    """Installs Horovod into this environment, and returns the cached wheel."""
    tensorflow = versions.installed_tensorflow()
    if tensorflow is None:
        raise UsageError("Horovod is built for a TensorFlow, and none is installed. Install one.")
    versions.check_tensorflow(tensorflow)
    cache = cache_folder(tensorflow, mpi=mpi, nccl=nccl)
    wheel = next(cache.glob("*.whl"), None)
    if wheel is None and (missing := missing_build_tool(mpi=mpi, nccl=nccl)):
        raise UsageError(missing)
    cache.mkdir(parents=True, exist_ok=True)
    log = cache / "build.log"
    if wheel is None:
        wheel = _build(cache, log, tensorflow, mpi=mpi, nccl=nccl)
    _try_out(wheel, log)
    # Forced, because a Horovod for another TensorFlow has the same version number.
    _run("Installing", [*_PIP, "install", "--force-reinstall", "--no-deps", str(wheel)], log)
    _run("Installing its dependencies", [*_PIP, "install", str(wheel)], log)
    return wheel


def _try_out(wheel: Path, log: Path) -> None:
    """Loads the wheel apart from this environment, whose Horovod may be one that works."""
    with tempfile.TemporaryDirectory() as folder:
        _run("Unpacking it", [*_PIP, "install", "--target", folder, str(wheel)], log)
        program = "import sys; sys.path.insert(0, sys.argv[1]); import horovod.tensorflow"
        try:
            _run("Loading it", [sys.executable, "-c", program, folder], log)
        except RunError as error:
            wheel.unlink()  # So that the next try builds anew.
            raise RunError(f"{error}\nNothing has been installed or replaced.") from None


def cache_folder(tensorflow: str, *, mpi: bool, nccl: bool) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    engines = ["gloo"]
    if mpi:
        engines.append("mpi")
    if nccl:
        engines.append("nccl")
    system = [sys.implementation.cache_tag, platform.machine(), "".join(platform.libc_ver())]
    name = "-".join([VERSION, f"tf{tensorflow}", *system, *engines])
    return Path(home) / "estimator-harness" / "horovod" / name


def _build(cache: Path, log: Path, tensorflow: str, *, mpi: bool, nccl: bool) -> Path:
    # In the cache's own folder, so that the finished wheel gets there by an atomic rename.
    with tempfile.TemporaryDirectory(dir=cache) as name:
        work = Path(name)
        # Apart from the user's environment, whose setuptools may be too new for Horovod.
        tools = ["setuptools>=64,<80", "wheel", "packaging"]
        if not shutil.which("cmake"):
            tools.append("cmake>=3.13")
        _run("Getting build tools", [*_PIP, "install", "--target", f"{work}/tools", *tools], log)
        environment = _build_environment(work / "tools", mpi=mpi, nccl=nccl)

        (work / "pin.txt").write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        unisolated = ["--no-deps", "--no-build-isolation"]
        download = ["download", *unisolated, "--no-binary=horovod", "--require-hashes"]
        download += ["-r", f"{work}/pin.txt", "-d", name]
        _run(f"Downloading Horovod {VERSION}", [*_PIP, *download], log, environment)
        with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work)
        source = work / f"horovod-{VERSION}"
        _adapt(source, tensorflow)

        build = [*_PIP, "wheel", "-v", *unisolated, "-w", name, str(source)]
        _run(f"Compiling for TensorFlow {tensorflow}; this takes minutes", build, log, environment)
        (wheel,) = work.glob("*.whl")
        return wheel.replace(cache / wheel.name)


def _build_environment(tools: Path, *, mpi: bool, nccl: bool) -> dict[str, str]:
    def in_front(name: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))

    return {
        "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
        **{name: value for name, value in os.environ.items() if "HOROVOD_WITH" not in name},
        "PATH": in_front("PATH", tools / "bin"),
        "PYTHONPATH": in_front("PYTHONPATH", tools),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses Horovod's older minimum.
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        **({"HOROVOD_GPU_OPERATIONS": "NCCL"} if nccl else {}),
    }


def _adapt(source: Path, tensorflow: str) -> None:
    if not versions.has_estimator(tensorflow):
        # Horovod's ops inside XLA on GPUs: the one file that no longer compiles.
        (source / "horovod/tensorflow/xla_mpi_ops.cc").write_text("")
        _adapt_gpu_streams(source / "horovod/tensorflow/mpi_ops.cc")
    # The connections that carry the data ignore HOROVOD_GLOO_IFACE, and listen wherever the
    # host's name points: not on loopback for local workers, and maybe only there for remote ones.
    gloo = source / "horovod/common/gloo/gloo_context.cc"
    start, line, end = gloo.read_text().rpartition("device_attr.iface = gloo_iface_;")
    gloo.write_text(start + line.replace("= ", "= global_context.") + end)
    # One target and no debug symbols, which is three times as fast.
    script = source / "setup.py"
    text = script.read_text()
    text = text.replace("cmake_build_args = [", "cmake_build_args = ['--target', 'tensorflow', ")
    flags = "'-DCMAKE_CXX_FLAGS_RELWITHDEBINFO=-O2 -DNDEBUG', "
    script.write_text(text.replace(" cmake_args = [", f" cmake_args = [{flags}"))


def _adapt_gpu_streams(file: Path) -> None:
    """Fixes the NCCL build. TensorFlow has moved Stream's header, and dropped AsGpuStreamValue."""
    text = file.read_text().replace(
        "tensorflow/compiler/xla/stream_executor/", "xla/stream_executor/"
    )
    text = re.sub(r"GpuStreamHandle AsGpuStreamValue\(.*\);", "", text)
    handle = r"static_cast<GpuStreamHandle>(\1->platform_specific_handle().stream)"
    file.write_text(
        re.sub(r"stream_executor::gpu::AsGpuStreamValue\(\s*([\w>-]+\(\))\)", handle, text)
    )


def _run(
    title: str, command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
) -> None:
    logger.info("%s...", title)
    shown = 0
    with (
        log.open("a") as file,
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            percent = re.search(r"\[ *(\d+)%\]", line)
            if percent and int(percent[1]) >= shown + 10:
                shown = int(percent[1])
                logger.info("  %d%%", shown)
    if process.returncode:
        tail = "".join(log.read_text().splitlines(keepends=True)[-15:])
        raise RunError(f"This step failed: {title}. The log, {log}, ends with:\n{tail}")
