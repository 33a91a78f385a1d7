"""Files that hold a secret, and that only their owner can read from their creation on."""

import os
from pathlib import Path

from estimator_harness.storage import files


def create(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)  # An existing file would keep its mode.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)


def replace(path: Path, content: bytes) -> None:
    """Like `files.write_text`: a crash leaves the old content or the new."""
    partial = files.partial_path(path)
    create(partial, content)
    files.sync(partial)
    partial.replace(path)
    files.sync(path.parent)
