"""Runs rows through a signature, so that each gets the outputs that it would get alone.

Rows share a batch only if the graph's layouts show that this changes nothing.
"""

import numpy as np

from estimator_harness.logs import logger
from estimator_harness.serving.layouts.kinds import Shared, Squeezed
from estimator_harness.serving.row_by_row import RowByRow
from estimator_harness.serving.rows import Array, Outputs, Rows, are_close
from estimator_harness.serving.signature import Signature

BATCH_ROWS = 512
# Rows are sorted into batches, and checked, this many batches at a time.
BATCHES_AT_ONCE = 16
# Keeps memory flat when outputs are wide.
_OUTPUT_BYTES = 2**24


class Batcher:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._size = signature.fixed_batch_size or BATCH_ROWS
        self._row_by_row = RowByRow(signature)
        self._may_batch = signature.fixed_batch_size != 1 and not signature.changes_state
        # The most rows that `predict` should be given next.
        self.rows_at_once = max(self._size, BATCH_ROWS)
        obstacle = signature.analysis.obstacle
        if self._may_batch and obstacle:
            self._stop_batching(
                f"The op '{obstacle.op_name}' ({obstacle.op_type}) may make a row's result depend "
                "on its batch"
            )

    def predict(self, rows: Rows) -> Outputs:
        if self._may_batch:
            batches = self._batches(rows)
            results = [self._run(rows.take(batch)) for batch in batches]
            if all(
                self._is_as_alone(rows, batches[index], results[index])
                for index in {0, len(batches) - 1}
            ):
                self._fit_to_memory(len(rows), results)
                by_name = {name: [result[name] for result in results] for name in results[0]}
                return {name: _in_order(batches, arrays) for name, arrays in by_name.items()}
            self._stop_batching("A row got another result in its batch than alone")
        return self._row_by_row.predict(rows)

    def _stop_batching(self, cause: str) -> None:
        logger.warning("%s, so each row is predicted alone, which is slower.", cause)
        self._may_batch = False

    def _batches(self, rows: Rows) -> list[Array]:
        """The numbers of the rows in each batch."""
        groups = self._signature.batch_groups(rows)
        order = np.argsort(groups, kind="stable")
        alike = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
        return [
            group[start : start + self._size]
            for group in alike
            for start in range(0, len(group), self._size)
        ]

    def _run(self, batch: Rows) -> dict[str, Array]:
        """The outputs of one batch, each with an entry for each row."""
        count = len(batch)
        outputs = {}
        for name, array in self._signature(batch).items():
            layout = self._signature.analysis.layouts[name]
            is_single = (self._signature.fixed_batch_size or count) == 1
            if layout == Shared() or (layout == Squeezed() and is_single):
                outputs[name] = np.broadcast_to(array, (count, *array.shape))
            else:
                outputs[name] = array[:count]
        return outputs

    def _is_as_alone(self, rows: Rows, batch: Array, outputs: dict[str, Array]) -> bool:
        """Checks a batch's last row against that row alone.

        This is only a spot check. It is the layout rules that make batching safe.
        """
        if any(len(array) != len(batch) for array in outputs.values()):
            return False
        alone = self._run(rows.take(batch[-1:]))
        return all(are_close(array[-1:], alone[name], array) for name, array in outputs.items())

    def _fit_to_memory(self, count: int, results: list[dict[str, Array]]) -> None:
        row_bytes = sum(array.nbytes for result in results for array in result.values()) // count
        fitting = min(_OUTPUT_BYTES // (row_bytes + 1), BATCH_ROWS * BATCHES_AT_ONCE)
        self.rows_at_once = self._size * max(1, fitting // self._size)


def _in_order(batches: list[Array], arrays: list[Array]) -> list[Array]:
    """Puts the batches' entries back in the order of the rows."""
    places = np.argsort(np.concatenate(batches), kind="stable")
    if len({array.shape[1:] for array in arrays}) == 1:
        return [np.concatenate(arrays)[places]]
    entries = [array[index : index + 1] for array in arrays for index in range(len(array))]
    return [entries[place] for place in places]
