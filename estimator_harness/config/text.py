"""YAML and JSON text to plain values, and back."""

import io
import json
from pathlib import Path
from typing import Any

from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from estimator_harness.config import limits, yaml_dialect
from estimator_harness.errors import UsageError


def dump(value: Any, *, allow_unicode: bool = False) -> str:
    text = io.StringIO()
    yaml_dialect.writer(allow_unicode=allow_unicode).dump(value, text)
    return text.getvalue()


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml_dialect.reader().load(text)
    except UsageError:
        raise
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        raise UsageError(f"{source}{line}: {problem}.") from None
    except ReaderError as error:
        raise UsageError(
            f"{source} is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None
    except RecursionError:
        raise UsageError(f"{source} is nested too deeply.") from None
    except (ValueError, KeyError, IndexError) as error:
        # These come from an explicit tag on a value of another kind.
        raise UsageError(f"{source} has a value that can't be read: {error}.") from None


def _parse_json(text: bytes, source: str) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise UsageError(f"{source}: the key '{key}' is set twice; keep one of the two.")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return None
        raise UsageError(f"{source}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{source} is nested too deeply.") from None


def read_file(path: Path, *, is_limited: bool = True) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(limits.MAX_FILE_BYTES + 1 if is_limited else -1)
    except OSError as error:
        raise UsageError(f"Can't read the config file {path}: {error.strerror}.") from None
    if is_limited and len(text) > limits.MAX_FILE_BYTES:
        raise UsageError(
            f"{path} is larger than 1 MiB, the limit for a config. Keep large values in a file "
            "of their own, and put its path under 'data'."
        )
    parse = _parse_json if path.suffix.lower() == ".json" else parse_yaml
    values = parse(text, str(path))
    if not isinstance(values, dict | None):
        raise UsageError(
            f"{path} must hold a mapping, with lines such as 'max_steps: 1000', "
            f"but holds {'a list' if isinstance(values, list) else 'a single value'}."
        )
    return values or {}
