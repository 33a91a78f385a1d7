"""ruamel.yaml, set up for configs: plain values only, within the limits of size.

Configs are YAML 1.2, but for `yes`, `no`, `on` and `off`, which are booleans as in 1.1. As text,
a hyperparameter's `no` would count as true.
"""

import re
from typing import Any

from ruamel.yaml import YAML, composer, constructor, events, nodes, representer, resolver
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.tag import Tag

from estimator_harness.config.limits import Size

_TAG = "tag:yaml.org,2002:"
# All other plain scalars are text, dates too.
_PATTERNS = {
    "bool": "true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "null": "~|null|Null|NULL|",
    "merge": "<<",
    "int": "[-+]?([0-9][0-9_]*|0x[0-9a-fA-F]+)",
    "float": r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}
_SCALAR = re.compile("|".join(f"(?P<{tag}>{pattern})" for tag, pattern in _PATTERNS.items()))


def reader() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    yaml.Composer = _Composer
    yaml.Constructor = _Constructor
    return yaml


def writer(*, allow_unicode: bool) -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _CautiousResolver
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.allow_unicode = allow_unicode
    yaml.width = 2**31
    return yaml


class _Resolver(resolver.VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is nodes.ScalarNode and implicit[0]:
            match = _SCALAR.fullmatch(value)
            return Tag(suffix=_TAG + ((match and match.lastgroup) or "str"))
        return super().resolve(kind, value, implicit)


class _CautiousResolver(_Resolver):
    """Quotes text wherever this or any other YAML reader could take it for something else."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_plain_text = kind is nodes.ScalarNode and implicit[0] and tag == _TAG + "str"
        if is_plain_text and len(value) > 1:
            for _, other, pattern, _ in resolver.implicit_resolvers:
                if pattern.match(value):
                    return Tag(suffix=other)
        return tag


class _Composer(composer.Composer):
    """Measures a document while it is read, since merge keys are expanded right afterwards."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._size = Size()
        self._anchored_sizes: dict[str, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        size = self._size
        if isinstance(event, events.AliasEvent):
            size.add(*self._anchored_sizes.get(event.anchor, (0, 0)))
            return super().compose_node(parent, index)
        values, characters = size.values, size.characters
        is_key = isinstance(parent, nodes.MappingNode) and index is None
        size.add(0 if is_key else 1, len(getattr(event, "value", "")))
        node = super().compose_node(parent, index)
        if event.anchor:
            self._anchored_sizes[event.anchor] = size.values - values, size.characters - characters
        if isinstance(node, nodes.MappingNode):
            _refuse_duplicate_keys(node)
        return node


def _refuse_duplicate_keys(mapping: nodes.MappingNode) -> None:
    """Refuses a repeated key, which ruamel.yaml allows in a mapping that has a merge key."""
    lines: dict[tuple[Any, str], int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, nodes.ScalarNode):
            raise _error(key, "a key must be text or a number")
        if line := lines.get((key.tag, key.value)):
            problem = f"the key '{key.value}' is already set on line {line}; keep one of the two"
            raise _error(key, problem)
        lines[key.tag, key.value] = key.start_mark.line + 1


class _Constructor(constructor.SafeConstructor):
    def refuse_tag(self, node: Any) -> None:
        tag = node.tag.replace(_TAG, "!!")
        raise _error(node, f"the tag '{tag}' is not allowed; write a plain value")


_Constructor.add_constructor(None, _Constructor.refuse_tag)


class _Representer(representer.SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _error(node: nodes.Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
