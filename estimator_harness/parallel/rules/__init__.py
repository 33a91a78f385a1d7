"""Which axes each kind of op treats apart. An op without a rule runs on whole tensors."""

from estimator_harness.parallel.rules import arithmetic, layers, shaping
from estimator_harness.parallel.rules.signature import Rule

RULES: dict[str, Rule] = {**arithmetic.RULES, **shaping.RULES, **layers.RULES}
