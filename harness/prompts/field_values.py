"""Reads the value of a record's field: a list in a cell, references in any benchmark's form, or `prompts.format`."""

import ast
import json
import math
import re
import string
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from harness.errors import InputError
from harness.files.data_files import Unreadable, folded
from harness.files.readers import parse_json

Values = Mapping[str, Any]  # of a record or an object, by folded name

_TEXT = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# What numpy prints unlike Python: `array(..., dtype=object)` around an inner list, and no commas in an outer one.
_NUMPY = re.compile(rf"""(?P<item>{_TEXT}|\}})(?P<gap>\s*+(?=['"{{]))?|array\(|,\s*+dtype=[\w'<]+\)""")

_FIELD = re.compile(r"([^\[\]]+)((?:\[[^\[\]]+\])*)")
_BRACES = "Write a field as {name} or {name[0]}, and a brace of your own as {{ or }}."

_WITHHELD = "<unk>"  # the answer in TriviaQA's test split on the hub


class FormatString:
    """A prompt that is built from several fields. Unlike str.format, it reaches no attribute of a value."""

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
        """The result is empty if all the fields are."""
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


def by_folded_name(fields: Mapping[str, Any]) -> Values:
    """pandas writes a missing value as NaN."""
    return {
        folded(name): None if isinstance(value, float) and math.isnan(value) else value
        for name, value in fields.items()
    }


def as_text(value: Any, name: str | None) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"{name} is not text.")
    return value if isinstance(value, str) else json.dumps(value)


def parsed_cell(cell: Any) -> Any:
    """Reads a list or an object in JSON, or as Python and numpy print one. Any other value is left as it is."""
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


def list_of(kind: type, cell: Any) -> Any:
    """Reads a list from a field that is usually text, where `[1, 2]` may well be an answer."""
    found = parsed_cell(cell)
    return found if isinstance(found, list) and found and all(isinstance(item, kind) for item in found) else cell


def as_rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads a list of objects that is stored as an object of lists, as the hub's data sets often are."""
    lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
    if len(lengths) != 1 or None in lengths:
        raise InputError(f"{', '.join(columns)} must be lists of one length.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def from_cell(cell: Any) -> Any:
    """Reads a table's cell of references. One that spells any other object than a benchmark's is itself the answer."""
    found = parsed_cell(cell)
    items = found if isinstance(found, list) else [found]
    return found if items and all(map(is_answer_object, items)) else list_of(str, cell)


def by_turn(value: Any, turns: int, name: str | None) -> list[tuple[str, ...]]:
    """Shares a field's references out among the turns. A single text or message belongs to the last."""
    is_single = isinstance(value, list) and len(value) == 1
    if turns == 1 or not isinstance(value, list) or (is_single and isinstance(value[0], dict)):
        earlier: list[tuple[str, ...]] = [()] * (turns - 1)
        return [*earlier, alternatives(value[0] if is_single else value, name)]
    if len(value) != turns:
        raise InputError(f'{name} has {len(value)} entries for {turns} turns. Write "" for a turn that has none.')
    return [alternatives(item, name) for item in value]


def alternatives(value: Any, name: str | None = None) -> tuple[str, ...]:
    """Reads a turn's references, any of which is a right answer."""
    if isinstance(value, dict) and "role" in value:  # as in TRL
        value = value.get("content", value)
    items = value if isinstance(value, list) else [value]
    try:
        if all(isinstance(item, dict) and "text" in item and not is_answer_object(item) for item in items):
            items = _distinct((item["text"] for item in items), name)  # SQuAD's own file
        texts = [as_text(text, name) for item in items for text in _unpacked(item) if text is not None]
    except InputError as error:
        raise InputError(f"{error} Name the references by prompts.reference_field, or set it to none.") from None
    return tuple(text for text in texts if text.strip())


def all_of(parts: Iterable[str]) -> str:
    """Makes the one reference of an answer that needs each of these."""
    firsts: dict[str, str] = {}
    for part in filter(None, map(str.strip, parts)):
        firsts.setdefault(part.casefold(), part)
    return ", ".join(firsts.values())


def is_answer_object(value: Any) -> bool:
    """Knows a benchmark's answer by the list that it holds."""
    answer = _folded_keys(value)
    return any(isinstance(answer.get(name), list) for name in ("text", "aliases", "spans"))


def merges_annotators(value: Any) -> bool:
    """Tells whether DROP's spans plainly hold several people's answers, as in the hub's validation split."""
    spans = value.get("spans") if isinstance(value, dict) and "types" in value else None
    return isinstance(spans, list) and len(set(map(str, spans))) < len(spans)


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


def _as_python(match: re.Match[str]) -> str:
    if match["item"]:
        return match["item"] + ("" if match["gap"] is None else ",")
    return match[0][-1]  # the bracket


def _folded_keys(item: Any) -> Values:
    return {folded(name): value for name, value in item.items()} if isinstance(item, dict) else {}


def _unpacked(item: Any) -> list[Any]:
    answer = _folded_keys(item)
    if isinstance(answer.get("text"), list):  # SQuAD on the hub
        return list(answer["text"])
    if isinstance(answer.get("aliases"), list):
        return _trivia_qa(answer)
    return _drop(answer) if isinstance(answer.get("spans"), list) else [item]


def _trivia_qa(answer: Values) -> list[str]:
    texts = [answer.get("value"), *answer["aliases"], *(answer.get("humananswers") or ())]
    return _distinct((text for text in texts if text not in (None, _WITHHELD)), "an alias")


def _drop(answer: Values) -> list[str]:
    """A number or a date is a whole answer, and the spans are one together."""
    if isinstance(answer.get("number"), list):  # several annotators' answers, by column
        return [text for row in as_rows(dict(answer)) for text in _unpacked(row)]
    spans = [as_text(span, "a span") for span in answer["spans"]]
    types = answer.get("types") or ["span"] * len(spans)
    if not isinstance(types, list) or len(types) != len(spans):
        raise InputError("its answer needs one of `types` for each of its `spans`.")
    date = answer.get("date") or ""
    if isinstance(date, dict):
        date = " ".join(str(date[part]) for part in ("day", "month", "year") if date.get(part))
    wholes = [span for span, kind in zip(spans, types, strict=True) if folded(str(kind)) in ("number", "date")]
    parts = [span for span in spans if span not in wholes]
    texts = [answer.get("number"), date, *wholes, all_of(parts)]
    return _distinct((text for text in texts if text is not None), "its answer")


def _distinct(texts: Iterable[Any], name: str | None) -> list[str]:
    return list(dict.fromkeys(as_text(text, name) for text in texts))
