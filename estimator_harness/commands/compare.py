"""Compares two trained models, to show that a move has kept the result."""

import contextlib
import dataclasses
import math
from typing import Any

from estimator_harness import logs
from estimator_harness.commands.predict import saved_model_in
from estimator_harness.errors import UsageError
from estimator_harness.loading.importing import gc_frozen
from estimator_harness.serving.readers.files import Input
from estimator_harness.storage import trained_models
from estimator_harness.storage.trained_models import TrainedModel


def compare(old: str, new: str, input_name: str | None, tolerance: float) -> dict[str, Any]:
    """Returns what `--json` prints."""
    if not 0 <= tolerance < math.inf:
        raise UsageError(f"--tolerance must be a number of at least 0, not {tolerance}.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(logs.capture())
        source = input_name and stack.enter_context(contextlib.closing(Input(input_name)))
        folders = [saved_model_in(name, None) for name in (old, new) if source]
        with gc_frozen():
            from estimator_harness.comparing import differences
            from estimator_harness.serving.predict import Predictor
            from estimator_harness.serving.signature import Signature
            from estimator_harness.storage.saved_weights import weights_in

        sides = [stack.enter_context(trained_models.opened(name)) for name in (old, new)]
        variables = differences.of_variables(*(weights_in(side.prefix) for side in sides))
        # An export has no use for the optimizer's variables.
        lacks = [bool(variables.only_new), bool(variables.only_old)]
        is_excused = [a.is_export and not b.is_export for a, b in (sides, sides[::-1])]
        is_incomplete = any(lack > excused for lack, excused in zip(lacks, is_excused, strict=True))
        has_gap = variables.exceed(tolerance)
        result: dict[str, Any] = {
            "equal": bool(variables.compared) and not (has_gap or is_incomplete),
            "tolerance": tolerance,
            "variables": dataclasses.asdict(variables),
            "predictions": None,
            "random": _randomness(sides) if has_gap else [],
        }
        if source:
            loaded = [stack.enter_context(contextlib.closing(Signature(f, None))) for f in folders]
            outputs, rows = differences.of_predictions(
                Predictor(loaded[0]), Predictor(loaded[1]), source
            )
            result["predictions"] = {"rows": rows, **dataclasses.asdict(outputs)}
            is_unequal = outputs.exceed(tolerance) or outputs.only_old or outputs.only_new
            result["equal"] = result["equal"] and not is_unequal
            drawn = {n for side in loaded for n, output in side.outputs.items() if output.is_random}
            unequal = drawn.intersection(found["name"] for found in outputs.differences)
            result["random"] += [f"draws in the output '{name}'" for name in sorted(unequal)]
        return result


def _randomness(sides: list[TrainedModel]) -> list[str]:
    from estimator_harness.comparing import randomness

    found: dict[str, str] = {}
    for graph in filter(None, (side.training_graph() for side in sides)):
        found = randomness.kinds_in(graph) | found
    if any(side.began_from_a_checkpoint for side in sides):
        found.pop(randomness.INITIAL_VALUES, None)
    return [f"{kind} ({name})" for kind, name in found.items()]
