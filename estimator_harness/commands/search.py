"""A whole search, from its request to its best config."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from estimator_harness import logs, signals
from estimator_harness.compat import versions
from estimator_harness.config import ranges, sources
from estimator_harness.config.schema import MAX_TRIALS
from estimator_harness.errors import UsageError
from estimator_harness.loading.model_source import Model
from estimator_harness.runs import launch, lifecycle, resume
from estimator_harness.storage import files
from estimator_harness.storage import record as states
from estimator_harness.storage.search import SearchDirectory, SearchRecord
from estimator_harness.trials import admission as run_admission
from estimator_harness.trials.request import TrialRequest, locate
from estimator_harness.trials.run import Run, load_run
from estimator_harness.tuning import admission, shares
from estimator_harness.tuning.slot import Slot


def search(
    model: Model, config: sources.Source | None = None, *, run_dir: str | os.PathLike[str]
) -> Run:
    """Searches the config's ranges, or resumes the search that is in `run_dir`.

    The result is the best trial's run, with `trials` and `best_trial`. The arguments, and what
    a signal raises, are those of `train`.
    """
    request = resolve(model, [config], run_dir)
    with launch.raising_as_python_would():
        run(request)
    return load_run(request.directory.path, model)


def resolve(
    model: Model,
    given: Sequence[sources.Source | None],
    run_dir: str | os.PathLike[str] | None,
    flag_arguments: Sequence[str] = (),
) -> TrialRequest:
    """The model's search.yaml counts only if no other source has a range."""
    read = [sources.read(source) for source in given]  # Once, since a file may be a pipe.
    source, default_config = locate(model, read)
    values = sources.merge([default_config, *read]).values
    if not (ranges.names({"": values.get("hyperparameters")}) or values.get("determined")):
        read.insert(0, sources.read(source.beside("search.yaml")))
    read.append(_whole_grid(sources.merge([default_config, *read]).values))
    if run_dir is None:
        run_dir = os.path.join("runs", f"{source.name}-search")
    return TrialRequest.resolve(model, read, run_dir, flag_arguments)


def _whole_grid(values: dict[Any, Any]) -> dict[str, Any]:
    """The default of `search.max_trials` for a grid, as one more source."""
    given, hyperparameters = values.get("search"), values.get("hyperparameters")
    if not isinstance(given, dict) or not isinstance(hyperparameters, dict):
        return {}
    if given.get("method") != "grid" or "max_trials" in given:
        return {}
    size = ranges.grid_size(ranges.find(hyperparameters))
    if size > MAX_TRIALS:
        raise UsageError(
            f"The grid has {size:,} points, and a search can have {MAX_TRIALS:,} trials. Give its "
            "ranges a lower `count`, or set search.max_trials to try a part of it."
        )
    return {"search": {"max_trials": size}}


def run(request: TrialRequest) -> None:
    launch.refuse_in_a_worker()
    admission.check_request(request)
    directory, all_shares = SearchDirectory(request.directory.path), shares.divide(request.config)
    if request.launches_workers:
        request.engine()  # Which raises if none can run here.
    run_admission.check_sources(request.config)
    with signals.handled() as stop, logs.capture(), directory.locked():
        directory.work_as(0)
        request, record = admission.admit(directory, request)
        config = request.config

        # Optuna's import takes a moment, which a refusal need not wait for.
        from estimator_harness.tuning.display import Display
        from estimator_harness.tuning.ledger import Ledger
        from estimator_harness.tuning.scheduler import TrialScheduler

        is_new = record is None
        unknown = states.ModelRecord(request.model.reference, "", None, {})
        record = record or SearchRecord(unknown, {})
        ledger = Ledger(directory, config, record)
        if ledger.record.state == states.COMPLETED and not ledger.has_trials_left:
            with contextlib.closing(Slot(request, all_shares[0], directory)) as slot:
                _check_model(directory, ledger.record.model, _await_model(slot))
            logs.logger.info("The search is finished. A higher search.max_trials continues it.")
            return
        request.tell_notes()
        admission.warn_of_surprises(config)
        with contextlib.ExitStack() as stack:
            stack.enter_context(files.explaining_full_disk(directory.path))
            stack.enter_context(lifecycle.recording_failure(directory))
            if is_new:
                directory.remove_all_trials()  # None has saved.
                directory.write_record(ledger.record)
                directory.write_config(config)
            slots = [
                stack.enter_context(contextlib.closing(Slot(request, share, directory)))
                for share in all_shares
            ]
            model, *_ = map(_await_model, slots)
            if not is_new:
                _check_model(directory, ledger.record.model, model)
                logs.logger.info("Resuming the search.")
            _begin(ledger.record, model)
            directory.write_config(config)
            ledger.save()
            display = Display(directory, ledger.record, config)
            with contextlib.closing(display), stop.deferred():
                TrialScheduler(
                    request=request,
                    directory=directory,
                    ledger=ledger,
                    slots=slots,
                    stop=stop,
                    display=display,
                ).run()
            ledger.conclude()
            admission.warn_if_best_config_differs(request, directory)


def _await_model(slot: Slot) -> states.ModelRecord:
    message = slot.receive()
    if "refusal" in message:
        raise UsageError(message["refusal"].get("text"))
    return states.ModelRecord(**message["model"])


def _check_model(
    directory: SearchDirectory, old: states.ModelRecord, new: states.ModelRecord
) -> None:
    resume.check_model(directory, old, new)
    if old.source_sha256 != new.source_sha256:
        logs.logger.warning("The model's file has been edited since the earlier trials.")


def _begin(record: SearchRecord, model: states.ModelRecord) -> None:
    record.model, record.versions = model, versions.in_use()
    record.state, record.error = states.RUNNING, None
