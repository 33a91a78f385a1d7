"""Finds the file that holds a damaged record. TensorFlow's error gives only an offset, if that."""

import re
import time
from collections.abc import Iterable

import tensorflow as tf
from google.protobuf.message import DecodeError

from estimator_harness.storage import input_files

_MAX_SECS = 120
# A record has its length and a checksum before it, and a checksum after it.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_UNPARSED = "Could not parse example input"


def find(error: tf.errors.OpError, texts: Iterable[str]) -> str | None:
    """Returns a sentence. `texts` are the input's string constants, which name its files."""
    texts, is_unparsed = set(texts), _UNPARSED in error.message
    if not (isinstance(error, tf.errors.DataLossError) or is_unparsed):
        return None
    compression = next((name for name in ("GZIP", "ZLIB") if name in texts), "")
    found = re.search(r"record at (\d+)", error.message)
    offset, deadline = found and int(found[1]), time.monotonic() + _MAX_SECS
    paths = {path for text in texts for path in input_files.named_by(text, ".")}
    # A file that only looks damaged, such as a vocabulary, is so from its first byte.
    candidates = []
    for path in sorted(paths):
        if damage := _first_damage(path, compression, offset, is_unparsed, deadline):
            number, start = damage
            sentence = f"The damage is in {path}, at record {number + 1} (byte {start})."
            if (start or offset) and offset in (None, start, start + _HEADER_BYTES):
                return sentence
            if not start and not offset:
                candidates.append(path)
    if candidates:
        return f"These are no valid TFRecord files from their start: {', '.join(candidates[:10])}."
    return None


def _first_damage(
    path: str, compression: str, last_offset: int | None, parses: bool, deadline: float
) -> tuple[int, int] | None:
    """The number of the first bad record, and the offset at which it starts."""
    number = offset = 0
    try:
        for record in tf.compat.v1.io.tf_record_iterator(path, compression or None):
            if parses:
                tf.train.Example.FromString(record)
            number += 1
            offset += _HEADER_BYTES + len(record) + _FOOTER_BYTES
            if time.monotonic() > deadline or (last_offset is not None and offset > last_offset):
                break
    except (tf.errors.DataLossError, DecodeError):
        return number, offset
    except tf.errors.OpError:  # It can't be opened, so it is not the one that was read.
        return None
    return None
