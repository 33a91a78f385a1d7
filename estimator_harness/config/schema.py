"""The config's keys, their defaults and what each accepts. docs/config.md describes them."""

import dataclasses
import enum
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from estimator_harness.config import modes, ranges, seeds
from estimator_harness.errors import UsageError, suggest

MAX_COUNT = 2**53
MAX_WORKERS = 4096
MAX_TRIALS = 10_000
# The keys that each give a run's length.
LENGTHS = ("max_steps", "steps", "epochs")


class Trait(enum.Flag):
    """What holds for a key. Each field of `Config` lists its own."""

    NONE = 0
    # It shapes the result, and can't change once a run has begun.
    FIXED = enum.auto()
    # A run may change it, but that would make a search's trials unfair to each other.
    FIXED_IN_A_SEARCH = enum.auto()
    # It can be `auto`, which leaves it to the Estimator's own settings.
    AUTO = enum.auto()
    # It applies to a managed script. The script's own code and flags decide the others.
    SCRIPTS = enum.auto()
    # It suits a host, so the tasks of a job need not agree on it.
    PER_HOST = enum.auto()


_FIXED, _FIXED_IN_A_SEARCH, _AUTO = Trait.FIXED, Trait.FIXED_IN_A_SEARCH, Trait.AUTO
_SCRIPTS, _PER_HOST = Trait.SCRIPTS, Trait.PER_HOST


def _key(default: Any, traits: Trait, **options: Any) -> Any:
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata={"traits": traits})
    return dataclasses.field(default=default, metadata={"traits": traits}, **options)


