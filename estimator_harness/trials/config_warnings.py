"""Settings that are valid, but that are seldom what was meant."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from estimator_harness.config import modes
from estimator_harness.config.schema import Config
from estimator_harness.errors import suggest
from estimator_harness.loading.model_source import ModelSource


def about_mode(config: Config) -> Iterator[str]:
    inferred = modes.infer_mode(config.metric)
    if inferred not in (None, config.mode):
        yield (
            f"With mode={config.mode}, the {config.best_end} {config.metric} counts as the best. "
            f"If that is not meant, set mode={inferred}."
        )


def about(config: Config, model: ModelSource, own_config: Mapping[Any, Any]) -> Iterator[str]:
    """`own_config` is the model's default config."""
    yield from about_mode(config)
    defaults = own_config.get("hyperparameters")
    if isinstance(defaults, dict):  # With none, a misspelt name leaves the right one missing.
        added = config.hyperparameters.keys() - {*defaults, "global_batch_size"}
        for name in sorted(map(str, added)):
            if not _mentions(model, name):
                yield (
                    f"Neither the model's file nor its own config has the hyperparameter '{name}', "
                    f"so it may have no effect.{suggest(name, map(str, defaults))}"
                )
    if not (config.hyperparameters or config.determined) and (file := model.beside("const.yaml")):
        yield f"{file} is not read. If it is an experiment of Determined's, give it as the MODEL."


def _mentions(model: ModelSource, name: str) -> bool:
    with contextlib.suppress(OSError):
        if model.file is not None:
            code = model.file.read_text("utf-8", "replace")
            return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code))
    return True
