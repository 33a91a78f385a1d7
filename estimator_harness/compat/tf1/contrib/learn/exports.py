"""Export strategies, which an `Experiment` runs after it has evaluated."""

import inspect
import os
from typing import Any, NamedTuple

import tensorflow as tf

from estimator_harness.compat.tf_types import Estimator


class ExportStrategy(NamedTuple):
    name: str
    export_fn: Any
    strip_default_attrs: bool | None = None

    def export(
        self,
        estimator: Estimator,
        export_path: str | bytes,
        checkpoint_path: str | None = None,
        eval_result: Any = None,
    ) -> Any:
        """`export_fn` gets those of the optional arguments that it names."""
        offered = {
            "checkpoint_path": checkpoint_path,
            "eval_result": eval_result,
            "strip_default_attrs": self.strip_default_attrs,
        }
        taken = inspect.signature(self.export_fn).parameters
        return self.export_fn(
            estimator, export_path, **{k: offered[k] for k in offered if k in taken}
        )


def make_export_strategy(
    serving_input_fn: Any,
    default_output_alternative_key: str | None = None,
    assets_extra: Any = None,
    as_text: bool = False,
    exports_to_keep: int | None = 5,
    strip_default_attrs: bool | None = None,
) -> ExportStrategy:
    if default_output_alternative_key is not None:
        raise ValueError(
            "default_output_alternative_key was for the Estimators of tf.contrib.learn. Name the "
            "default in the model's export_outputs."
        )

    def export_fn(
        estimator: Estimator,
        export_dir_base: str | bytes,
        checkpoint_path: str | None = None,
        strip_default_attrs: bool | None = False,
    ) -> Any:
        options = (assets_extra, as_text, checkpoint_path, bool(strip_default_attrs))
        exported = estimator.export_savedmodel(export_dir_base, serving_input_fn, *options)
        if exports_to_keep is not None:
            _keep_newest(os.fsdecode(export_dir_base), exports_to_keep)
        return exported

    return ExportStrategy("Servo", export_fn, strip_default_attrs)


def _keep_newest(folder: str, count: int) -> None:
    names = (entry.rstrip("/") for entry in tf.io.gfile.listdir(folder))
    timestamps = sorted(
        (candidate for candidate in names if len(candidate) == 10 and candidate.isdigit()),
        reverse=True,
    )
    for name in timestamps[count:]:
        tf.io.gfile.rmtree(os.path.join(folder, name))
