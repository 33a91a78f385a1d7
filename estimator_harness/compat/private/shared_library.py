"""TensorFlow's own shared library, in which the native kernels look their functions up."""

import ctypes
import functools
from pathlib import Path

import tensorflow as tf


@functools.cache
def _library() -> ctypes.CDLL:
    # It depends on libtensorflow_framework, so a look-up finds the functions of both.
    paths = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_cc*"))
    return ctypes.CDLL(str(paths[0]) if paths else None)


def handle() -> ctypes.c_void_p:
    return ctypes.c_void_p(_library()._handle)


def fingerprint() -> ctypes.c_void_p | None:
    """FarmHash's Fingerprint64, which `to_hash_bucket_fast` is defined by, if it is exported."""
    function = getattr(_library(), "_ZN10farmhashna6Hash64EPKcm", None)
    return function and ctypes.cast(function, ctypes.c_void_p)
