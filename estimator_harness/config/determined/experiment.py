"""Translates a whole experiment file."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from estimator_harness.config.determined import hyperparameters, searcher
from estimator_harness.config.determined.section import Section
from estimator_harness.config.schema import KEYS

_CLUSTER_KEYS = frozenset(
    {
        *("name", "description", "labels", "workspace", "project", "debug", "internal"),
        *("environment", "bind_mounts", "slurm", "pbs", "security", "data_layer", "profiling"),
        *("scheduling_unit", "tensorboard_storage", "perform_initial_validation"),
    }
)
_TUNING_KEYS = frozenset(
    {
        *("average_training_metrics", "grad_updates_size_file", "auto_tune_tensor_fusion"),
        *("tensor_fusion_threshold", "tensor_fusion_cycle_time"),
    }
)
# What `context.get_experiment_config` gives back. The others may hold a cluster's credentials.
_KEPT_KEYS = (
    *("name", "description", "labels", "entrypoint", "searcher", "optimizations", "resources"),
    *("records_per_epoch", "scheduling_unit", "min_validation_period", "min_checkpoint_period"),
)


@dataclasses.dataclass(frozen=True)
class Translation:
    values: dict[str, Any]
    # What the user should be told, once.
    notes: list[str]


def is_experiment(values: Mapping[Any, Any]) -> bool:
    return "searcher" in values or "entrypoint" in values


def translate(values: dict[Any, Any], pinned_batch_size: Any = None) -> Translation:
    """Translates an experiment. `pinned_batch_size` is a global_batch_size from a later source."""
    ignored: list[str] = []
    experiment = Section(values, "", ignored)
    experiment.ignore(_CLUSTER_KEYS)
    config = _optimizations(experiment.section("optimizations"))
    frequency = config["accumulate_steps"]
    chosen = hyperparameters.translate(experiment.take("hyperparameters", {}))
    if not isinstance(chosen, dict):
        raise experiment.refusal("hyperparameters", "must be a mapping")
    if frequency > 1 and "global_batch_size" in chosen:
        chosen["global_batch_size"] = hyperparameters.times(chosen["global_batch_size"], frequency)
    lengths = searcher.Lengths(
        frequency,
        pinned_batch_size or chosen.get("global_batch_size"),
        experiment.number("records_per_epoch", 0, at_least=0),
    )
    config["hyperparameters"] = chosen
    config |= searcher.translate(experiment.section("searcher"), lengths, chosen)
    config |= _periods(experiment, lengths, config["search"].get("min_steps"))
    config |= _placement_and_storage(experiment)
    config["determined"] = {key: values[key] for key in _KEPT_KEYS if values.get(key) is not None}
    experiment.take("entrypoint")
    # `data` and `max_restarts` mean the same to both. Our other keys may stand in the file too.
    for name in KEYS:
        if experiment.has(name):
            own = experiment.take(name)
            if name == "search" and type(own) is dict:
                own = config[name] | own
            config[name] = own
    experiment.finish()
    notes = [f"These keys of Determined's are ignored: {', '.join(ignored)}."] if ignored else []
    if frequency > 1:
        notes.append(
            f"With aggregation_frequency={frequency}, one step is {frequency} of Determined's "
            "batches, and the global step counts steps. Check any schedule that reads it."
        )
    return Translation(config, notes)


def _optimizations(section: Section) -> dict[str, Any]:
    frequency = section.number("aggregation_frequency", 1, at_least=1)
    if not section.choice("average_aggregated_gradients", True, False) and frequency > 1:
        raise section.refusal(
            "average_aggregated_gradients",
            "is false, but gradients are always averaged here. Take it out, and scale the loss",
        )
    if section.take("mixed_precision", "O0") != "O0":
        raise section.refusal("mixed_precision", "is for PyTorch. Set 'precision' in its place")
    compression = section.choice("gradient_compression", False, True)
    section.ignore(_TUNING_KEYS)
    section.finish()
    return {"accumulate_steps": frequency, "gradient_compression": compression}


def _periods(
    experiment: Section, lengths: searcher.Lengths, first_rung: int | None
) -> dict[str, Any]:
    validate_every = lengths.steps(experiment, "min_validation_period")
    if first_rung:  # Determined validates at each rung, whatever the period.
        validate_every = min(validate_every or first_rung, first_rung)
    periods = [lengths.steps(experiment, "min_checkpoint_period")]
    if experiment.choice("checkpoint_policy", "best", "all", "none") == "all":
        periods.append(validate_every)
    return {
        "validate_every": validate_every,
        "checkpoint_every": min(filter(None, periods), default=None),
    }


def _placement_and_storage(experiment: Section) -> dict[str, Any]:
    resources = experiment.section("resources")
    storage = experiment.section("checkpoint_storage")
    reproducibility = experiment.section("reproducibility")
    values = {
        "keep_best": storage.number("save_trial_best", 1, at_least=0),
        # A resume needs one.
        "keep_latest": max(1, storage.number("save_trial_latest", 1, at_least=0)),
    }
    if reproducibility.has("experiment_seed"):
        values["seed"] = reproducibility.number("experiment_seed", at_least=0)
    if resources.has("slots_per_trial"):
        values["workers"] = max(1, resources.number("slots_per_trial", at_least=0))
    resources.ignore()
    storage.ignore()
    reproducibility.finish()
    return values


def entrypoint(values: dict[Any, Any]) -> str | None:
    """The trial that an experiment names, as `module:Class`."""
    experiment = Section(values, "", [])
    given = experiment.take("entrypoint")
    if given is None:
        return None
    text = " ".join(map(str, given)) if isinstance(given, list) else str(given)
    launchers = r"(?:python3? -m determined\.launch\.\w+ (?:--autohorovod )?--trial[ =])?"
    match = re.fullmatch(launchers + r"(\w[\w.]*:\w[\w.]*)", " ".join(text.split()))
    if match is None:
        raise experiment.refusal(
            "entrypoint", f"must name a trial, as in model_def:MyTrial, but is {text!r:.80}"
        )
    return match[1]
