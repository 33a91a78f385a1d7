"""Sends TensorFlow's temporary files to the scratch folder, so that a kill leaves none for good.

They are AutoGraph's generated modules, and the model_dir of an Estimator that was given none.
What the user's code does with `tempfile` is left alone.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

from estimator_harness import scratch
from estimator_harness.compat.patches import patching, table


class _ScratchTempfile:
    def __getattr__(self, name: str) -> Any:
        stock = getattr(tempfile, name)
        if name in ("mkdtemp", "NamedTemporaryFile"):
            return functools.partial(stock, dir=scratch.folder())
        return stock


@contextlib.contextmanager
def in_scratch() -> Iterator[None]:
    """Does not import TensorFlow, which the model's file may want to set up first."""
    with patching.wrapping(table.SCRATCH_FILES, lambda _: _ScratchTempfile()):
        yield
