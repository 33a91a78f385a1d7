"""Scores a SavedModel on labelled files, which is what `evaluate --input` does."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimator_harness import logs
from estimator_harness.commands.predict import check_is_no_input, column_names, saved_model_in
from estimator_harness.loading.importing import gc_frozen
from estimator_harness.scoring.conditions import Condition
from estimator_harness.serving.readers.files import Input
from estimator_harness.storage import outputs


def score(
    model: str,
    input_name: str,
    *,
    label: str,
    prediction: str | None,
    weight: str | None,
    slice_by: Sequence[str],
    baseline: str | None,
    require: Sequence[str],
    export: str | None,
    signature: str | None,
    page: Path | None,
) -> dict[str, Any]:
    """Returns what `--json` prints."""
    conditions = [Condition.parse(text, has_baseline=bool(baseline)) for text in require]
    names = [model, *filter(None, [baseline])]
    folders = [
        saved_model_in(model, export),
        *(saved_model_in(n, export, may_ignore_name=True) for n in names[1:]),
    ]
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(contextlib.closing(Input(input_name)))
        check_is_no_input(page, source.paths)
        file = page and stack.enter_context(outputs.text_file(outputs.report_path(model, page)))
        stack.enter_context(logs.capture())

        with gc_frozen():
            from estimator_harness.scoring import evaluation
            from estimator_harness.scoring.head import Head
            from estimator_harness.serving.predict import Predictor
            from estimator_harness.serving.signature import Signature

        models = []
        for name, folder in zip(names, folders, strict=True):
            loaded = stack.enter_context(contextlib.closing(Signature(folder, signature)))
            head = Head(name, loaded.output_names, prediction)
            models.append(evaluation.Scores(Predictor(loaded), head))
        columns = evaluation.Columns(label=label, weight=weight, slices=column_names(slice_by))
        evaluation.Evaluation(models, columns).run(source)
        result = evaluation.result(models[0], models[1] if baseline else None, conditions)
        if file:
            from estimator_harness.report import scores  # Matplotlib takes a moment.

            curves = [scored.curve for scored in models]
            file.write(scores.page(result, names, input_name, curves, [c.text for c in conditions]))
        return result
