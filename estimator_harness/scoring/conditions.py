"""The conditions of `--require`, such as `auc>=0.7` or `auc>=baseline-0.01`."""

import dataclasses
import operator
import re
from collections.abc import Mapping
from typing import Any

from estimator_harness.errors import UsageError, suggest
from estimator_harness.scoring.metrics import NAMES

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_ADJUSTMENTS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_CONDITION = re.compile(
    rf"(\w+)([<>]=?)(?:(-?{_NUMBER})|(baseline)(?:([-+*])({_NUMBER}))?)", re.ASCII
)


@dataclasses.dataclass(frozen=True)
class Condition:
    text: str
    metric: str
    comparison: str
    # With `adjustment`, the number is applied to the baseline's value. Otherwise it is the limit.
    number: float
    adjustment: str | None

    @classmethod
    def parse(cls, text: str, *, has_baseline: bool) -> "Condition":
        found = _CONDITION.fullmatch("".join(text.lower().split()))
        if not found:
            raise UsageError(
                f"--require takes a condition such as 'auc>=0.7' or 'auc>=baseline-0.01', but got "
                f"{text!r:.80}. Put it in quotes, or the shell takes the > for a redirection."
            )
        metric, comparison, limit, baseline, adjustment, number = found.groups()
        if metric not in NAMES:
            raise UsageError(
                f"--require names the metric '{metric}'.{suggest(metric, NAMES)} "
                f"There are: {', '.join(NAMES)}."
            )
        if baseline and not has_baseline:
            raise UsageError(f"The condition '{found[0]}' needs --baseline=MODEL.")
        adjustment = baseline and (adjustment or "+")
        return cls(found[0], metric, comparison, float(limit or number or 0), adjustment)

    def failure(
        self, metrics: Mapping[str, Any], baseline: Mapping[str, Any] | None
    ) -> dict[str, Any] | None:
        """The value and the limit, unless the condition holds. An undefined value does not."""
        value: Any = metrics.get(self.metric)
        limit: Any = self.number
        if self.adjustment:
            former = (baseline or {}).get(self.metric)
            limit = former if former is None else _ADJUSTMENTS[self.adjustment](former, self.number)
        if None not in (value, limit) and _COMPARISONS[self.comparison](value, limit):
            return None
        return {"condition": self.text, "value": value, "limit": limit}
