"""Sends TensorFlow's temporary files to the scratch folder, so that a kill leaves none for good.

They are AutoGraph's generated modules, and the model_dir of an Estimator that was given none.
What the user's code does with `tempfile` is left alone.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import wrapt

from estimator_harness import scratch

_MODULES = (
    "tensorflow.python.autograph.pyct.loader",
    "tensorflow_estimator.python.estimator.estimator",
)


class _ScratchTempfile:
    def __getattr__(self, name: str) -> Any:
        stock = getattr(tempfile, name)
        if name in ("mkdtemp", "NamedTemporaryFile"):
            return functools.partial(stock, dir=scratch.folder())
        return stock


_loaded: list[Any] = []
_current: Any = tempfile


@contextlib.contextmanager
def in_scratch() -> Iterator[None]:
    """Does not import TensorFlow, which the model's file may want to set up first."""
    _watch_imports()
    previous = _current
    _use(_ScratchTempfile())
    try:
        yield
    finally:
        _use(previous)


@functools.cache
def _watch_imports() -> None:
    def note(module: Any) -> None:
        _loaded.append(module)
        _use(_current)

    for name in _MODULES:
        wrapt.register_post_import_hook(note, name)


def _use(replacement: Any) -> None:
    global _current
    _current = replacement
    for module in _loaded:
        module.tempfile = replacement
