"""Decides whether a search makes sense, and whether it may resume the one in its directory."""

import dataclasses
from typing import Any

from estimator_harness.config import ranges, sources
from estimator_harness.config.schema import Config, Trait, keys_with
from estimator_harness.config.sources import differences
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger
from estimator_harness.runs import resume
from estimator_harness.storage import record as states
from estimator_harness.storage.search import SearchDirectory, SearchRecord
from estimator_harness.trials import admission
from estimator_harness.trials.request import TrialRequest


def check_request(request: TrialRequest) -> None:
    config = request.config
    found = ranges.find(config.hyperparameters)
    # Determined's `single` searcher runs one trial with no range.
    if not found and not config.determined:
        raise UsageError(
            "There is nothing to search: no hyperparameter is a range. Give one, as in "
            "--set='hyperparameters.learning_rate={type: log, min: 1e-4, max: 1e-1}'"
        )
    if config.search.method == "grid":
        ranges.grid_size(found)
    if request.job:
        raise UsageError(
            f"A search starts its own workers, but this process is {request.job.describe()}. "
            "Run it as a single task, and set `workers` or `hosts` for its trials."
        )
    request.check_can_be_imported("A search's processes")


def warn_of_surprises(config: Config) -> None:
    search = config.search
    if search.method == "asha" and not config.validate_every:
        logger.warning(
            "asha stops trials at their validations, and only the last step has one, so this is "
            "a random search. Set validate_every."
        )
    size = ranges.grid_size(ranges.find(config.hyperparameters)) if search.method == "grid" else 0
    if size > search.max_trials:
        logger.warning(
            "The grid has %d points, and search.max_trials=%d of them are tried.",
            size,
            search.max_trials,
        )


def warn_if_best_config_differs(request: TrialRequest, directory: SearchDirectory) -> None:
    """A drawn mapping may lack keys that `train` would add from the model's config.yaml."""
    alone, merged = (
        sources.merge([defaults, directory.best_config]).values["hyperparameters"]
        for defaults in (None, request.model.config_file)
    )
    if changes := list(differences(alone, merged)):
        logger.warning(
            "`train` with best_config.yaml takes more from the model's config.yaml: %s.",
            "; ".join(changes),
        )


def admit(
    directory: SearchDirectory, request: TrialRequest
) -> tuple[TrialRequest, SearchRecord | None]:
    """Returns the request with the recorded settings, and the record if there is work to resume.

    Raises UsageError if the config conflicts with that work.
    """
    record = directory.find_record()
    if record is None or not _has_work(directory, record):
        return admission.starting(request, directory), None
    recorded = directory.read_config()
    request = admission.resuming(request, directory, recorded, record.drawn_seed)
    changes = differences(_fixed_values(recorded), _fixed_values(request.config))
    resume.refuse(directory, "another config", changes)
    if not record.has_succeeded:  # The cause of the failures may have been fixed.
        for trial in record.trials:
            run = directory.trial(trial.number)
            if (ended := run.find_record()) and ended.state == states.COMPLETED:  # It diverged.
                directory.remove_trial(trial.number)
                trial.rungs, trial.pruned_at = [], None
            trial.state, trial.error = states.RUNNING, None
    return request, record


def _has_work(directory: SearchDirectory, record: SearchRecord) -> bool:
    has_saved = any(directory.trial(trial.number).checkpoints.steps() for trial in record.trials)
    return has_saved or record.has_succeeded


def _fixed_values(config: Config) -> dict[str, Any]:
    search = dataclasses.asdict(config.search)
    values = config.to_mapping()
    return {
        **config.fixed_values(),
        **{name: values[name] for name in keys_with(Trait.FIXED_IN_A_SEARCH)},
        "early_stopping": dataclasses.asdict(config.early_stopping),
        "search": {name: search[name] for name in ("method", "reduction_factor", "min_steps")},
    }
