"""A checkpoint under the name that stock Estimator gives it, `model.ckpt-STEP`.

Exporters and listeners copy checkpoints by their prefix, and read the step from it. The second
name is a hard link, which the manifest doesn't list and a resume doesn't need.
"""

import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from estimator_harness.storage import files
from estimator_harness.storage.checkpoints import CheckpointStore

_SHARD = re.compile(r"\.data-\d+-of-(\d+)")


def files_of(prefix: str | Path) -> list[Path]:
    return list(Path(prefix).parent.glob(f"{glob.escape(Path(prefix).name)}.*"))


def is_whole(prefix: str | Path) -> bool:
    """Whether its index and all its shards are there. A kill may have cut its removal short."""
    endings = [file.suffix for file in files_of(prefix)]
    counts = [int(found[1]) for found in map(_SHARD.fullmatch, endings) if found]
    return ".index" in endings and any(counts.count(count) == count for count in counts)


def prefix_with_step(prefix: str, step: int) -> str:
    path = Path(prefix)
    for file in files_of(prefix):
        link = file.with_name(f"{path.name}-{step}{file.name.removeprefix(path.name)}")
        if not link.exists():
            files.link_or_copy(file, link)
    return f"{prefix}-{step}"


def point_at_all(store: CheckpointStore, model_dir: Path) -> None:
    """Writes the `checkpoint` file as Estimator does, with every checkpoint that is kept."""
    prefixes = [prefix_with_step(store.fetched_prefix(step), step) for step in store.steps()]
    write_pointer(model_dir / "checkpoint", [os.path.relpath(path, model_dir) for path in prefixes])


def write_pointer(file: Path, listed: Sequence[str], latest: str | None = None) -> None:
    """Lists checkpoints as a Saver does. The latest is the last, unless it is given."""
    fields = [("model_checkpoint_path", latest or listed[-1])]
    fields += [("all_model_checkpoint_paths", prefix) for prefix in listed]
    lines = (f"{name}: {json.dumps(path, ensure_ascii=False)}\n" for name, path in fields)
    files.write_text(file, "".join(lines))
