"""Bytes in text formats, which are `{"b64": "..."}` as in TensorFlow Serving's REST API."""

import base64
import re
from typing import Any

# How such an object begins in a cell of a CSV file.
START = re.compile(r'\s*\{\s*"b64"\s*:')


def is_encoded(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def decode(value: dict[str, Any]) -> bytes:
    """Raises ValueError if it is not base64. The padding may be left out."""
    text = value["b64"]
    if not isinstance(text, str):
        raise ValueError("it is not text")
    text = "".join(text.split())  # Many encoders break their lines.
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def encode(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def text_or_encoded(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return encode(value)


def is_binary_output(name: str) -> bool:
    """Whether Serving encodes an output's strings whatever they hold."""
    return name.endswith("_bytes")
