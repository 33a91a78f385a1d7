"""Finds the weights of a run, a model_dir, a checkpoint's prefix or a SavedModel."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator_harness.errors import UsageError
from estimator_harness.storage import saved_models, stock_checkpoints, stores
from estimator_harness.storage.status import (
    holds_run_or_search,
    pinned_checkpoint,
    run_and_step_of,
    run_in,
)


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    prefix: str
    is_export: bool = False
    # Whether it is known that no variable began with random values.
    began_from_a_checkpoint: bool = False
    # The folder of the event files, for a run.
    events: Path | None = None

    def training_graph(self) -> Any:
        """The GraphDef, or None if it has not been kept."""
        import tensorflow as tf

        v1 = tf.compat.v1
        if tf.io.gfile.exists(f"{self.prefix}.meta"):
            with tf.io.gfile.GFile(f"{self.prefix}.meta", "rb") as file:
                return v1.MetaGraphDef.FromString(file.read()).graph_def
        for path in sorted(self.events.glob("events.out.tfevents.*")) if self.events else ():
            with contextlib.suppress(tf.errors.DataLossError):  # Its last event may be torn.
                for event in v1.train.summary_iterator(str(path)):
                    if event.graph_def:
                        return v1.GraphDef.FromString(event.graph_def)
        return None


@contextlib.contextmanager
def opened(name: str) -> Iterator[TrainedModel]:
    """A run stands for its latest checkpoint, which stays readable in the block."""
    name = os.path.expanduser(name)
    named = run_and_step_of(name) or (holds_run_or_search(name) and (run_in(name), "latest"))
    if named:
        with pinned_checkpoint(*named) as pinned:
            lineage = named[0].read_record().lineage
            is_warm = bool(lineage and not lineage["new"])
            yield TrainedModel(pinned.prefix, began_from_a_checkpoint=is_warm, events=named[0].path)
        return
    yield _of_stock(name)


def _of_stock(name: str) -> TrainedModel:
    import tensorflow as tf

    folder = saved_models.find(stores.local_path(name))
    prefix = str(folder / "variables/variables") if folder else stock_checkpoints.fetch_latest(name)
    if not tf.compat.v1.train.checkpoint_exists(prefix):
        raise UsageError(
            f"{name} holds no variables. Name a run, an Estimator's model_dir, a checkpoint's "
            "prefix or a SavedModel."
        )
    return TrainedModel(prefix, is_export=folder is not None)
