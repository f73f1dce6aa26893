"""Reads the value of a record's field, and fills `prompts.format` with such values."""

import ast
import json
import re
import string
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harness.errors import InputError
from harness.files.data_files import parse_json
from harness.files.reader import Unreadable, folded

# ~ A table's cell may hold a list or an object: in JSON, or as Python and numpy print one.


_TEXT = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# What numpy prints unlike Python: `array(..., dtype=object)` around an inner list, and no commas in an outer one.
_NUMPY = re.compile(rf"""(?P<item>{_TEXT}|\}})(?P<gap>\s*+(?=['"{{]))?|array\(|,\s*+dtype=[\w'<]+\)""")


def parsed_cell(cell: Any) -> Any:
    """Reads a cell that spells a list or an object. Any other value is left as it is."""
    text = cell.strip() if isinstance(cell, str) else ""
    if not text.startswith(("[", "{")):
        return cell
    with suppress(json.JSONDecodeError):
        return parse_json(text)
    with (
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return parse_json(json.dumps(ast.literal_eval(_NUMPY.sub(_as_python, text))))
    return cell


def _as_python(match: re.Match[str]) -> str:
    if match["item"]:
        return match["item"] + ("" if match["gap"] is None else ",")
    return match[0][-1]  # the bracket


def list_of(kind: type, cell: Any) -> Any:
    """Reads a list from a field that is usually text, where `[1, 2]` may well be an answer."""
    found = parsed_cell(cell)
    return found if isinstance(found, list) and found and all(isinstance(item, kind) for item in found) else cell


# ~ `prompts.format`: a prompt built from several fields. Unlike str.format, it reaches no attribute of a value.


_FIELD = re.compile(r"([^\[\]]+)((?:\[[^\[\]]+\])*)")
_BRACES = "Write a field as {name} or {name[0]}, and a brace of your own as {{ or }}."


class FormatString:
    def __init__(self, text: str) -> None:
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"prompts.format cannot be read: {error}. {_BRACES}") from None
        self._parts: list[tuple[str, list[str]]] = []  # text, then a field's name and the steps into it
        for literal, field, spec, conversion in parts:
            match = _FIELD.fullmatch(field or "")
            if field is not None and (match is None or spec or conversion):
                raise InputError(f"prompts.format holds braces that name no field. {_BRACES}")
            self._parts.append((literal, [folded(match[1]), *re.findall(r"\[(.+?)\]", match[2])] if match else []))
        self.names = tuple(dict.fromkeys(path[0] for _, path in self._parts if path))
        self.whole_fields = {path[0] for _, path in self._parts if len(path) == 1}
        if not self.names:
            raise InputError(f"prompts.format names no field, so every prompt would be the same. {_BRACES}")

    def fill(self, fields: Mapping[str, Any]) -> str:
        """Fills in the fields. The result is empty if all of them are."""
        shown = [_shown(fields, path) if path else "" for _, path in self._parts]
        parts = (literal + text for (literal, _), text in zip(self._parts, shown, strict=True))
        return "".join(parts) if "".join(shown).strip() else ""

    def context_end(self, filled: str, fields: Mapping[str, Any]) -> int | None:
        """Finds where {context} ends in a text that was filled from these fields."""
        for literal, path in self._parts:
            if path[:1] == ["context"] and "context" in fields:
                shown = literal + _shown(fields, path)
                return filled.find(shown) + len(shown) if shown != literal and shown in filled else None
        return None


def _shown(fields: Mapping[str, Any], path: list[str]) -> str:
    value: Any = fields
    name = path[0] + "".join(f"[{step}]" for step in path[1:])
    for step in path:
        try:
            value = parsed_cell(value)
            value = value[int(step)] if isinstance(value, list) else value[step]
        except (LookupError, TypeError, ValueError):
            raise InputError(f"there is no {name}, which prompts.format names.") from None
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list | Unreadable) for item in items):
        raise InputError(f"{name} is not text. In prompts.format, pick a part of it, as in {{{name}[text]}}.")
    items = ["" if item is None else item for item in items]
    return "\n".join(item if isinstance(item, str) else json.dumps(item) for item in items)
