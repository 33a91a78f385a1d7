"""The switches that `tf.data.Options().experimental_optimization` has lost."""

import contextlib
import types
from typing import Any

from estimator_harness.compat.patches import patching, table

# Each is now this field of `Options.autotune`.
_MOVED = {
    "autotune": "enabled",
    "autotune_cpu_budget": "cpu_budget",
    "autotune_ram_budget": "ram_budget",
}
# These allowed rewrites that tf.data no longer makes, and that were only for speed.
_GONE = ("autotune_buffers", "filter_with_random_uniform_fusion", "hoist_random_uniform")


def accepted() -> contextlib.AbstractContextManager[None]:
    """An object of options lets one set any name that its class has."""
    wrappers: dict[str, patching.Wrapper] = {
        f"OptimizationOptions.{name}": lambda _: None for name in (*_MOVED, *_GONE)
    }
    wrappers["OptimizationOptions.map_vectorization"] = lambda _: property(_vectorization)
    wrappers["Options._to_proto"] = _with_moved_fields
    return patching.wrapping(table.EARLY_DATA_OPTIONS, wrappers)


def _vectorization(options: Any) -> Any:
    """Its rewrite has gone too, so nothing reads what a script sets here."""
    return types.SimpleNamespace(enabled=None, use_choose_fastest=None)


def _with_moved_fields(stock_to_proto: Any) -> Any:
    def to_proto(options: Any) -> Any:
        proto = stock_to_proto(options)
        given = {
            new: getattr(options.experimental_optimization, old) for old, new in _MOVED.items()
        }
        if any(value is not None for value in given.values()):
            proto.autotune_options.MergeFrom(type(proto.autotune_options)(**given))
        return proto

    return to_proto
