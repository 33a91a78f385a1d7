"""Trains a model, or resumes its run."""

import os

from estimator_harness.config.sources import Source
from estimator_harness.loading.model_source import Model
from estimator_harness.runs import launch
from estimator_harness.trials.request import TrialRequest
from estimator_harness.trials.run import Run, load_run


def train(model: Model, config: Source | None = None, *, run_dir: str | os.PathLike[str]) -> Run:
    """Trains a model, or resumes the run that is in `run_dir`.

    After a clean stop, SIGINT raises KeyboardInterrupt and any other signal SystemExit.

    Args:
        model: A trial class, or any MODEL that the `train` command takes.
        config: A mapping, or the path of a YAML or JSON file.
    """
    request = TrialRequest.resolve(model, [config], run_dir)
    with launch.raising_as_python_would():
        request.run()
    return load_run(request.directory.path, model)
