"""Keeps a run's record in step with its training: how it begins, and how it ends."""

import contextlib
from collections.abc import Iterator

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private.errors import determinism_refusal
from estimator_harness.config.schema import Config
from estimator_harness.errors import HarnessError, Interrupted, RunError, user_traceback
from estimator_harness.logs import logger
from estimator_harness.runs import resume
from estimator_harness.storage import files
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.record import COMPLETED, FAILED, INTERRUPTED, RUNNING, RunRecord
from estimator_harness.storage.search import SearchDirectory, SearchRecord


def begin(
    directory: RunDirectory,
    record: RunRecord,
    *,
    saved_step: int | None,
    first_step: int,
    max_steps: int | None,
    collective: Collective,
) -> None:
    """Readies a run to train, from `saved_step` if it has one. The caller writes the record."""
    if saved_step is not None:
        logger.info("Resuming from step %d.", saved_step)
        directory.checkpoints.set_aside_after(saved_step)
        record.restarts.append(saved_step)
    record.state, record.error = RUNNING, None
    record.passes = record.nan_step = None
    record.has_saved = saved_step is not None
    record.step = first_step if saved_step is None else saved_step
    record.max_steps = max_steps
    resume.note_engine(record, collective)
    directory.clear_staging()


def end(
    directory: RunDirectory | SearchDirectory,
    record: RunRecord | SearchRecord,
    error: BaseException | None,
) -> None:
    """Records that the job has completed, or else how it has stopped."""
    if error is None:
        record.state, record.error = COMPLETED, None
    elif isinstance(error, Interrupted | KeyboardInterrupt):
        record.state, record.error = INTERRUPTED, None
    else:
        kind = "" if isinstance(error, HarnessError) else f"{type(error).__name__}: "
        record.state, record.error = FAILED, f"{kind}{error}"
    directory.clear_staging()  # Which makes room on a full disk.
    try:
        directory.write_record(record)  # type: ignore[arg-type]
    except (OSError, HarnessError):
        if error is None:  # Otherwise the error at hand matters more.
            raise


@contextlib.contextmanager
def recording_failure(directory: RunDirectory | SearchDirectory) -> Iterator[None]:
    """For the lock's holder. Another process may have written the record, so it is read anew."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError, HarnessError):
            if (record := directory.find_record()) and record.state == RUNNING:
                end(directory, record, error)
        raise
    finally:
        directory.clear_staging()


@contextlib.contextmanager
def explaining_failures(directory: RunDirectory, config: Config) -> Iterator[None]:
    """Names the cause where a disk is full, or where op determinism has refused an op."""
    with files.explaining_full_disk(directory.path):
        try:
            yield
        except Exception as error:
            if not config.deterministic or (cause := determinism_refusal(error)) is None:
                raise
            raise RunError(
                f"{cause}\nThe config's `deterministic`, which is on by default, enables "
                f"it. Set it to false, or change this op:\n{user_traceback(error)}"
            ) from None
