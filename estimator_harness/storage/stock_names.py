"""A checkpoint under the name that stock Estimator gives it, `model.ckpt-STEP`.

Exporters and listeners copy checkpoints by their prefix, and read the step from it. The second
name is a hard link, which the manifest doesn't list and a resume doesn't need.
"""

import json
import os
import shutil
from pathlib import Path

from estimator_harness.storage import files
from estimator_harness.storage.checkpoints import CheckpointStore


def prefix_with_step(prefix: str, step: int) -> str:
    path = Path(prefix)
    for file in path.parent.glob(f"{path.name}.*"):
        link = file.with_name(f"{path.name}-{step}{file.name.removeprefix(path.name)}")
        if not link.exists():
            try:
                os.link(file, link)
            except OSError:  # A file system without hard links.
                with file.open("rb") as source, files.replacing(link) as copy:
                    shutil.copyfileobj(source, copy)
    return f"{prefix}-{step}"


def point_at_all(store: CheckpointStore, model_dir: Path) -> None:
    """Writes the `checkpoint` file as Estimator does, with every checkpoint that is kept."""
    prefixes = [prefix_with_step(store.prefix(step), step) for step in store.steps()]
    paths = [json.dumps(os.path.relpath(each, model_dir), ensure_ascii=False) for each in prefixes]
    lines = [f"model_checkpoint_path: {paths[-1]}"]
    lines += [f"all_model_checkpoint_paths: {path}" for path in paths]
    files.write_text(model_dir / "checkpoint", "\n".join(lines) + "\n")
