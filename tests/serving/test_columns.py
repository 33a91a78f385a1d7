"""A column that is converted at once has the values that its cells have one by one."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator_harness.errors import UsageError
from estimator_harness.serving import columns, formats
from estimator_harness.serving.cells import BadCell, Column
from estimator_harness.serving.readers.chunk import Chunk

ODD_TEXTS = [
    "",
    " ",
    " 1 ",
    "+1",
    "1.0",
    "1e3",
    "0x1",
    "1_0",
    "nan",
    "inf",
    "1e39",
    "-",
    "é",
    "TRUE",
]
TEXTS = st.sampled_from([*ODD_TEXTS, "[1, 2]", "[a]", "[]"]) | st.integers().map(str)
SCALARS = [TEXTS, st.integers(-3, 300), st.integers(), st.floats(), st.booleans()]
COLUMNS = st.builds(
    lambda dtype, shape, is_required: Column("a", np.dtype(dtype), shape, is_required),
    st.sampled_from(["float32", "float64", "int64", "uint8", "bool", "object"]),
    st.sampled_from([(), (), (1,), (2,), None]),
    st.booleans(),
)


def cells_of(scalars):
    return st.one_of(
        st.lists(cell, min_size=1, max_size=3)
        for each in scalars
        for cell in (each, each | st.none(), st.lists(each, max_size=2))
    )


FILES = st.one_of(
    st.tuples(st.just(formats.CSV), st.lists(TEXTS, min_size=1, max_size=3)),
    st.tuples(st.just(formats.JSON_LINES), cells_of([*SCALARS, st.one_of(SCALARS)])),
    st.tuples(st.just(formats.PARQUET), cells_of([TEXTS, st.integers(-3, 300), *SCALARS[3:]])),
)


@settings(max_examples=1500)
@given(COLUMNS, FILES)
def test_at_once_equals_one_by_one(column, file):
    file_format, cells = file
    chunk = Chunk(
        source="a",
        format=file_format,
        unit="row",
        numbers=range(len(cells)),
        cells=lambda name: pa.array(cells) if file_format == formats.PARQUET else cells,
        names=["a"],
    )
    try:
        arrays = [column.read(cell, from_text=file_format == formats.CSV) for cell in cells]
        expected = [[] if each is None else each.ravel().tolist() for each in arrays]
    except BadCell:
        expected = None
    try:
        values = columns.read(column, chunk)
    except UsageError:
        assert expected is None
    else:
        assert values.flat.dtype == column.dtype
        assert [values.take(np.array([i])).flat.tolist() for i in range(len(cells))] == expected
