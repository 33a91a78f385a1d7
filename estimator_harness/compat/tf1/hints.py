"""Tells code that fails on a TensorFlow 1 name about the mode that has it."""

import contextlib
import re
import sys
from collections.abc import Iterator

from estimator_harness.compat.tf1 import mode, private_modules, python_names

FOR_A_SCRIPT = "Run the script with: estimator-harness exec --tf1"
FOR_A_TRIAL = "Call eh.enable_tf1() in the model's file, before it imports TensorFlow."

_MESSAGES = (
    r"module '(?P<module>[\w.]+)' has no attribute '(?P<name>\w+)'",
    r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)'",
    r"`np\.(?P<name>\w+)` was removed in the (?P<module>NumPy)",
    r"No module named '(?P<module>[\w.]+)\.(?P<name>\w+)'",
)
# What the modules of TensorFlow 2's interface have in front of their public path.
_PREFIX = re.compile(
    r"(tensorflow_estimator|tf_keras|keras)\.(\w+\.)*_v2|tensorboard\.summary\._tf"
    r"|tensorflow(\._api\.v2)?(\.compat\.v1)?(?=\.|$)"
)


@contextlib.contextmanager
def suggesting(fix: str) -> Iterator[None]:
    """Adds `fix` to the error's message. Its type and traceback stay as they are."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if not mode.is_enabled() and fix not in str(error) and (cause := _cause(str(error))):
            message = f"{error}\n{cause} {fix}"
            error.args = (message,)
            if isinstance(error, ImportError):
                error.msg = message
        raise


def _cause(message: str) -> str | None:
    found = next(filter(None, (re.search(pattern, message) for pattern in _MESSAGES)), None)
    if not found:
        return None
    module, name = found["module"].replace("NumPy", "numpy"), found["name"]
    if python_names.restores(module, name):
        return f"{module}.{name} was removed, and TensorFlow 1 mode puts it back."
    old_name = _tf1_name(module, name)
    return old_name and f"{old_name} is a TensorFlow 1 name."


def _tf1_name(module: str, missing: str) -> str | None:
    prefix = _PREFIX.match(module)
    if not (prefix and "tensorflow" in sys.modules):
        return None
    from estimator_harness.compat.tf1 import moved_names  # It imports TensorFlow.

    if private_modules.has_moved(f"{module}.{missing}") or moved_names.restores(module, missing):
        return f"{module}.{missing}"
    path = f"{module[prefix.end() :]}.{missing}".split(".")[1:]
    # In TensorFlow 2, `tf.losses` and its like are Keras's modules.
    for candidate in (path, path[1:]) if path[0] == "keras" and len(path) > 2 else (path,):
        value = sys.modules["tensorflow"].compat.v1
        for name in candidate:
            value = getattr(value, name, None)
        if value is not None or candidate[0] == "contrib":
            return ".".join(["tf", *candidate])
    return None
