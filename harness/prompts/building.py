"""Makes a prompt of one record."""

import json
import math
import re
import unicodedata
from typing import Any

from harness.errors import InputError
from harness.prompts.field_mapping import NONE, Layout
from harness.prompts.list_cells import list_of, listed
from harness.prompts.messages import Transcript, read_messages
from harness.readers import folded
from harness.readers.base import LIST_FIELDS, Unreadable
from harness.records import Message, Prompt
from harness.settings import PromptSettings

_NOTHING: tuple[Any, ...] = (None, "", [])
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content|value)['"]""")


class PromptBuilder:
    def __init__(self, layout: Layout, settings: PromptSettings, is_table: bool) -> None:
        self._is_table = is_table
        self._layout = layout
        self._settings = settings
        self._taken = layout.taken
        self.unread = set[str]()  # fields of messages
        self.numbered = 0  # records with no id
        self.answered = False  # some record had an assistant's message

    def build(self, fields: dict[str, Any], number: int) -> Prompt:
        layout = self._layout
        values = {folded(name): None if _is_nan(value) else value for name, value in fields.items()}
        if len(values) < len(fields):
            raise InputError(f"two of the fields {', '.join(fields)} differ only in case or spacing.")
        for name in self._taken:
            if isinstance(values.get(name), Unreadable):
                raise InputError(
                    f"{name} holds {values[name]}, which is an error, binary, or a formula with no result."
                )
        for name in layout.unsupported:
            if values.get(name) not in (*_NOTHING, "[]"):
                raise InputError(f"it has {name}, and only text is supported. prompts.field runs the text alone.")

        transcript = self._transcript(values)
        self.unread |= transcript.unread
        self.answered |= any(transcript.answers)
        given = _optional_text(values, layout.input)
        turns = [Message(text, given) for text in transcript.asked]
        references = [
            _alternatives(None if self._settings.reference_field == NONE else one) for one in transcript.answers
        ]
        stated = values.get(layout.reference or "")
        if stated not in _NOTHING:
            from_field = _references(list_of(str, stated) if self._is_table else stated, len(turns), layout.reference)
            references = [first or recorded for first, recorded in zip(from_field, references, strict=True)]
        history = _history(values.get(layout.history or ""))
        if self._settings.recorded == "history":
            if None in transcript.answers[:-1]:
                raise InputError("prompts.recorded=history needs an assistant's message after each earlier turn.")
            history += tuple(zip(turns[:-1], map(str, transcript.answers), strict=False))
            turns = turns[-1:]
            references = references[-1:]
        own_id = _id(values.get(layout.id or ""))
        prompt_id = number if own_id is None else own_id
        self.numbered += own_id is None
        system = _optional_text(values, layout.system)
        if system and transcript.system not in (None, system):
            raise InputError(f"it has a system message, and another in the field {layout.system}.")
        return Prompt(
            id=str(prompt_id),
            turns=tuple(turns),
            category=_category(values.get(layout.category or "")),
            meta={name: value for name, value in fields.items() if folded(name) not in self._taken},
            numeric_id=isinstance(prompt_id, int),
            system=system or transcript.system or None,
            history=history,
            references=tuple(references) if any(references) else (),
        )

    def _transcript(self, values: dict[str, Any]) -> Transcript:
        name = self._layout.prompt
        value = values.get(name) if isinstance(name, str) else name.fill(values)
        if isinstance(name, str) and name not in values:
            raise InputError(f"it has no {name}, which other records have.")
        if self._is_table and isinstance(name, str) and _MESSAGES.match(str(value)):
            value = list_of(dict, value)
        if name in LIST_FIELDS:
            value = listed(value)
            if (
                not isinstance(value, list)
                and value not in _NOTHING
                and (self._settings.field is None or str(value).startswith("["))
            ):
                raise InputError(f'{name} must be a list, in JSON: ["First turn", "Second turn"].')
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            return read_messages(value)
        if value is None or value == []:
            value = ""
        texts = value if isinstance(value, list) else [value]
        for number, text in enumerate(texts, start=1):
            if not isinstance(text, str) or not text.strip():
                what = f"turn {number}" if isinstance(value, list) and value else "the prompt"
                raise InputError(f"{what} is {'empty' if isinstance(text, str) else 'not text. Put it in quotes'}.")
        return Transcript(asked=texts, answers=[None] * len(texts))


def _is_nan(value: object) -> bool:
    """Tells whether a value is NaN, as pandas writes a missing one."""
    return isinstance(value, float) and math.isnan(value)


def _as_text(value: Any, name: str | None) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"{name} is not text.")
    return value if isinstance(value, str) else json.dumps(value)


def _optional_text(values: dict[str, Any], name: str | None) -> str | None:
    value = values.get(name or "")
    return None if value is None or not str(value).strip() else _as_text(value, name)


def _id(value: Any) -> str | int | None:
    if value is None or not str(value).strip():
        return None
    if type(value) not in (str, int):
        raise InputError(
            f"the id {json.dumps(value)} must be text or a whole number. prompts.id_field=none numbers them."
        )
    return value if isinstance(value, int) else str(value)


def _category(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, dict | list):
        raise InputError(f"the category {json.dumps(value)} must be text. prompts.category_field=none leaves it.")
    return unicodedata.normalize("NFC", _as_text(value, "category").strip()) or None


def _alternatives(value: Any, name: str | None = None) -> tuple[str, ...]:
    """Reads a turn's references, any of which is a right answer."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in SQuAD
        value = value["text"]
    if isinstance(value, dict) and "role" in value:  # as in TRL
        value = value.get("content", value)
    try:
        texts = [_as_text(item, name) for item in (value if isinstance(value, list) else [value]) if item is not None]
    except InputError as error:
        raise InputError(f"{error} Name the references by prompts.reference_field, or set it to none.") from None
    return tuple(text for text in texts if text.strip())


def _references(value: Any, turns: int, name: str | None) -> list[tuple[str, ...]]:
    is_message = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)
    if turns == 1 or is_message or not isinstance(value, list):
        only = value[0] if isinstance(value, list) and len(value) == 1 else value
        return [*[()] * (turns - 1), _alternatives(only, name)]
    if len(value) != turns:
        raise InputError(f'{name} has {len(value)} entries for {turns} turns. Write "" for a turn that has none.')
    return [_alternatives(item, name) for item in value]


def _history(value: Any) -> tuple[tuple[Message, str], ...]:
    """Reads earlier turns, as Alpaca files give them."""
    pairs = [] if value in _NOTHING else listed(value)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs
    ):
        raise InputError('history must be a list of pairs: [["Question", "Answer"]].')
    return tuple((Message(asked), answer) for asked, answer in pairs)
