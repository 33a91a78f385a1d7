"""Exports, as NAME/VERSION folders that TensorFlow Serving can watch."""

import os
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from estimator_harness.compat import estimators
from estimator_harness.logs import logger
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.runs.progress import Progress, Validation
from estimator_harness.training import seeding
from estimator_harness.trial.definition import Definition
from estimator_harness.trial.wiring import Wiring


class Exports:
    """The stock exporters run once, at the end. Any other runs after each validation."""

    def __init__(self, definition: Definition, wiring: Wiring, directory: RunDirectory) -> None:
        self._definition = definition
        self._wiring = wiring
        self._directory = directory
        self._exporters = definition.eval_spec.exporters
        stock = (tf.estimator.LatestExporter, tf.estimator.FinalExporter, tf.estimator.BestExporter)
        self._custom = [each for each in self._exporters if type(each) not in stock]
        self._best = [each for each in self._exporters if type(each) is tf.estimator.BestExporter]

    @property
    def names(self) -> list[str]:
        return [*self._definition.serving_fns, *(exporter.name for exporter in self._exporters)]

    def wants_checkpoint(self, progress: Progress, current: Validation) -> bool:
        for exporter in self._best:
            best = progress.chosen_for_export.get(exporter.name)
            is_better = best is None or estimators.best_exporter_prefers(
                exporter, _eval_result(best), _eval_result(current)
            )
            if is_better:
                progress.chosen_for_export[exporter.name] = current
        return bool(self._custom)

    def after_checkpoint(self, progress: Progress) -> None:
        if self._wiring.collective.rank == 0 and progress.is_validated:
            assert progress.last_validation is not None
            for exporter in self._custom:
                self._run(exporter, self._directory.exports, progress.last_validation, final=False)

    def export_finished_run(self, progress: Progress) -> dict[str, Path]:
        assert progress.last_validation is not None
        return self.export(self._directory.exports, progress.last_validation, progress)

    def export(
        self,
        root: Path,
        validation: Validation,
        progress: Progress | None = None,
        *,
        prefix: str | None = None,
    ) -> dict[str, Path]:
        """Exports one step's checkpoint, but for what `progress` has a BestExporter choose.

        Args:
            prefix: Where that checkpoint is, if not in the run directory.
        """
        chosen = progress.chosen_for_export if progress else {}
        for name, serving_fn in self._definition.serving_fns.items():
            with seeding.apart_from_training(self._wiring.config.seed):
                self._definition.estimator.export_saved_model(
                    str(root / name),
                    serving_fn,
                    checkpoint_path=prefix or self._directory.checkpoints.prefix(validation.step),
                )
        for exporter in self._exporters:
            self._run(
                exporter, root, chosen.get(exporter.name, validation), final=True, prefix=prefix
            )
        found = {name: _newest_version(root / name) for name in self.names}
        exports = {name: folder for name, folder in found.items() if folder}
        for name, folder in exports.items():
            _warn_if_it_needs_python(name, folder)
        return exports

    def _run(
        self,
        exporter: Any,
        root: Path,
        validation: Validation,
        *,
        final: bool,
        prefix: str | None = None,
    ) -> None:
        arguments = {
            "estimator": self._definition.estimator,
            "export_path": str(root / exporter.name),
            "checkpoint_path": prefix or self._directory.checkpoints.prefix(validation.step),
            "eval_result": _eval_result(validation),
            "is_the_final_export": final,
        }
        with seeding.apart_from_training(self._wiring.config.seed):
            if exporter in self._best:
                estimators.export_unconditionally(exporter, **arguments)
            else:
                exporter.export(**arguments)


def _eval_result(validation: Validation) -> dict[str, Any]:
    return {**validation.metrics, "global_step": validation.step}


def _newest_version(folder: Path) -> Path | None:
    names = os.listdir(folder) if folder.is_dir() else []
    versions = [name for name in names if name.isdecimal()]
    return folder / max(versions, key=int) if versions else None


def _warn_if_it_needs_python(name: str, folder: Path) -> None:
    file = folder / "saved_model.pb"
    if not file.is_file():
        return
    graph = saved_model_pb2.SavedModel.FromString(file.read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    if any("PyFunc" in node.op for node in nodes):
        logger.warning(
            "The export '%s' calls a Python function, which a SavedModel can't hold: it will not "
            "serve. Use TensorFlow ops in place of py_func and numpy_function.",
            name,
        )
