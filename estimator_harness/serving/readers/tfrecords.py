"""TFRecords of `tf.Example`s. A feature is parsed only when it is asked for."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from google.protobuf.message import DecodeError

from estimator_harness.compat.private.errors import gist
from estimator_harness.compat.tf_types import Session
from estimator_harness.errors import UsageError
from estimator_harness.serving import formats
from estimator_harness.serving.readers.chunk import CHUNK_BYTES, Chunk, Wanted

_TYPES = {
    "bytes_list": (tf.string, pa.binary()),
    "float_list": (tf.float32, pa.float32()),
    "int64_list": (tf.int64, pa.int64()),
}


def chunks(source: str, path: Path, wanted: Wanted, *, is_gzipped: bool) -> Iterator[Chunk]:
    # It is not entered, since this is a generator.
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        records = tf.data.TFRecordDataset(str(path), "GZIP" if is_gzipped else "")
    try:
        yield from _chunks(source, session, records, wanted)
    except tf.errors.OutOfRangeError:
        return
    except tf.errors.DataLossError as error:
        raise UsageError(
            f"{source} is cut short, or is no TFRecord file, plain or gzipped: {gist(error)}."
        ) from None
    finally:
        session.close()


def _chunks(
    source: str, session: Session, dataset: tf.data.Dataset, wanted: Wanted
) -> Iterator[Chunk]:
    def next_of(elements: tf.data.Dataset) -> tf.Tensor:
        # There is nothing to tune, and closing the session would wait for the tuner's thread.
        options = tf.data.Options()
        options.autotune.enabled = False
        return tf.compat.v1.data.make_one_shot_iterator(elements.with_options(options)).get_next()

    with session.graph.as_default():
        first = session.run(next_of(dataset.batch(8)))
        rows = max(1, min(wanted.max_rows, CHUNK_BYTES // (max(map(len, first)) + 1)))
        batch = next_of(dataset.batch(rows).prefetch(1))
    features = _Features(source, session)
    start = 1
    header = list({name: None for record in first for name in _features_of(record)})
    while True:
        records = session.run(batch)
        yield Chunk(
            source=source,
            format=formats.TFRECORDS,
            unit="record",
            numbers=range(start, start + len(records)),
            cells=functools.partial(features.column, records),
            names=header,
            records=records,
        )
        start += len(records)


def _features_of(record: bytes) -> Any:
    try:
        return tf.train.Example.FromString(record).features.feature
    except DecodeError:  # The model may take records of another kind.
        return {}


def _mentioning(records: np.ndarray[Any, Any], name: str) -> Iterator[Any]:
    """The features of those records that may have one of that name."""
    key = name.encode()
    return (_features_of(record) for record in records if key in record)


class _Features:
    """Parses a feature as the type that it has in the first record with a value for it."""

    def __init__(self, source: str, session: Session) -> None:
        self._source = source
        self._session = session
        self._parsed: dict[str, tuple[tf.RaggedTensor, pa.DataType]] = {}
        with session.graph.as_default():
            self._records = tf.compat.v1.placeholder(tf.string, [None])

    def column(self, records: np.ndarray[Any, Any], name: str) -> pa.Array | None:
        if name not in self._parsed and not self._add_parser(records, name):
            if not any(name in features for features in _mentioning(records, name)):
                return None
            return pa.array([[]] * len(records), pa.list_(pa.null()))  # Named, but with no value.
        tensor, arrow_type = self._parsed[name]
        try:
            found = self._session.run(tensor, {self._records: records})
        except tf.errors.InvalidArgumentError as error:
            raise UsageError(f"{self._source}, feature '{name}': {gist(error)}.") from None
        offsets = pa.array(found.row_splits, pa.int32())
        return pa.ListArray.from_arrays(offsets, pa.array(found.values, arrow_type))

    def _add_parser(self, records: np.ndarray[Any, Any], name: str) -> bool:
        examples = _mentioning(records, name)
        kinds = (features[name].WhichOneof("kind") for features in examples if name in features)
        if (kind := next(filter(None, kinds), None)) is None:
            return False
        dtype, arrow_type = _TYPES[kind]
        with self._session.graph.as_default():
            parsed = tf.io.parse_example(self._records, {name: tf.io.RaggedFeature(dtype)})
        self._parsed[name] = parsed[name], arrow_type
        return True
