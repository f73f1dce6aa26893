"""Reads and writes YAML so that its text stays text: only null, true, false and plain decimal numbers are not."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import yaml

from harness.errors import InputError
from harness.files.text import (
    MOST_ALIASED_VALUES,
    MOST_DATA_BYTES,
    MOST_DEPTH,
    MOST_DIGITS,
    TOO_DEEP,
    TOO_LONG_A_NUMBER,
    TOO_MANY_DIGITS,
    is_digit_limit,
    too_large,
)

# Which numbers and bools are converted: all, only those that print as they were written, or none.
Typing = Literal["typed", "lossless", "text"]

_TAG = "tag:yaml.org,2002:"
_WHOLE = rf"(0|[1-9]\d{{0,{MOST_DIGITS - 1}}})"
_LONG_NUMBER = re.compile(rf"[-+]?[1-9]\d{{{MOST_DIGITS},}}(\.\d*)?", re.ASCII)
_SCALARS: dict[str, tuple[re.Pattern[str], Callable[[str], Any]]] = {
    name: (re.compile(rf"(?:{pattern})\Z", re.ASCII), convert)
    for name, pattern, convert in (
        ("null", r"~|null|Null|NULL|", lambda text: None),
        ("bool", r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
        ("int", rf"[-+]?{_WHOLE}", int),
        ("float", rf"[-+]?({_WHOLE}(\.\d*)?|\.\d+)([eE][-+]?\d+)?", float),
        ("merge", r"<<", str),
        ("str", r"(?s:.*)", str),
    )
}
_RESOLVERS = {"yaml_implicit_resolvers": {None: [(_TAG + name, pattern) for name, (pattern, _) in _SCALARS.items()]}}
_Loader = type("_Loader", (yaml.SafeLoader,), _RESOLVERS)
# libyaml's loader is ten times as fast, but its messages say less.
_FastLoader = type("_FastLoader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), _RESOLVERS)
_FAST_ABOVE = 100_000  # characters
_COMMENT = re.compile(r"(?P<gap>\s+)#+(?P<next>\S?)")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class YamlReader:
    def __init__(self, text: str, path: Path, fast: bool = False) -> None:
        """Pass `fast` for a file that the harness wrote, which is not expected to need a good error message."""
        self._path = path
        self._characters = 0
        self._lines = text.split("\n")
        self._values_left = MOST_ALIASED_VALUES + len(text)
        loader = _FastLoader if fast or len(text) > _FAST_ABOVE else _Loader
        try:
            self._require_shallow(loader(text))
            self.documents: list[yaml.Node] = list(yaml.compose_all(text, loader))
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            problem = " ".join(filter(None, (error.context, error.problem)))
            advice = "Indent with spaces, and put text that holds a colon in quotes."
            if "\N{NO-BREAK SPACE}" in text:
                advice += " The file has no-break spaces, which YAML takes for text."
            raise InputError(f"{path}{line}: not valid YAML ({problem}).\n{advice}") from None
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None

    def entries(self, mapping: yaml.MappingNode, depth: int = 0) -> dict[str, yaml.Node]:
        merged: dict[str, yaml.Node] = {}
        written: dict[str, yaml.Node] = {}
        for name, node in mapping.value:
            self._count(node, depth)
            if not isinstance(name, yaml.ScalarNode):
                raise self.error(name, "a key must be a name. Put text that begins with { or [ in quotes")
            if mapping.flow_style and self._lacks_value(name, node):
                raise self.error(name, f"a comma ends the text before {name.value!r:.40}. Put the whole text in quotes")
            if name.tag == _TAG + "merge":
                for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self.error(source, "<< needs a mapping")
                    merged = self.entries(source, depth + 1) | merged
            elif name.value in written:
                raise self.error(name, f"{name.value} appears twice")
            else:
                written[self._text(name)] = node
        return merged | written

    def value(self, node: yaml.Node, typing: Typing, depth: int = 0) -> Any:
        self._count(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, typing, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {name: self.value(item, typing, depth + 1) for name, item in self.entries(node, depth).items()}
        kind = node.tag.removeprefix(_TAG)
        text = self._text(node)
        pattern, convert = _SCALARS[kind]
        is_quoted = bool(getattr(node, "style", None))
        if typing == "typed" and not is_quoted and _LONG_NUMBER.fullmatch(text):
            raise self.error(node, TOO_LONG_A_NUMBER)
        if not pattern.match(text):
            raise self.error(node, f"{text} is no {kind}")
        if not is_quoted and (kind == "str" or not text) and self._may_be_cut(node, typing):
            raise self.error(
                node,
                f"a # ends the text after {text[-40:]!r}. Put the whole text in quotes, "
                "or if a comment follows, put two spaces before its # and one after",
            )
        if kind == "null" or typing == "typed" or (typing == "lossless" and str(convert(text)).lower() == text):
            return convert(text)
        return text

    def error(self, node: Any, problem: str) -> InputError:
        return InputError(f"{self._path}, line {node.start_mark.line + 1}: {problem}.")

    def _require_shallow(self, parser: Any) -> None:
        """Refuses deep nesting before the nodes are composed, which would overflow the C stack."""
        depth = 0
        try:
            while depth <= MOST_DEPTH and parser.check_event():
                event = parser.get_event()
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        except (ValueError, OverflowError) as error:  # PyYAML hands digits to chr() and int() unchecked
            problem = TOO_MANY_DIGITS if is_digit_limit(error) else "a \\U escape names no character"
            raise InputError(
                f"{self._path}, line {parser.line + 1}: {problem}. To keep text as it is, put it in single quotes."
            ) from None
        if depth > MOST_DEPTH:
            raise self.error(event, TOO_DEEP)

    def _lacks_value(self, name: yaml.Node, node: yaml.Node) -> bool:
        return node.value == "" and node.tag == _TAG + "null" and ":" not in self._rest_of_line(name.end_mark)[:2]

    def _may_be_cut(self, node: yaml.Node, typing: Typing) -> bool:
        """Tells whether the comment after unquoted text may be the rest of it, as in `the #1 song` or `the # of`."""
        comment = _COMMENT.match(self._rest_of_line(node.end_mark))
        if comment is None:
            return False
        is_close, is_joined = comment["gap"] == " ", bool(comment["next"])
        if " " not in node.value:
            return is_close and is_joined and typing != "typed"
        return is_joined or (is_close and not node.value.endswith((".", "?", "!")))

    def _rest_of_line(self, mark: Any) -> str:
        return self._lines[mark.line][mark.column :] if mark.line < len(self._lines) else ""

    def _text(self, node: yaml.Node) -> str:
        text: str = node.value
        self._characters += len(text)
        if self._characters > MOST_DATA_BYTES:
            raise too_large(self._path)
        if not _HALF_CHARACTER.search(text):
            return text
        try:  # JSON writers spell an emoji as two escapes
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self.error(node, "a \\u escape holds half of a character") from None

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values_left -= 1
        if self._values_left < 0:
            raise self.error(node, f"with its aliases expanded, the file holds over {MOST_ALIASED_VALUES:,} values")
        if depth > MOST_DEPTH:
            raise self.error(node, f"{TOO_DEEP}, or an alias in it holds itself")
        if node.tag.removeprefix(_TAG) not in (_SCALARS if isinstance(node, yaml.ScalarNode) else ("seq", "map")):
            raise self.error(node, f"the tag {node.tag} is not read. Put text that begins with ! in quotes")


class _Dumper(yaml.SafeDumper):
    """Quotes all text but plain words, so that readers of YAML 1.1 and 1.2 agree on it."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", data, re.ASCII)
        return self.represent_scalar(_TAG + "str", data, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(tree: object) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=float("inf"))
