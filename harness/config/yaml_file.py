"""Reads a config file as dotted keys, so that its text stays text.

PyYAML follows YAML 1.1, in which `no` is false, `010` is 8 and `1e-3` is text. Here only `true`, `false`, `null` and
plain decimal numbers are anything but text, and a key that takes text gets even those as they were written.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml

from harness.config import keys
from harness.errors import InputError
from harness.textfile import read_text

# Aliases can expand a few lines into billions of values.
_MOST_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": (r"~|null|Null|NULL|", lambda text: None),
    "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    "int": (r"[-+]?(0|[1-9]\d*)", int),
    "float": (r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", float),
    "merge": (r"<<", str),
    "str": (r"(?s:.*)", str),
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + name, re.compile(rf"(?:{pattern})\Z", re.ASCII)) for name, (pattern, _) in _SCALARS.items()]
    }


def read_keys(path: Path) -> dict[str, Any]:
    try:
        root = yaml.compose(read_text(path), _Loader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} holds no settings. Write a line for each, such as `sampling.temperature: 0.7`.")
        return _Reader(path).keys(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise InputError(
            f"{path}{line}: not valid YAML ({problem}).\nIndent with spaces, and put text that holds a colon in quotes."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or an alias in it holds itself.") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0

    def keys(self, mapping: yaml.MappingNode, prefix: str = "") -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, node in self._entries(mapping).items():
            key = prefix + name
            if isinstance(node, yaml.MappingNode) and node.value and not key.startswith(keys.VARIABLES):
                values = self.keys(node, f"{key}.")
            else:
                values = {key: self._value(node, as_text=key in keys.TEXT or key == "base_config")}
            if repeated := found.keys() & values.keys():
                raise self._error(node, f"{min(repeated)} is set twice")
            found |= values
        return found

    def _entries(self, mapping: yaml.MappingNode) -> dict[str, yaml.Node]:
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        for name, node in mapping.value:
            self._count(node)
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(name, "a key must be a name. Put text that begins with { or [ in quotes")
            if name.tag == _TAG + "merge":
                for source in self._merge_sources(node):
                    merged = self._entries(source) | merged
            elif name.value in own:
                raise self._error(name, f"{name.value} appears twice")
            else:
                own[name.value] = node
        return merged | own

    def _merge_sources(self, node: yaml.Node) -> Iterator[yaml.MappingNode]:
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise self._error(source, "<< needs a mapping")
            yield source

    def _value(self, node: yaml.Node, as_text: bool) -> Any:
        self._count(node)
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, as_text) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {name: self._value(item, as_text) for name, item in self._entries(node).items()}
        pattern, convert = _SCALARS[kind]
        if not re.fullmatch(pattern, node.value):
            raise self._error(node, f"{node.value} is no {kind}")
        if re.search("[\ud800-\udfff]", node.value):
            try:  # JSON writers spell an emoji as two escapes
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                raise self._error(node, "a \\u escape holds half of a character") from None
        return node.value if as_text and kind != "null" else convert(node.value)

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise self._error(node, f"with its aliases expanded, the file holds over {_MOST_VALUES:,} values")
        if node.tag.removeprefix(_TAG) not in (_SCALARS if isinstance(node, yaml.ScalarNode) else ("seq", "map")):
            raise self._error(node, f"the tag {node.tag} is not read. Put text that begins with ! in quotes")

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._path}, line {node.start_mark.line + 1}: {problem}.")
