"""Which TensorFlow is installed, found without importing it."""

import platform
import re
import sys
from importlib import metadata

from estimator_harness.errors import UsageError

OLDEST = (2, 15)
NEWEST = (2, 22)
LAST_WITH_ESTIMATOR = (2, 15)

_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-aarch64")


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def installed_tensorflow() -> str | None:
    return next(filter(None, map(installed, _DISTRIBUTIONS)), None)


def minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def has_estimator(tensorflow_version: str) -> bool:
    return minor(tensorflow_version) <= LAST_WITH_ESTIMATOR


def check_tensorflow(version: str) -> None:
    if not OLDEST <= minor(version) <= NEWEST:
        oldest, newest = ("{}.{}".format(*bound) for bound in (OLDEST, NEWEST))
        raise UsageError(
            f"TensorFlow {version} is not supported; estimator-harness runs on {oldest} to "
            f"{newest}. Install one with: pip install 'tensorflow=={newest}.*' "
            f"'tf-keras=={newest}.*'"
        )


def check_companions(tensorflow_version: str) -> None:
    """Checks the packages that bring back what TensorFlow dropped after 2.15."""
    if has_estimator(tensorflow_version):
        return
    wanted = {"tf-keras": minor(tensorflow_version), "tensorflow-estimator": LAST_WITH_ESTIMATOR}
    for name, version in wanted.items():
        found = installed(name)
        if found is None or minor(found) != version:
            series = "{}.{}".format(*version)
            raise UsageError(
                f"Estimator on TensorFlow {tensorflow_version} needs {name} {series}, but "
                f"{found or 'none'} is installed. Install it with: pip install '{name}=={series}.*'"
            )


def in_use() -> dict[str, str]:
    """The versions to record in a run."""
    others = ("estimator-harness", "tensorflow-estimator", "tf-keras", "horovod", "numpy")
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
