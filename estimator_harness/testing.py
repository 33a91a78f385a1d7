"""A smoke test of a model definition, for its owner's test suite.

def test_churn():
    assert eh.testing.check_trial(Churn).exact_resume
"""

from estimator_harness.commands import check as _check
from estimator_harness.commands.check import TrialCheck
from estimator_harness.config.sources import Source as _Source
from estimator_harness.loading.model_source import Model as _Model
from estimator_harness.trials.request import TrialRequest as _TrialRequest

__all__ = ["TrialCheck", "check_trial"]


def check_trial(model: _Model, config: _Source | None = None) -> TrialCheck:
    """Checks the types, trains a few steps, validates, saves, resumes and exports.

    It raises what `train` would. Whether the model resumes exactly, and whether it is ready for
    many workers, is in the result.
    """
    return _check.check(_TrialRequest.resolve(model, [config], None))
