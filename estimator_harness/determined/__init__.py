"""Determined's names, for a model that changes nothing but its import lines.

import estimator_harness.determined as det
from estimator_harness.determined.estimator import EstimatorTrial, EstimatorTrialContext
"""

from estimator_harness.api.context import TrialContext
from estimator_harness.determined import estimator, keras
from estimator_harness.errors import InvalidHP

__all__ = ["InvalidHP", "TrialContext", "estimator", "keras"]
