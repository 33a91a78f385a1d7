"""Predicts a file's rows with one of a run's exports."""

import contextlib
import sys
from pathlib import Path
from typing import IO

from estimator_harness import logs
from estimator_harness.errors import UsageError, suggest
from estimator_harness.serving import row_files
from estimator_harness.storage import files, saved_models
from estimator_harness.storage.bucket import mirror
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import read_status


def predict(
    directory: RunDirectory,
    input_path: Path,
    output_path: Path | None,
    *,
    export: str | None = None,
    signature: str | None = None,
) -> int:
    """Writes one row of predictions for each row of input, and returns their number."""
    folder = _choose_export(directory, export)
    with contextlib.ExitStack() as stack:
        table = stack.enter_context(contextlib.closing(row_files.TableReader(input_path)))
        output = stack.enter_context(_opened_output(output_path, input_path))
        stack.enter_context(logs.capture())

        from estimator_harness.serving.predict import predictions
        from estimator_harness.serving.signature import Signature

        model = stack.enter_context(contextlib.closing(Signature(folder, signature)))
        separator = "\t" if output_path and output_path.suffix.lower() == ".tsv" else ","
        file_format = row_files.format_of(output_path) or table.format
        writer = row_files.TableWriter(output, file_format, model.output_names, separator)
        count = 0
        for row in predictions(model, table):
            writer.write(row)
            count += 1
        return count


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
        logs.logger.warning("The run has gone on, so its export is of an earlier end.")
    folder = mirror.local_path(status.exports[name])
    if not saved_models.exists(folder):
        raise UsageError(f"The export in {status.exports[name]} is gone. Restore it from a backup.")
    return folder


def _opened_output(
    path: Path | None, input_path: Path
) -> contextlib.AbstractContextManager[IO[str]]:
    if path is None:
        return contextlib.nullcontext(sys.stdout)
    if path.exists() and path.samefile(input_path):
        raise UsageError(f"The output {path} is the input. Choose another file.")
    return files.user_output(path)
