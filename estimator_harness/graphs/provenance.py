"""Where in the user's code an op was built."""

import re

import tensorflow as tf

_LIBRARIES = re.compile(
    r"[/\\](tensorflow|tensorflow_estimator|tf_keras|keras|tf_slim|estimator_harness|absl)[/\\]|^<"
    r"|[/\\]python3[.\d]*[/\\]\w+\.py$"
)


def user_line(op: tf.Operation) -> str:
    """Returns a place such as `model.py:12`, or the op's name if only libraries built it."""
    frames = list(op.traceback or ())
    # The frames before the model_fn's are those of the program that started the run.
    starts = [index for index, frame in enumerate(frames) if frame.name == "_call_model_fn"]
    start = max(starts, default=0)
    own = [frame for frame in frames[start:] if not _LIBRARIES.search(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else f"'{op.name}'"
