"""Refuses workers that would train one model with different settings or code."""

from collections.abc import Mapping
from typing import Any

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import versions
from estimator_harness.config.schema import Config, Trait, keys_with
from estimator_harness.config.sources import differences
from estimator_harness.errors import UsageError

_PACKAGES = ("estimator-harness", "tensorflow")


def check_config(collective: Collective, config: Config, unset: frozenset[str]) -> None:
    """Compares the workers' configs. An `unset` seed is left out, since all take rank 0's."""
    own_keys = keys_with(Trait.PER_HOST)
    values = {key: value for key, value in config.to_mapping().items() if key not in own_keys}
    if "seed" in unset:
        del values["seed"]
    fix = "Give every task the same config files and flags."
    check(collective, "another config", values, fix, hidden="seed")


def check_code(collective: Collective, checksums: Mapping[str, str | None]) -> None:
    """Compares package versions, and the checksums of the files that all workers have imported."""
    if collective.size == 1:
        return
    everyone = collective.all_gather_object("names of files", set(checksums))
    shared = {name: (checksums[name] or "")[:12] for name in sorted(set.intersection(*everyone))}
    packages = {name: version for name, version in versions.in_use().items() if name in _PACKAGES}
    fix = "Give every host the same files and packages."
    check(collective, "other code", shared | packages, fix)


def check(
    collective: Collective, what: str, values: dict[str, Any], fix: str, hidden: str = ""
) -> None:
    """Raises the same error on every worker if their `values` differ.

    The message does not show the values of the key `hidden`.
    """
    first, *others = collective.all_gather_object(what, values)
    for rank, theirs in enumerate(others, 1):
        lines = [
            f"{hidden}: differs" if line.startswith(f"{hidden}: ") else line
            for line in differences(first, theirs)
        ]
        if lines:
            listed = "\n  ".join(lines)
            raise UsageError(f"Worker {rank} has {what} than worker 0:\n  {listed}\n{fix}")
