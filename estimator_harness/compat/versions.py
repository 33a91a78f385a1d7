"""Which TensorFlow is installed, found without importing it."""

import platform
import re
import sys
from importlib import metadata

from packaging.version import Version

from estimator_harness.errors import UsageError
from estimator_harness.logs import logger

OLDEST = (2, 15)
NEWEST = (2, 22)  # The newest that is tested. A newer one is tried.
LAST_WITH_ESTIMATOR = (2, 15)

INSTALL_NEWEST = "pip install 'tensorflow=={0}.{1}.*' 'tf-keras=={0}.{1}.*'".format(*NEWEST)

_DISTRIBUTIONS = (
    *("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-aarch64"),
    *("tf-nightly", "tf-nightly-cpu"),
)

_has_warned = False


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def installed_tensorflow() -> str | None:
    return next(filter(None, map(installed, _DISTRIBUTIONS)), None)


def minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def is_same_build(first: str, second: str) -> bool:
    """A package's version may have a suffix that its module's lacks, as in 2.15.0.post1."""
    one, other = Version(first), Version(second)
    return (one.release, one.pre, one.dev) == (other.release, other.pre, other.dev)


def _series(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def has_estimator(tensorflow_version: str) -> bool:
    return minor(tensorflow_version) <= LAST_WITH_ESTIMATOR


def check_tensorflow(version: str) -> None:
    if minor(version) < OLDEST:
        raise UsageError(
            f"TensorFlow {version} is not supported; estimator-harness runs on {_series(OLDEST)} "
            f"to {_series(NEWEST)}. Install one with: {INSTALL_NEWEST}"
        )


def untested_tensorflow() -> str | None:
    """TensorFlow's version, if it is newer than the newest that is tested."""
    version = getattr(sys.modules.get("tensorflow"), "__version__", None) or installed_tensorflow()
    return version if version and minor(version) > NEWEST else None


def untested_warning() -> str | None:
    version = untested_tensorflow()
    return version and (
        f"TensorFlow {version} is newer than {_series(NEWEST)}, the newest that estimator-harness "
        f"is tested on. It is tried anyway. If something fails, run: {INSTALL_NEWEST}"
    )


def warn_if_untested() -> None:
    """Warns once in a process."""
    if not _has_warned and (warning := untested_warning()):
        skip_warning()
        logger.warning("%s", warning)


def skip_warning() -> None:
    """Keeps a worker or a trial from repeating the warning that its job has given."""
    global _has_warned
    _has_warned = True


def check_companions(tensorflow_version: str) -> None:
    """Checks the packages that bring back what TensorFlow dropped after 2.15."""
    if has_estimator(tensorflow_version):
        return
    wanted = {"tf-keras": minor(tensorflow_version), "tensorflow-estimator": LAST_WITH_ESTIMATOR}
    for name, version in wanted.items():
        found, series = installed(name), _series(version)
        if name == "tf-keras" and version > NEWEST:  # Its release may lag behind TensorFlow's.
            if not (found or installed("tf-keras-nightly")):
                raise UsageError(
                    f"Estimator on TensorFlow {tensorflow_version} needs tf-keras, but none is "
                    f"installed. Install a tested pair with: {INSTALL_NEWEST}"
                )
        elif found is None or minor(found) != version:
            raise UsageError(
                f"Estimator on TensorFlow {tensorflow_version} needs {name} {series}, but "
                f"{found or 'none'} is installed. Install it with: pip install '{name}=={series}.*'"
            )


def in_use() -> dict[str, str]:
    """The versions to record in a run."""
    others = ("estimator-harness", "tensorflow-estimator", "tf-keras", "horovod", "mpi4py", "numpy")
    versions = {
        "python": platform.python_version(),
        "tensorflow": installed_tensorflow(),
        **{name: installed(name) for name in others},
    }
    return {name: version for name, version in versions.items() if version}


def is_keras3(value: object) -> bool:
    """On TensorFlow 2.15, the package `keras` is Keras 2."""
    is_from_keras = any(base.__module__.startswith("keras.src.") for base in type(value).__mro__)
    return is_from_keras and minor(sys.modules["keras"].__version__) >= (3,)
