"""A run, as Python sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref
from typing import TYPE_CHECKING, Any

from estimator_harness import scratch
from estimator_harness.compat import missing_names
from estimator_harness.compat.patches import patching
from estimator_harness.errors import UsageError
from estimator_harness.loading import model_source, user_flags
from estimator_harness.storage import checkpoints, metrics
from estimator_harness.storage.status import (
    Status,
    pinned_checkpoint,
    run_in,
    status_of,
    trial_run_in,
)
from estimator_harness.trials.reopening import reopened

if TYPE_CHECKING:
    import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Run(Status):
    """A run's metrics, checkpoints and exports, as they stood when it was loaded.

    The fields are those of `status --json`.
    """

    _model: dataclasses.InitVar[model_source.Model | None] = None

    def __post_init__(self, _model: model_source.Model | None) -> None:
        object.__setattr__(self, "_model", _model)

    def history(self, kind: str | None = None) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl as they are now, each with `step`, `kind` and its metrics.

        `pandas.DataFrame` takes the result. `kind` keeps the `train` or `validation` rows alone.
        """
        if kind not in (None, metrics.TRAIN, metrics.VALIDATION):
            raise UsageError(f"history's kind must be 'train', 'validation' or None, not {kind!r}.")
        return [metrics.flat(row) for row in run_in(self).metrics.rows(kind)]

    @missing_names.explained()
    def estimator(self, checkpoint: str | int = "latest") -> tf.estimator.Estimator:
        """The model's Estimator, with the weights of `best`, `latest` or a kept step.

        Its model_dir is a temporary folder, so nothing that it does changes the run. It keeps
        its weights even if the run goes on and prunes that checkpoint.
        """
        from estimator_harness.compat.private import estimators
        from estimator_harness.trials import rebuild

        directory = trial_run_in(self)
        with contextlib.ExitStack() as stack:
            pinned = stack.enter_context(pinned_checkpoint(directory, checkpoint))
            model_dir = stack.enter_context(scratch.temporary_folder())
            with reopened(directory, vars(self)["_model"], pinned) as (definition, setup):
                estimator = definition.estimator
                fields = rebuild.run_fields(estimator, setup, model_dir)
            weakref.finalize(estimator, stack.pop_all().close)
        patching.override(estimator, **fields)
        flags = directory.read_record().model.flags
        scope = functools.partial(user_flags.as_recorded, flags)
        patching.override(estimator, **estimators.model_fn_within(estimator, scope))
        checkpoints.point_tensorflow_at(pinned.prefix, model_dir)
        return estimator


def load_run(run_dir: str | os.PathLike[str], model: model_source.Model | None = None) -> Run:
    """Reads a run or a search, without TensorFlow. `model` names a MODEL that has moved."""
    return Run(**vars(status_of(run_dir)), _model=model)
