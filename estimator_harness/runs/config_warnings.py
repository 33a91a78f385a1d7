"""Settings that are valid, but that are seldom what was meant."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.errors import suggest
from estimator_harness.loading.model_source import ModelSource

# By the last word of a metric's name, such as `val_accuracy` or `precision@5`.
_USUAL_MODES = {
    **dict.fromkeys(("acc", "accuracy", "auc", "f1", "precision", "recall"), "max"),
    **dict.fromkeys(("error", "loss", "mae", "mse", "perplexity", "rmse"), "min"),
}


def about(config: Config, model: ModelSource, own_config: Mapping[Any, Any]) -> Iterator[str]:
    """`own_config` is the model's default config."""
    words = re.findall(r"[a-z][a-z0-9]*", config.metric.lower())
    usual = _USUAL_MODES.get(words[-1]) if words else None
    if usual not in (None, config.mode):
        yield (
            f"With mode={config.mode}, the {config.best_end} {config.metric} counts as the best. "
            f"If that is not meant, set mode={usual}."
        )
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
