"""Writes the SavedModels of one of a run's checkpoints."""

from pathlib import Path

from estimator_harness import logs
from estimator_harness.errors import UsageError
from estimator_harness.loading.model_source import Model
from estimator_harness.loop.state import Validation
from estimator_harness.storage import saved_models
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import pinned_checkpoint
from estimator_harness.trials.reopening import reopened


def export(
    directory: RunDirectory, model: Model | None, checkpoint: str | int, output: Path
) -> dict[str, Path]:
    saved_models.check_output(output)
    with (
        logs.capture(),
        pinned_checkpoint(directory, checkpoint) as pinned,
        reopened(directory, model, pinned) as (definition, setup),
    ):
        from estimator_harness.trials.exports import Exports

        exports = Exports(definition, setup.config.seed, output.absolute())
        if not exports.names:
            raise UsageError(
                "The model has nothing to export. Give its trial build_serving_input_receiver_fns."
            )
        last = pinned.state.last_validation
        validation = Validation(pinned.step, last.metrics if last else {})
        with saved_models.exporting_to(output, exports.names, directory.path):
            for name in exports.names:
                exports.export(name, validation, pinned.prefix, is_final=True)
        return exports.newest()
