"""Converts a chunk's column to the values that a signature takes.

Arrow converts a plain column at once. Any other is read cell by cell, which defines the meaning
and finds the line of a bad one.
"""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator_harness.serving import binary, formats
from estimator_harness.serving.cells import BadCell, Column
from estimator_harness.serving.readers import names
from estimator_harness.serving.readers.chunk import Cells, Chunk
from estimator_harness.serving.rows import Array, Values

# Arrow would also take hexadecimal numbers.
_DECIMAL = r"^[-+0-9.eE]+$"
_LISTS = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray


class _NotPlain(Exception):
    pass


def read(column: Column, chunk: Chunk) -> Values:
    cells = chunk.cells(column.name)
    if cells is None and column.is_required:
        raise chunk.error(
            0,
            f", column '{column.name}': it is missing.{names.hint(column.name, chunk.names)} "
            f"The model needs {column.expected} there.",
        )
    if cells is None:
        return Values.of_lengths(np.empty(0, column.dtype), np.zeros(len(chunk), int))
    from_text = chunk.format in formats.DELIMITED
    try:
        return _at_once(column, cells, from_text=from_text)
    except (_NotPlain, pa.ArrowException, OverflowError, UnicodeError):
        pass
    if not isinstance(cells, list) and pa.types.is_temporal(cells.type):
        raise chunk.error(0, f", column '{column.name}': {cells.type} is not {column.expected}.")
    arrays = []
    for index, cell in enumerate(cells if isinstance(cells, list) else cells.to_pylist()):
        try:
            arrays.append(column.read(cell, from_text=from_text))
        except BadCell as problem:
            raise chunk.error(index, f", column '{column.name}': {problem}.") from None
    present = [array for array in arrays if array is not None]
    return Values.of_lengths(
        np.concatenate([np.empty(0, column.dtype), *map(np.ravel, present)]),
        [0 if array is None else array.size for array in arrays],
        [array.shape for array in present] if _has_open_shape(column) else None,
    )


def _has_open_shape(column: Column) -> bool:
    return column.is_required and column.size is None


def _at_once(column: Column, cells: Cells, *, from_text: bool) -> Values:
    _require(not _has_open_shape(column))
    array = _decoded(_as_arrow(cells) if isinstance(cells, list) else cells)
    if isinstance(array, _LISTS):
        flat = _decoded(array.flatten())
        lengths = pc.list_value_length(array).fill_null(0)
        _require(not flat.null_count)
    else:
        if from_text:
            array = _without_blanks(column, array)
        flat = array.drop_null()
        lengths = array.is_valid().cast(pa.int8())
    counts = lengths.to_numpy()
    if column.size is not None:
        _require(np.isin(counts, [column.size] if column.is_required else [column.size, 0]).all())
    return Values.of_lengths(_cast(flat, column.dtype, from_text), counts)


def _as_arrow(cells: list[Any]) -> pa.Array:
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {list}:
        kinds = set(map(type, itertools.chain.from_iterable(filter(None, cells))))
    # Among numbers, true would become 1.0.
    _require(kinds in ({str}, {bool}) or kinds <= {int, float})
    return pa.array(cells)


def _decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _without_blanks(column: Column, texts: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(texts)
    is_text = column.dtype == object
    if is_text and column.size != 1:
        _require(not pc.any(pc.starts_with(trimmed, "[")).as_py())
    if is_text and pc.any(pc.starts_with(trimmed, "{")).as_py():
        _require(not any(map(binary.START.match, texts.to_pylist())))
    if is_text and column.is_required:
        return texts
    return pc.if_else(pc.equal(trimmed, ""), pa.scalar(None, texts.type), texts)


def _cast(flat: pa.Array, dtype: np.dtype[Any], from_text: bool) -> Array:
    if not len(flat):
        return np.empty(0, dtype)
    if dtype.kind == "O":
        if pa.types.is_integer(flat.type):
            flat = flat.cast(pa.string())
        _require(flat.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()))
        return flat.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    if dtype.kind == "b":
        _require(pa.types.is_boolean(flat.type))
        return flat.to_numpy(zero_copy_only=False)
    if from_text:
        flat = pc.ascii_trim_whitespace(flat)
        _require(pc.all(pc.match_substring_regex(flat, _DECIMAL)).as_py())
    else:
        is_flag = pa.types.is_boolean(flat.type) and dtype.kind in "iu"
        _require(is_flag or pa.types.is_integer(flat.type) or pa.types.is_floating(flat.type))
    if dtype.kind in "iu":
        return flat.cast(pa.from_numpy_dtype(dtype)).to_numpy()
    numbers = flat.cast(pa.float64()).to_numpy()
    _require(dtype.kind == "f" and (np.abs(numbers) <= np.finfo(dtype).max).all())
    return numbers.astype(dtype)


def _require(condition: Any) -> None:
    if not condition:
        raise _NotPlain