def _expecting(description: str, alternative: str = "") -> pydantic.WrapValidator:
    """Puts what a key accepts in place of pydantic's messages, of which a union has several."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError as error:
            limit = error.errors()[0].get("ctx", {}).get("le")
            at_most = f" and at most {limit}" if limit else ""
            raise ValueError(f"{description}{at_most}{alternative}") from None

    return pydantic.WrapValidator(validate)


def _whole(low: int, high: int = MAX_COUNT, word: str = "") -> pydantic.GetPydanticSchema:
    """Takes `1e3` too, but no boolean and no text. `word` is one that the key takes besides."""
    alternative = f", or '{word}'" if word else ""
    checked = Annotated[
        int,
        Field(strict=True, ge=low, le=high),
        BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n),
        _expecting(f"a whole number of at least {low}", alternative),
    ]
    return pydantic.GetPydanticSchema(lambda _, handler: handler.generate_schema(checked))


def _in_order(steps: list[int]) -> list[int]:
    first, last = steps
    if first > last:
        raise ValueError
    return steps


def _with_slots(hosts: Any) -> str:
    if not isinstance(hosts, str | list):
        raise ValueError
    entries = [
        str(entry).strip() for entry in (hosts.split(",") if isinstance(hosts, str) else hosts)
    ]
    pattern = r"\w[\w.-]*(:[1-9]\d{0,3})?"
    if not entries or not all(re.fullmatch(pattern, entry, re.ASCII) for entry in entries):
        raise ValueError
    return ",".join(entry if ":" in entry else f"{entry}:1" for entry in entries)


_EMPTY_IF_NULL = BeforeValidator(lambda value: {} if value is None else value)

_Number = pydantic.StrictInt | Annotated[pydantic.StrictFloat, Field(allow_inf_nan=False)]
_Seconds = Annotated[_Number, Field(gt=0, lt=MAX_COUNT), _expecting("a number of seconds above 0")]
_Hours = Annotated[_Number, Field(gt=0, lt=MAX_COUNT), _expecting("a number of hours above 0")]
_Margin = Annotated[_Number, Field(ge=0), _expecting("a number of at least 0")]
_LossScale = Annotated[
    Literal["dynamic"] | Annotated[_Number, Field(gt=0)],
    _expecting("'dynamic' or a number above 0"),
]
_Count = Annotated[int, _whole(1)]
_Boolean = Annotated[pydantic.StrictBool, _expecting("true or false")]
_Text = Annotated[pydantic.StrictStr, Field(min_length=1), _expecting("some text")]
_Mapping = Annotated[dict[Any, Any], _EMPTY_IF_NULL, _expecting("a mapping of names to values")]
_Steps = Annotated[
    list[_Count],
    AfterValidator(_in_order),
    _expecting("a first and a last step, such as [100, 110]"),
]
_Hosts = Annotated[
    str,
    BeforeValidator(_with_slots),
    _expecting("hosts with their numbers of workers, such as 'node1:2,node2:2'"),
]
_NO_OTHER_KEYS = pydantic.ConfigDict(extra="forbid")


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_NO_OTHER_KEYS)
class EarlyStopping:
    patience: _Count | None = None
    min_delta: _Margin = 0


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_NO_OTHER_KEYS)
class Search:
    method: Literal["grid", "random", "tpe", "asha"] = "asha"
    max_trials: Annotated[int, _whole(1, MAX_TRIALS)] = 16
    parallel: Annotated[int, _whole(1, MAX_WORKERS)] = 1
    reduction_factor: Annotated[int, _whole(2)] = 3
    min_steps: _Count | None = None


SECTIONS = {"early_stopping": EarlyStopping, "search": Search}


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_NO_OTHER_KEYS)
class Config:
    hyperparameters: _Mapping = _key({}, _FIXED)
    data: _Mapping = _key({}, _FIXED)
    # A request draws one if the user has given none.
    seed: Annotated[int, _whole(0, seeds.MAX_DRAWN_SEED)] = _key(0, _FIXED | _SCRIPTS, repr=False)
    deterministic: _Boolean = _key(True, _FIXED | _SCRIPTS)
    max_steps: _Count | None = _key(None, _FIXED_IN_A_SEARCH)
    steps: _Count | None = _key(None, _FIXED_IN_A_SEARCH)
    epochs: _Count | None = _key(None, _FIXED)
    validate_every: _Count | None = _key(None, _FIXED_IN_A_SEARCH | _AUTO)
    validation_steps: _Count | None = _key(None, _FIXED_IN_A_SEARCH)
    input_resume: Literal["auto", "state", "replay"] = _key("auto", _SCRIPTS)
    checkpoint_every: _Count | None = _key(None, _AUTO | _SCRIPTS)
    checkpoint_every_secs: _Seconds | None = _key(600, _AUTO | _SCRIPTS)
    async_checkpoints: _Boolean = _key(True, _SCRIPTS)
    metric: _Text = _key("loss", _FIXED | _SCRIPTS)
    mode: Literal["min", "max"] = _key("min", _FIXED | _SCRIPTS)
    # None keeps all.
    keep_latest: _Count | None = _key(2, _AUTO | _SCRIPTS)
    keep_every_hours: _Hours | None = _key(None, _AUTO)
    keep_best: Annotated[int, _whole(0)] = 1
    early_stopping: Annotated[EarlyStopping, _EMPTY_IF_NULL] = EarlyStopping()
    warm_start: _Text | None = _key(None, _FIXED_IN_A_SEARCH)
    continue_from: _Text | None = _key(None, _FIXED_IN_A_SEARCH)
    # `auto` has become a number by the time that a config is made.
    workers: Annotated[int, _whole(1, MAX_WORKERS, "auto")] = _key(1, _FIXED_IN_A_SEARCH | _SCRIPTS)
    engine: Literal["auto", "local", "mpi", "horovod"] = _key("auto", _SCRIPTS)
    hosts: _Hosts | None = _key(None, _SCRIPTS)
    auto_wrap: _Boolean = _key(False, _FIXED | _SCRIPTS)
    max_restarts: Annotated[int, _whole(0)] = _key(3, _SCRIPTS | _PER_HOST)
    worker_timeout_secs: _Seconds = _key(600, _SCRIPTS | _PER_HOST)
    accumulate_steps: _Count = _key(1, _FIXED_IN_A_SEARCH)
    gradient_compression: _Boolean = _key(False, _FIXED | _SCRIPTS)
    precision: Literal["float32", "float16", "bfloat16"] = _key("float32", _FIXED)
    loss_scale: _LossScale = _key("dynamic", _FIXED)
    graph_rewrite: _Boolean = _key(False, _FIXED)
    fast_columns: _Boolean = _key(True, _SCRIPTS)
    native_kernels: _Boolean = _key(True, _SCRIPTS)
    threads: Annotated[int, _whole(1, MAX_WORKERS)] | None = _key(
        None, _FIXED | _SCRIPTS | _PER_HOST
    )
    profile_steps: _Steps | None = _key(None, _SCRIPTS)
    search: Annotated[Search, _EMPTY_IF_NULL] = Search()
    # Not a key: the names of the keys that are `auto`, and so far have the defaults above.
    auto_keys: frozenset[str] = frozenset()
    # Last, so that a recorded config that is cut short lacks it.
    determined: _Mapping = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.early_stopping.patience and not self.validate_every:
            raise UsageError(
                "Config key 'early_stopping.patience' counts validations, but only the last step "
                "would be validated. Set 'validate_every' too."
            )
        if len(lengths := [key for key in LENGTHS if getattr(self, key)]) > 1:
            raise UsageError(
                f"Config keys '{lengths[0]}' and '{lengths[1]}' are both set, and each is the "
                "run's length. Choose one."
            )
        if self.warm_start and self.continue_from:
            raise UsageError(
                "Config keys 'warm_start' and 'continue_from' are both set. Choose one: the first "
                "starts at step 0 with the weights that match, and the second goes on with all."
            )
        if re.match(r"\w+://[^/]*:[^/]*@", self.warm_start or self.continue_from or ""):
            raise UsageError(
                "The URL in 'warm_start' or 'continue_from' has credentials in it, which the run "
                "would record. Set them in the environment."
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
            hosts = _validated(cls, {"hosts": values["hosts"]}).hosts
            values = {**values, "workers": host_slots(hosts)}
        if "auto_keys" in values:
            raise UsageError("Unknown config key 'auto_keys'.")
        config = _validated(cls, _with_auto_keys(values, frozenset()))
        return config if "mode" in values else config.replace(mode=modes.required(config.metric))

    def replace(self, **changes: Any) -> "Config":
        kept = {key: value for key, value in vars(self).items() if key not in changes}
        return _validated(Config, kept | _with_auto_keys(changes, self.auto_keys))

    def with_auto_values(self, **values: Any) -> "Config":
        """Sets those of the keys that are `auto`."""
        return self.replace(**{key: values[key] for key in self.auto_keys & values.keys()})

    def to_mapping(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        auto_keys = values.pop("auto_keys")
        return values | dict.fromkeys(auto_keys, "auto")

    def to_public_mapping(self) -> dict[str, Any]:
        """For anything that other people may read, which must not have a drawn seed."""
        return {**self.to_mapping(), "seed": None if seeds.is_drawn(self.seed) else self.seed}

    def fixed_values(self) -> dict[str, Any]:
        """The values to compare with another config's, in a form that may be shown."""
        values = {key: getattr(self, key) for key in keys_with(Trait.FIXED)}
        return values | {"seed": seeds.shown(self.seed)}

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
        return _validated(_Count, value, "hyperparameters", "global_batch_size")

    def per_slot_batch_size(self) -> int:
        """What one worker's input gives. With `auto_wrap`, it then takes a slice of that."""
        readers = 1 if self.auto_wrap else self.workers
        size, shares = self.global_batch_size(), readers * self.accumulate_steps
        if size % shares:
            raise UsageError(
                f"hyperparameters.global_batch_size is {size}, which does not divide by "
                f"{shares} (workers={readers} x accumulate_steps={self.accumulate_steps}). "
                f"Use a multiple of {shares}, such as {size - size % shares + shares}."
            )
        return size // shares


