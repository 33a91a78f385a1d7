"""Loads the compiled kernels into TensorFlow."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from estimator_harness.compat.private import shared_library

# A run records this. It changes whenever an op's inputs or a result's bits do.
VERSION = 2
PATH = Path(__file__).with_name("_native.abi3.so")
_REBUILD = "Install a C++ compiler, and then install estimator-harness again with --no-cache-dir"

_Result = TypeVar("_Result")


class _Unavailable(Exception):
    """Says why the kernels can't run here, and what would help."""


def cause_not_to_run() -> str | None:
    """A sentence, unless the kernels are loaded and this process computes on the CPU."""
    if tf.config.get_visible_devices("GPU"):
        return "They run on the CPU only, and TensorFlow uses a GPU here."
    return cause_not_to_load()


def cause_not_to_load() -> str | None:
    try:
        _loaded()
    except _Unavailable as cause:
        return str(cause)
    return None


def can_hash() -> bool:
    return shared_library.fingerprint() is not None


def use_vectors(limit: int = 256) -> int:
    """Uses vectors of up to `limit` bits, and returns the width that this CPU allows."""
    return int(_loaded().harness_use_vectors(limit))


def can_flush_denormals() -> bool:
    return cause_not_to_run() is None and hasattr(_loaded(), "harness_flush_denormals")


def flushing_denormals(call: Callable[..., _Result], *args: Any) -> _Result:
    """Calls a function with the floating-point mode that TensorFlow's own threads have."""
    kernels = _loaded()
    former = kernels.harness_flush_denormals()
    try:
        return call(*args)
    finally:
        kernels.harness_set_float_mode(former)


@functools.cache
def _loaded() -> ctypes.CDLL:
    if not (PATH.exists() and PATH.stat().st_size):  # Without a compiler, Bazel leaves it empty.
        raise _Unavailable(f"They were not compiled when the package was installed. {_REBUILD}.")
    try:
        kernels = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise _Unavailable(f"They do not load ({error}). {_REBUILD}.") from None
    if kernels.harness_version() != VERSION:
        raise _Unavailable(f"They were compiled for another release. {_REBUILD}.")
    kernels.harness_register_ops.restype = ctypes.c_char_p
    if missing := kernels.harness_register_ops(
        shared_library.handle(), shared_library.fingerprint()
    ):
        raise _Unavailable(f"This build of TensorFlow lacks the function {missing.decode()}.")
    kernels.harness_use_vectors(256)
    return kernels
