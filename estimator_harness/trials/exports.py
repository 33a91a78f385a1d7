"""Exports, as NAME/VERSION folders that TensorFlow Serving can watch."""

import functools
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import estimators, op_facts
from estimator_harness.estimator import seeding
from estimator_harness.loading.definition import Definition
from estimator_harness.logs import logger
from estimator_harness.loop.exports import ExportPlan
from estimator_harness.loop.state import Validation
from estimator_harness.storage import saved_models, stock_names


class Exports:
    """A model's serving functions and exporters."""

    def __init__(self, definition: Definition, seed: int, root: Path) -> None:
        self._definition = definition
        self._seed = seed
        self._root = root
        self._exporters = {exporter.name: exporter for exporter in definition.eval_spec.exporters}
        self.names = [*definition.serving_fns, *self._exporters]
        best, final = (
            [name for name, exporter in self._exporters.items() if type(exporter) is kind]
            for kind in (tf.estimator.BestExporter, tf.estimator.FinalExporter)
        )
        self.plan = ExportPlan(
            at_end=[*definition.serving_fns, *final],
            after_each_validation=[name for name in self._exporters if name not in best + final],
            # The run remembers its best, which the exporter would forget at a restart.
            when_better={name: functools.partial(self._is_better, name) for name in best},
        )

    def _is_better(self, name: str, best: Validation, current: Validation) -> bool:
        exporter = self._exporters[name]
        return estimators.best_exporter_prefers(exporter, _eval_result(best), _eval_result(current))

    def export(self, name: str, validation: Validation, prefix: str, *, is_final: bool) -> None:
        """`prefix` is that of the validated step's checkpoint."""
        estimator, folder = self._definition.estimator, str(self._root / name)
        with seeding.isolated_rng(self._seed):
            if name in self._definition.serving_fns:
                serving_fn = self._definition.serving_fns[name]
                estimator.export_saved_model(folder, serving_fn, checkpoint_path=prefix)
                return
            if name in self.plan.after_each_validation:
                prefix = stock_names.prefix_with_step(prefix, validation.step)
            export = self._exporters[name].export
            if name in self.plan.when_better:
                export = functools.partial(estimators.export_unconditionally, self._exporters[name])
            export(
                estimator=estimator,
                export_path=folder,
                checkpoint_path=prefix,
                eval_result=_eval_result(validation),
                is_the_final_export=is_final,
            )

    def newest(self) -> dict[str, Path]:
        """The folder of each export's newest version. Warns of one that will not serve."""
        found = {name: saved_models.newest_version(self._root / name) for name in self.names}
        exports = {name: folder for name, folder in found.items() if folder}
        for name, folder in exports.items():
            _warn_if_it_needs_python(name, folder)
        return exports


def _eval_result(validation: Validation) -> dict[str, Any]:
    return {**validation.metrics, "global_step": validation.step}


def _warn_if_it_needs_python(name: str, folder: Path) -> None:
    graph = saved_models.read_graph(folder)
    if graph and any("PyFunc" in name for name in op_facts.op_types_in_saved_model(graph)):
        logger.warning(
            "The export '%s' calls a Python function, which a SavedModel can't hold: it will not "
            "serve. Use TensorFlow ops in place of py_func and numpy_function.",
            name,
        )