KEYS = tuple(field.name for field in dataclasses.fields(Config) if field.name != "auto_keys")


def keys_with(trait: Trait) -> list[str]:
    fields = dataclasses.fields(Config)
    return [field.name for field in fields if trait in field.metadata.get("traits", Trait.NONE)]


def _with_auto_keys(values: Mapping[str, Any], earlier: frozenset[str]) -> dict[str, Any]:
    """Turns keys into the fields of a Config."""
    auto_keys = {key for key in keys_with(Trait.AUTO) if values.get(key) == "auto"}
    fields = {key: value for key, value in values.items() if key not in auto_keys}
    return {**fields, "auto_keys": earlier.difference(values) | auto_keys}


def host_slots(hosts: str) -> int:
    return sum(int(entry.partition(":")[2]) for entry in hosts.split(","))


def _validated(kind: Any, value: Any, *place: str) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as errors:
        raise _refusal(errors.errors()[0], place) from None


def _refusal(error: Mapping[str, Any], place: tuple[str, ...]) -> UsageError:
    key, context = ".".join(map(str, (*place, *error["loc"]))), error.get("ctx", {})
    if isinstance(context.get("error"), UsageError):
        return context["error"]
    if error["type"] in ("unexpected_keyword_argument", "invalid_key"):
        return UsageError(f"Unknown config key '{key}'.{_hint(key)}")
    if error["type"] == "literal_error":
        expected = "one of " + ", ".join(re.findall(r"'(\w+)'", context["expected"]))
    else:
        expected = context.get("error", "a mapping of names to values")
    shown = "empty" if error["input"] is None else f"{error['input']!r:.80}"
    return UsageError(f"Config key '{key}' must be {expected}, but is {shown}.")


def _hint(key: str) -> str:
    known = list(KEYS)
    known += [f"{name}.{f.name}" for name, cls in SECTIONS.items() for f in dataclasses.fields(cls)]
    if key in known:
        return " Write it nested, with one key a line."
    nested = [name for name in known if name.endswith(f".{key}")]
    return (
        f" Did you mean '{nested[0]}'?" if nested else suggest(key, known)
    ) or f" A value for the model goes under 'hyperparameters' or 'data': hyperparameters.{key}"
