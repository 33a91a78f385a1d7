"""Predicts the rows of some files with one of a run's exports, or with any SavedModel."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from estimator_harness import logs
from estimator_harness.errors import UsageError, suggest
from estimator_harness.loading.importing import gc_frozen
from estimator_harness.serving.readers.files import Input
from estimator_harness.serving.writers import Output
from estimator_harness.storage import saved_models, stores
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import holds_run_or_search, read_status, trial_run_in


def predict(
    model_dir: str,
    input_name: str,
    output_path: Path | None,
    *,
    keep: Sequence[str] = (),
    export: str | None = None,
    signature: str | None = None,
) -> int:
    """Writes one row of predictions for each row of input, and returns their number.

    Each item of `keep` is a column's name, or several with commas between them.
    """
    kept, folder = column_names(keep), saved_model_in(model_dir, export)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(contextlib.closing(Input(input_name)))
        check_is_no_input(output_path, source.paths)
        output = Output(output_path, source.format, stack)
        stack.enter_context(logs.capture())

        with gc_frozen():
            from estimator_harness.serving.predict import predictions
            from estimator_harness.serving.signature import Signature

        model = stack.enter_context(contextlib.closing(Signature(folder, signature)))
        parts = stack.enter_context(contextlib.closing(predictions(model, source, kept)))
        return output.write([*kept, *model.output_names], parts)


def column_names(items: Sequence[str]) -> list[str]:
    return list({name.strip(): None for item in items for name in item.split(",") if name.strip()})


def saved_model_in(model_dir: str, export: str | None, *, may_ignore_name: bool = False) -> Path:
    """The SavedModel that a folder is, or the export of a run or of a script's model_dir."""
    store, path = stores.resolve(model_dir)
    folder = saved_models.find(path)
    if folder is None:
        if not holds_run_or_search(model_dir) and (exports := saved_models.in_model_dir(path)):
            return _choose_among(exports, export, model_dir)
        inner = [] if holds_run_or_search(model_dir) else sorted(store.names_in(path))[:20]
        if name := next((name for name in inner if saved_models.find(path / name)), None):
            raise UsageError(
                f"{model_dir} is neither a run nor a SavedModel. "
                f"Did you mean {stores.location(path / name)}?"
            )
        return _choose_export(trial_run_in(model_dir), export)
    if export and not may_ignore_name:
        raise UsageError(
            f"--export chooses among a run's exports, and {model_dir} is a SavedModel."
        )
    return folder


def _choose_among(exports: dict[str, Path], name: str | None, model_dir: str) -> Path:
    if name in exports or (name is None and len(exports) == 1):
        return exports[name or next(iter(exports))]
    raise UsageError(
        f"{model_dir} has these exports: {', '.join(exports)}. Choose one with --export, or name "
        "its folder."
    )


def _choose_export(directory: RunDirectory, name: str | None) -> Path:
    status = read_status(directory)
    if not status.exports:
        fix = "Give its trial build_serving_input_receiver_fns, and train one step further."
        raise UsageError(
            f"The run in {directory.location} has no export. "
            + (fix if status.state == "completed" else "It gets its exports when it completes.")
        )
    name = name or next(iter(status.exports))
    if name not in status.exports:
        raise UsageError(
            f"The run has no export '{name}'.{suggest(name, status.exports)} "
            f"It has: {', '.join(status.exports)}."
        )
    if status.state != "completed":
        logs.logger.warning(
            "The run has trained further since this export, and gets a new one when it completes."
        )
    folder = stores.local_path(status.exports[name])
    if not saved_models.exists(folder):
        raise UsageError(f"The export in {status.exports[name]} is gone. Restore it from a backup.")
    return folder


def check_is_no_input(output: Path | None, inputs: Sequence[Path]) -> None:
    for path in inputs if output else ():
        if output == path or (
            output and output.is_file() and path.is_file() and output.samefile(path)
        ):
            raise UsageError(
                f"The output {stores.location(path)} is an input. Choose another file."
            )
