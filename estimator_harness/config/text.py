"""YAML and JSON text to plain values, and back.

Numbers follow YAML 1.2, where PyYAML's 1.1 would surprise: `1e-3` is a number, `010` is ten,
and `12:30` and dates stay text.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from estimator_harness.errors import UsageError

MAX_FILE_BYTES = 2**20

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"^[-+]?(?:[0-9][0-9_]*|0x[0-9a-fA-F]+)$")
_FLOAT = re.compile(
    r"^(?:[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Before `<<` merges, whose keys may be overridden. A mapping is flattened again each
        # time that it is merged, so what it has merged is made unique below.
        first_lines: dict[Any, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if (key.tag, key.value) in first_lines:
                    problem = (
                        f"the key '{key.value}' is already set on line "
                        f"{first_lines[key.tag, key.value]}; keep one of the two"
                    )
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                first_lines[key.tag, key.value] = key.start_mark.line + 1
        super().flatten_mapping(node)
        node.value = list({(key.tag, str(key.value)): (key, v) for key, v in node.value}.values())


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _construct_integer(loader: _Loader, node: Any) -> int:
    digits = loader.construct_scalar(node).replace("_", "")
    return int(digits, 16 if "x" in digits else 10)


def _refuse_tag(loader: _Loader, node: Any) -> None:
    problem = f"the tag '{node.tag.replace(_TAG, '!!')}' is not allowed; write a plain value"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.yaml_implicit_resolvers = {
    first: [each for each in resolvers if each[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _each in (_Loader, _Dumper):
    _each.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
    _each.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))
_Loader.add_constructor(_TAG + "int", _construct_integer)
_Loader.add_constructor(None, _refuse_tag)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=False)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        raise UsageError(f"{source}{line}: {problem}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{source} is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None
    except RecursionError:
        raise UsageError(f"{source} is nested too deeply.") from None
    except (ValueError, KeyError) as error:  # An explicit tag on a value of another kind.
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


def read_file(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Can't read the config file {path}: {error.strerror}.") from None
    if len(text) > MAX_FILE_BYTES:
        raise UsageError(
            f"{path} is larger than 1 MiB, the limit for a config. Keep large values in a file "
            "of their own, and put its path under 'data'."
        )
    values = (_parse_json if path.suffix.lower() == ".json" else parse_yaml)(text, str(path))
    if not isinstance(values, dict | None):
        raise UsageError(
            f"{path} must hold a mapping, with lines such as 'max_steps: 1000', "
            f"but holds {'a list' if isinstance(values, list) else 'a single value'}."
        )
    return values or {}
