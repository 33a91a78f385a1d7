"""Determined's searchers, and its lengths in batches, records or epochs."""

import dataclasses
from typing import Any

from estimator_harness.config import ranges
from estimator_harness.config.determined.section import Section

_UNITS = ("batches", "records", "epochs")
_METHODS = {
    "single": "random",
    "random": "random",
    "grid": "grid",
    "adaptive_asha": "asha",
    "async_halving": "asha",
}


@dataclasses.dataclass(frozen=True)
class Lengths:
    aggregation_frequency: int
    # The records in one of our steps, which is one update.
    global_batch_size: Any
    records_per_epoch: int

    def steps(self, parent: Section, key: str) -> int | None:
        """Converts a length to steps, rounding down as Determined does. None if missing or 0."""
        length = parent.section(key)
        given = {unit: length.number(unit, at_least=0) for unit in _UNITS if length.has(unit)}
        length.finish()
        if len(given) > 1:
            raise parent.refusal(key, "must have one unit: batches, records or epochs")
        unit, count = given.popitem() if given else ("batches", 0)
        if not count:
            return None
        if unit == "batches":
            return max(1, count // self.aggregation_frequency)
        if unit == "epochs" and not self.records_per_epoch:
            raise parent.refusal(key, "is in epochs, which needs 'records_per_epoch'")
        if type(self.global_batch_size) not in (int, float) or not self.global_batch_size >= 1:
            raise parent.refusal(
                key,
                f"is in {unit}, which needs one global_batch_size for all trials. Give it in "
                "batches, or pin the size with --set=hyperparameters.global_batch_size=N",
            )
        records = count * (self.records_per_epoch if unit == "epochs" else 1)
        return max(1, int(records // self.global_batch_size))


def translate(searcher: Section, lengths: Lengths, hyperparameters: Any) -> dict[str, Any]:
    if not searcher.has("name"):
        raise searcher.refusal(
            "name",
            "is missing. A later `searcher` replaces the whole experiment; to change a part, set "
            "our keys, such as max_steps",
        )
    name = searcher.choice("name", *_METHODS)
    for key in ("source_trial_id", "source_checkpoint_uuid"):
        if searcher.has(key):
            raise searcher.refusal(
                key, "names a checkpoint on a cluster. Download it, and set warm_start instead"
            )
    max_steps = lengths.steps(searcher, "max_length")
    if max_steps is None:
        raise searcher.refusal("max_length", "is missing or 0; write it as {batches: 1000}")
    search: dict[str, Any] = {"method": _METHODS[name], "max_trials": 1}
    if name == "grid":
        search["max_trials"] = ranges.grid_size(ranges.find(hyperparameters))
    elif name != "single":
        search["max_trials"] = searcher.number("max_trials", at_least=1)
    if search["method"] == "asha":
        search |= _halving(searcher, name, max_steps, search["max_trials"])
    # That is a cluster's capacity, whereas search.parallel is this machine's.
    searcher.ignore({"max_concurrent_trials"})
    values = {
        "metric": searcher.take("metric", "loss"),
        "mode": "min" if searcher.choice("smaller_is_better", True, False) else "max",
        "max_steps": max_steps,
        "search": search,
    }
    searcher.finish()
    return values


def _halving(searcher: Section, name: str, max_steps: int, max_trials: int) -> dict[str, Any]:
    divisor = searcher.number("divisor", 4, at_least=2)
    if name == "async_halving":
        rungs = searcher.number("num_rungs", at_least=1)
    else:
        rungs = searcher.number("max_rungs", 5, at_least=1)
    # As in Determined: a rung needs a step, and in an adaptive search a trial that reaches it.
    most = max_steps if name == "async_halving" else min(max_steps, max_trials)
    halvings = 0
    while halvings < rungs - 1 and divisor ** (halvings + 1) <= most:
        halvings += 1
    searcher.ignore({"mode", "bracket_rungs", "stop_once"})
    return {"reduction_factor": divisor, "min_steps": max_steps // divisor**halvings}
