"""Determined's hyperparameters: constants, and ranges in its own spelling."""

from typing import Any

from estimator_harness.config import ranges
from estimator_harness.config.determined.section import Section
from estimator_harness.errors import UsageError

_TYPES = {"int": ranges.INT, "double": ranges.FLOAT, "log": ranges.LOG}


def translate(value: Any, name: str = "hyperparameters") -> Any:
    if not isinstance(value, dict):
        return value
    if name == "hyperparameters" or value.get("type") is None:
        return {key: translate(item, f"{name}.{key}") for key, item in value.items()}
    fields = Section(value, name, [])
    kind = fields.choice("type", *_TYPES, "categorical", "const")
    if kind == "const":
        if "val" not in value:
            raise fields.refusal("val", "is missing")
        result = fields.take("val")
    elif kind == "categorical":
        result = {"type": ranges.CATEGORICAL, "values": fields.take("vals")}
    else:
        low, high = fields.number("minval"), fields.number("maxval")
        if kind == "log":
            low, high = _powers(fields, low, high)
        result = {"type": _TYPES[kind], "min": low, "max": high}
        if fields.has("count"):
            result["count"] = fields.number("count", at_least=1)
    fields.finish()
    return result


def _powers(fields: Section, *exponents: float) -> list[float]:
    base = fields.number("base", 10)
    if base <= 0:
        raise fields.refusal("base", "must be above 0")
    try:
        return sorted(float(base) ** exponent for exponent in exponents)
    except OverflowError:
        raise fields.refusal("maxval", "is an exponent, and too large for one") from None


def times(batch_size: Any, frequency: int) -> Any:
    """A `global_batch_size`, or a range of them, counted after aggregation."""
    if type(batch_size) in (int, float):
        return batch_size * frequency
    if not ranges.is_range(batch_size):
        return batch_size  # The config's own check will refuse it.
    (sizes,) = ranges.find({"global_batch_size": batch_size})
    if sizes.type not in (ranges.INT, ranges.CATEGORICAL):
        raise UsageError("Determined's global_batch_size must be an int or a categorical range.")
    values = [times(size, frequency) for size in sizes.points(ranges.grid_size([sizes]))]
    return {"type": ranges.CATEGORICAL, "values": values}
