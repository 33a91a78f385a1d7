"""Chooses the output that is scored, and tells from it what kind of task the model has."""

import re
from collections.abc import Sequence

import numpy as np

from estimator_harness.errors import RunError, UsageError, suggest
from estimator_harness.scoring.cells import Column
from estimator_harness.scoring.histogram import Array
from estimator_harness.scoring.metrics import Scored, Task
from estimator_harness.serving.readers.chunk import Chunk
from estimator_harness.serving.rows import Outputs

_PREFERRED = ("probabilities", "scores", "logistic", "probability", "predictions", "outputs")
_PROBABILITY = re.compile("prob|logistic", re.IGNORECASE)
_CLASS_NAMES = ("all_classes", "classes")
# A canned head's outputs that mean a class by its place in the `label_vocabulary`.
_BY_POSITION = ("logistic", "class_ids")
_SUM_TOLERANCE = 0.01


class Head:
    def __init__(self, model: str, outputs: Sequence[str], chosen: str | None) -> None:
        """`model` is what messages call the model."""
        name = chosen or next((n for n in _PREFERRED if n in outputs), None)
        name = name or (outputs[0] if len(outputs) == 1 else None)
        if name is None or name not in outputs:
            problem = (
                f"has no output '{name}'.{suggest(name, outputs)}"
                if name
                else "has several outputs."
            )
            raise UsageError(
                f"{model} {problem} Set --prediction to one of: {', '.join(outputs)}. For a "
                "canned Estimator's other outputs, add --signature=predict."
            )
        self.output, self._model = name, model
        self._is_logit = "logit" in name.lower()
        # A single value is taken for a probability until a row shows that it is none.
        self.task = Task.BINARY
        # The words of the classes, once the outputs have shown them.
        self.classes: list[str] | None = None

    def scored(self, outputs: Outputs, labels: Column, chunk: Chunk) -> Scored:
        values = self._rows(outputs[self.output])
        if "all_classes" in outputs and self.output in _BY_POSITION:
            self.classes = self._class_names(outputs, outputs["all_classes"][0].shape[-1])
        if values.dtype.kind != "f":
            return self._of_class(values, labels)
        values = values.astype(float)
        if not (is_finite := np.isfinite(values).all(1)).all():
            raise RunError(
                str(
                    chunk.error(
                        int(is_finite.argmin()), f": {self._model} predicts NaN or infinity."
                    )
                )
            )
        if self._is_logit:
            values = _softmax(np.pad(values, [(0, 0), (values.shape[1] == 1, 0)]))
        if values.shape[1] == 1:
            return self._of_value(values[:, 0], labels)
        if values.min() < 0 or np.abs(values.sum(1) - 1).max() > _SUM_TOLERANCE:
            raise UsageError(
                f"The {values.shape[1]} values of the output '{self.output}' of {self._model} are "
                "not the probabilities of classes. Choose another with --prediction."
            )
        self.classes = self._class_names(outputs, values.shape[1])
        places = labels.places_among(self.classes)
        if values.shape[1] == 2:
            return Scored.of_values(values[:, 1], places.astype(float))
        self.task = Task.MULTI_CLASS
        return Scored.of_classes(values, places)

    def _rows(self, arrays: list[Array]) -> Array:
        if (
            len({array.shape[1:] for array in arrays}) > 1
            or sum(n > 1 for n in arrays[0].shape[1:]) > 1
        ):
            raise UsageError(
                f"The output '{self.output}' of {self._model} is neither one value nor one list of "
                "classes for each row. Choose another with --prediction."
            )
        values = np.concatenate(arrays)
        return values.reshape(len(values), -1)

    def _of_value(self, values: Array, labels: Column) -> Scored:
        numbers = self._numbers(labels)
        is_binary = np.isin(numbers, (0, 1))
        is_probability = values.min() >= 0 and values.max() <= 1
        if is_probability and _PROBABILITY.search(self.output):
            labels.require(is_binary, "0 or 1")
        if not (is_probability and is_binary.all()):
            self.task = Task.REGRESSION
        return Scored.of_values(values, numbers)

    def _of_class(self, values: Array, labels: Column) -> Scored:
        if values.shape[1] != 1:
            raise UsageError(f"The output '{self.output}' holds no scores. Choose another.")
        self.task = Task.CLASS
        if values.dtype.kind in "biu":
            is_right = values[:, 0] == self._numbers(labels)
        else:
            texts, places = labels.texts()
            own = np.array([text.encode() for text in texts], object)[places]
            labels.require(own != b"", "a class")
            is_right = values[:, 0] == own
        return Scored(*[is_right.astype(float)] * 3)

    def _numbers(self, labels: Column) -> Array:
        return labels.places_among(self.classes).astype(float) if self.classes else labels.numbers()

    def _class_names(self, outputs: Outputs, count: int) -> list[str]:
        """A canned head gives its `label_vocabulary` beside the probabilities."""
        for name in filter(outputs.__contains__, _CLASS_NAMES):
            first = outputs[name][0][0].ravel() if outputs[name][0].ndim > 1 else ()
            if len(first) == count and all(isinstance(word, bytes) for word in first):
                if any((array != first).any() for array in outputs[name]):
                    raise UsageError(
                        f"{self._model} gives its classes in another order for each row. Choose "
                        "another signature with --signature."
                    )
                return [word.decode(errors="backslashreplace") for word in first]
        return [str(number) for number in range(count)]


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)
