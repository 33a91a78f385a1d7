"""Tries a model definition on a few steps, in a folder that is thrown away."""

import contextlib
import dataclasses
import signal
from typing import Any

from estimator_harness import logs, scratch
from estimator_harness.cluster.collective import DryRunCollective, OneWorker
from estimator_harness.config import ranges
from estimator_harness.config.schema import Config, EarlyStopping
from estimator_harness.errors import HarnessError, Interrupted, user_traceback
from estimator_harness.runs.worker import Worker
from estimator_harness.signals import StopSignal
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import Status, read_status
from estimator_harness.trials import worker
from estimator_harness.trials.request import TrialRequest

STEPS, VALIDATION_BATCHES = 6, 2


@dataclasses.dataclass(frozen=True)
class TrialCheck:
    """What a model that trains, validates, resumes and exports has shown of itself."""

    steps: int
    metrics: dict[str, Any]
    exports: list[str]
    exact_resume: bool
    inexact_resume_causes: list[str]
    ready_for_workers: bool
    # Why it is not, with the fix.
    workers_problem: str | None
    warnings: list[str]


def check(request: TrialRequest) -> TrialCheck:
    """Raises what `train` would."""
    found = ranges.find(request.config.hyperparameters) if request.has_ranges else []
    middles = {span.name: span.points(1)[0] for span in found}
    config = request.config.replace(
        hyperparameters=ranges.pin(request.config.hyperparameters, middles),
        early_stopping=EarlyStopping(),
        workers=1,
        hosts=None,
        threads=None,
        profile_steps=None,
    )
    request = dataclasses.replace(request, batches_to_check=VALIDATION_BATCHES, job=None)
    with scratch.temporary_folder() as folder, logs.capture(to_screen=False) as log:
        first_step = _first_step(config)

        def varied(name: str, **changes: Any) -> TrialRequest:
            changed, directory = config.replace(**changes), folder / name
            return dataclasses.replace(request, config=changed, directory=RunDirectory(directory))

        def trained(name: str, steps: int) -> Status:
            short = varied(name, steps=steps, max_steps=None, epochs=None)
            short.run()
            return read_status(short.directory)

        straight = trained("straight", STEPS)
        trained("resumed", max(1, (straight.step - first_step) // 2))
        resumed = trained("resumed", STEPS)
        causes = resumed.inexact_resume_causes
        if not config.deterministic:
            causes = [*causes, "the config's `deterministic` is false"]
        if not causes and _weights(straight) != _weights(resumed):
            causes = [
                "a resumed run ended with other weights than one that ran straight (look for state "
                "in a plain hook or in a module's globals, and for random numbers that `seed` does "
                "not reach)"
            ]
        try:
            _dry_run(varied("workers", workers=max(2, request.config.workers)))
            problem = None
        except Exception as error:
            problem = str(error) if isinstance(error, HarnessError) else user_traceback(error)
    warnings = [text for text in log.warnings if not any(cause in text for cause in causes)]
    return TrialCheck(
        steps=straight.step - first_step,
        metrics=straight.metrics,
        exports=list(straight.exports),
        exact_resume=not causes,
        inexact_resume_causes=causes,
        ready_for_workers=problem is None,
        workers_problem=problem,
        warnings=list(dict.fromkeys(warnings)),
    )


def _first_step(config: Config) -> int:
    if not config.continue_from:
        return 0
    with worker.continuing(config, OneWorker(), saved_step=None) as (_, step):
        return step


def _weights(run: Status) -> dict[str, str]:
    checksums = RunDirectory(run.run_dir).checkpoints.checksums(run.step)
    return {
        name: checksums[name] for name in checksums if name.startswith(("model.ckpt", "tables/"))
    }


def _dry_run(request: TrialRequest) -> None:
    """Goes as rank 0 of many workers would, up to its first step."""
    stop = StopSignal()
    stop.signal_number = signal.SIGINT
    with contextlib.suppress(Interrupted), logs.capture(), request.directory.locked():
        request.work(Worker(collective=DryRunCollective(request.config.workers), stop=stop))
    request.check_can_be_imported("Workers")
