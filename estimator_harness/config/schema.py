"""The config's keys, their defaults and what each accepts."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from estimator_harness.config import ranges
from estimator_harness.errors import UsageError, suggest

MAX_SEED = 2**32 - 1
MAX_COUNT = 2**53
MAX_WORKERS = 4096
MAX_TRIALS = 10_000


class _Expected(Exception):
    """Carries what a key accepts to the place that knows the key's name."""


def _key(default: Any, parse: Callable[[Any], Any], *, fixed: bool = False) -> Any:
    """Declares a key. A `fixed` one shapes the result, and can't change once a run has begun."""
    metadata = {"parse": parse, "fixed": fixed, "optional": default is None}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _integer(low: int, high: int = MAX_COUNT) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if _is_number(value) and low <= value <= high and value == int(value):
            return int(value)
        too_high = _is_number(value) and value > high
        bounds = f"from {low} to {high}" if too_high else f"of at least {low}"
        raise _Expected(f"a whole number {bounds}")

    return parse


def _seconds(value: Any) -> float:
    if _is_number(value) and 0 < value < MAX_COUNT:
        return value
    raise _Expected("a number of seconds above 0")


def _non_negative(value: Any) -> float:
    if _is_number(value) and 0 <= value < math.inf:
        return value
    raise _Expected("a number of at least 0")


def _loss_scale(value: Any) -> str | float:
    if value == "dynamic" or (_is_number(value) and 0 < value < math.inf):
        return value
    raise _Expected("'dynamic' or a number above 0")


def _step_range(value: Any) -> list[int]:
    with contextlib.suppress(_Expected, TypeError, ValueError):
        first, last = map(_integer(1), value)
        if first <= last:
            return [first, last]
    raise _Expected("a first and a last step, such as [100, 110]")


