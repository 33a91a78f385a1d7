"""Whether a metric is better low or high, as far as its name tells."""

import re

from estimator_harness.errors import UsageError

_HIGH = (
    *("acc", "accuracy", "auc", "auroc", "auprc", "f1", "precision", "recall", "sensitivity"),
    *("specificity", "iou", "miou", "bleu", "rouge", "ndcg", "mrr", "r2", "psnr", "ssim"),
)
_LOW = (
    *("loss", "logloss", "error", "mae", "mape", "mse", "msle", "rmse", "perplexity"),
    *("crossentropy", "nll", "wer"),
)
_MODES = dict.fromkeys(_HIGH, "max") | dict.fromkeys(_LOW, "min")
# Words that may follow the deciding one, as in `f1_score` or `accuracy_top_5`.
_SUFFIXES = ("score", "rate", "top", "k")
_REVERSING = {"neg", "negative", "negated", "minus", "inv", "inverse", "delta"}


def infer_mode(metric: str) -> str | None:
    """Returns the mode that the name's last word implies, before any `@`, `at` or `per`."""
    name = re.split(r"@|[_ ](?:at|per)[_ ]", metric.lower())[0]
    words = [word for word in re.findall(r"[a-z][a-z0-9]*", name) if word not in _SUFFIXES]
    return _MODES.get(words[-1]) if words and _REVERSING.isdisjoint(words) else None


def required(metric: str) -> str:
    """Returns the mode that the name implies, or raises. It is for a config that gives none."""
    if mode := infer_mode(metric):
        return mode
    raise UsageError(
        f"Config key 'metric' is '{metric}', and that name does not tell whether its lowest or its "
        "highest value is the best. Set 'mode' to min or max, or correct the name."
    )
