"""Runs each row through a signature alone. This defines a row's result, for any model."""

import numpy as np
import tensorflow as tf

from estimator_harness.errors import UsageError
from estimator_harness.logs import logger
from estimator_harness.serving.layouts.kinds import ROWS, Entries, Shared
from estimator_harness.serving.rows import Array, Outputs, Rows, are_close
from estimator_harness.serving.signature import Signature


class RowByRow:
    """A row gets the first entry of an output that has a batch dimension, and else all of it."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._size = signature.fixed_batch_size
        # The outputs that are known to have no batch dimension.
        self._whole = {name for name in signature.outputs if not self._may_have_rows(name)}
        if signature.changes_state and (self._size or 1) > 1:
            raise UsageError(
                f"The model changes its own state, and takes only batches of {self._size}, so a "
                "row can't be predicted alone. Export it with a batch size of None or 1."
            )
        if signature.changes_state:
            logger.warning(
                "The model changes its own state. It gets the rows one at a time and in order, "
                "so a result may depend on the rows before it."
            )

    def _may_have_rows(self, name: str) -> bool:
        output = self._signature.outputs[name]
        layout = self._signature.analysis.layouts[name]
        if layout == Entries(ROWS):
            return True
        if isinstance(layout, Entries) and layout.axis.per_row is None:  # A list for each row.
            return False
        if self._size != 1 and layout == Shared():
            return False
        return output.reads_input and output.fixed_length in (None, self._size)

    def predict(self, rows: Rows) -> Outputs:
        results = [self._signature(rows.part(index, index + 1)) for index in range(len(rows))]
        doubled = self._run_doubled(rows)
        outputs = {}
        for name in self._signature.outputs:
            arrays = [result[name] for result in results]
            if name not in self._whole and not self._has_rows(name, arrays, doubled.get(name)):
                self._whole.add(name)
            entries = [array[None] if name in self._whole else array[:1] for array in arrays]
            are_alike = len({entry.shape for entry in entries}) == 1
            outputs[name] = [np.concatenate(entries)] if are_alike else entries
        return outputs

    def _run_doubled(self, rows: Rows) -> dict[str, Array]:
        """The outputs for two copies of a row. Empty if the model can't be given such a batch."""
        if self._size or self._signature.changes_state:
            return {}
        try:
            return self._signature(rows.take([0, 0]))
        except tf.errors.InvalidArgumentError:
            return {}

    def _has_rows(self, name: str, arrays: list[Array], doubled: Array | None) -> bool:
        if any(array.shape[:1] != (self._size or 1,) for array in arrays):
            return False
        if doubled is not None:
            return doubled.shape[:1] == (2,)
        if (self._size or 1) == 1 or self._signature.outputs[name].is_random:
            return True
        # Copies of the row fill the batch, so entries for rows would all be the same.
        return all(
            are_close(array, np.broadcast_to(array[:1], array.shape), array) for array in arrays
        )