def _boolean(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise _Expected("true or false")


def _text(value: Any) -> str:
    if isinstance(value, str) and value:
        return value
    raise _Expected("some text")


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value in choices:
            return value
        raise _Expected(f"one of {', '.join(choices)}")

    return parse


def _mapping(value: Any) -> dict[Any, Any]:
    if value is None or isinstance(value, dict):
        return value or {}
    raise _Expected("a mapping of names to values")


def _hosts(value: Any) -> str:
    entries = value.split(",") if isinstance(value, str) else value
    if isinstance(entries, list) and entries:
        entries = [str(entry).strip() for entry in entries]
        if all(re.fullmatch(r"\w[\w.-]*(:[1-9]\d{0,3})?", entry, re.ASCII) for entry in entries):
            return ",".join(entry if ":" in entry else f"{entry}:1" for entry in entries)
    raise _Expected("hosts with their numbers of workers, such as 'node1:2,node2:2'")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlyStopping:
    patience: int | None = _key(None, _integer(1))
    min_delta: float = _key(0, _non_negative)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    method: str = _key("asha", _one_of("grid", "random", "tpe", "asha"))
    max_trials: int = _key(16, _integer(1, MAX_TRIALS))
    parallel: int = _key(1, _integer(1, MAX_WORKERS))
    reduction_factor: int = _key(3, _integer(2))
    min_steps: int | None = _key(None, _integer(1))


SECTIONS = {"early_stopping": EarlyStopping, "search": Search}


def _section(name: str) -> Any:
    cls = SECTIONS[name]
    return _key(cls, lambda value: _build(cls, _mapping(value), f"{name}."))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A resolved config. docs/config.md describes each key."""

    hyperparameters: dict[Any, Any] = _key(dict, _mapping, fixed=True)
    data: dict[Any, Any] = _key(dict, _mapping, fixed=True)
    seed: int = _key(0, _integer(0, MAX_SEED), fixed=True)
    deterministic: bool = _key(True, _boolean, fixed=True)
    max_steps: int | None = _key(None, _integer(1))
    validate_every: int | None = _key(None, _integer(1))
    validation_steps: int | None = _key(None, _integer(1))
    input_resume: str = _key("auto", _one_of("auto", "state", "replay"))
    checkpoint_every: int | None = _key(None, _integer(1))
    checkpoint_every_secs: float | None = dataclasses.field(
        default=600, metadata={"parse": _seconds, "fixed": False, "optional": True}
    )
    metric: str = _key("loss", _text, fixed=True)
    mode: str = _key("min", _one_of("min", "max"), fixed=True)
    keep_latest: int = _key(2, _integer(1))
    keep_best: int = _key(1, _integer(0))
    early_stopping: EarlyStopping = _section("early_stopping")
    warm_start: str | None = _key(None, _text)
    workers: int = _key(1, _integer(1, MAX_WORKERS))
    hosts: str | None = _key(None, _hosts)
    max_restarts: int = _key(3, _integer(0))
    worker_timeout_secs: float = _key(600, _seconds)
    accumulate_steps: int = _key(1, _integer(1))
    gradient_compression: bool = _key(False, _boolean, fixed=True)
    precision: str = _key("float32", _one_of("float32", "float16", "bfloat16"), fixed=True)
    loss_scale: str | float = _key("dynamic", _loss_scale, fixed=True)
    graph_rewrite: bool = _key(False, _boolean, fixed=True)
    threads: int | None = _key(None, _integer(1, MAX_WORKERS), fixed=True)
    profile_steps: list[int] | None = _key(None, _step_range)
    search: Search = _section("search")
    # Last, so that a recorded config that is cut short lacks it.
    determined: dict[Any, Any] = _key(dict, _mapping)

    def __post_init__(self) -> None:
        if self.early_stopping.patience and not self.validate_every:
            raise UsageError(
                "Config key 'early_stopping.patience' counts validations, but only the last step "
                "would be validated. Set 'validate_every' too."
            )
        if self.graph_rewrite and self.precision != "float32":
            raise UsageError(
                f"Config key 'graph_rewrite' needs a float32 model, but 'precision' is "
                f"{self.precision}. Choose one of the two."
            )
        if self.hosts and self.workers > host_slots(self.hosts):
            raise UsageError(
                f"Config key 'workers' is {self.workers}, but 'hosts' has room for only "
                f"{host_slots(self.hosts)}. Give each host its number of workers, as in 'node1:2'."
            )
        size = self.hyperparameters.get("global_batch_size")
        if "global_batch_size" in self.hyperparameters and not ranges.is_range(size):
            self.per_slot_batch_size()

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Config":
        if values.get("hosts") and "workers" not in values:
            hosts = _build(cls, {"hosts": values["hosts"]}).hosts
            values = {**values, "workers": host_slots(hosts)}
        return _build(cls, values)

    def to_mapping(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def fixed_values(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {each.name: getattr(self, each.name) for each in fields if each.metadata["fixed"]}

    @property
    def best_end(self) -> str:
        return "lowest" if self.mode == "min" else "highest"

    def global_batch_size(self) -> int:
        if "global_batch_size" not in self.hyperparameters:
            raise UsageError(
                "The model asks for its batch size, but the config has none. "
                "Set 'hyperparameters.global_batch_size'."
            )
        value = self.hyperparameters["global_batch_size"]
        return _parse("hyperparameters.global_batch_size", _integer(1), value)

    def per_slot_batch_size(self) -> int:
        size, shares = self.global_batch_size(), self.workers * self.accumulate_steps
        if size % shares:
            raise UsageError(
                f"hyperparameters.global_batch_size is {size}, which does not divide by "
                f"{shares} (workers={self.workers} x accumulate_steps={self.accumulate_steps}). "
                f"Use a multiple of {shares}, such as {size - size % shares + shares}."
            )
        return size // shares


def host_slots(hosts: str) -> int:
    return sum(int(entry.partition(":")[2]) for entry in hosts.split(","))


def _build(cls: type, values: Mapping[Any, Any], prefix: str = "") -> Any:
    fields = {field.name: field.metadata for field in dataclasses.fields(cls)}
    parsed = {}
    for name, value in values.items():
        if name not in fields:
            raise UsageError(f"Unknown config key '{prefix}{name}'.{_hint(f'{prefix}{name}')}")
        unset = value is None and fields[name]["optional"]
        parsed[name] = None if unset else _parse(prefix + name, fields[name]["parse"], value)
    return cls(**parsed)


def _parse(key: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return parse(value)
    except _Expected as expected:
        shown = "empty" if value is None else f"{value!r:.80}"
        raise UsageError(f"Config key '{key}' must be {expected}, but is {shown}.") from None


def _hint(key: str) -> str:
    known = [field.name for field in dataclasses.fields(Config)]
    known += [f"{name}.{f.name}" for name, cls in SECTIONS.items() for f in dataclasses.fields(cls)]
    if key in known:
        return " Write it nested, with one key a line."
    nested = [name for name in known if name.endswith(f".{key}")]
    return (
        f" Did you mean '{nested[0]}'?" if nested else suggest(key, known)
    ) or f" A value for the model goes under 'hyperparameters' or 'data': hyperparameters.{key}"
