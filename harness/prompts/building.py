"""Makes a prompt of one record."""

import json
import math
import re
import unicodedata
from dataclasses import replace
from typing import Any

from harness.errors import InputError
from harness.metrics.marks.choices import shown_choices
from harness.prompts.choices import LISTS, Choices, Values
from harness.prompts.layout import NONE, Layout
from harness.prompts.list_cells import list_of, listed
from harness.prompts.messages import Transcript, read_messages
from harness.readers import folded
from harness.readers.base import LIST_FIELDS, Unreadable
from harness.records import Message, Prompt
from harness.settings import PromptSettings

_NOTHING: tuple[Any, ...] = (None, "", [])
_UNFINISHED = re.compile(r"""(?:[:{\[(=]\s*["']?|```\w+\n?|<think>\s*)\Z""")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content|value)['"]""")


class PromptBuilder:
    def __init__(self, layout: Layout, settings: PromptSettings, is_table: bool) -> None:
        self._is_table = is_table
        self._layout = layout
        self._settings = settings
        self._taken = layout.taken
        self._read = layout.used if isinstance(layout.prompt, str) else layout.taken
        self.unread = set[str]()  # fields of messages
        self.numbered = 0  # records with no id
        self.answered = False  # some record had an assistant's message
        self.ends_unanswered = False  # some record has answers, but none to its last message
        self.ends_unfinished = False  # some record's last answer stops short

    def build(self, fields: dict[str, Any], values: Values, number: int) -> Prompt:
        """Makes a record's prompt. `values` are the `fields`, by their folded names."""
        layout = self._layout
        self._require_readable(fields, values)
        choices = layout.choices.of(values) if layout.choices else None
        if layout.choices and choices is None and not self._settings.header:
            raise InputError("it has no choices, so it may be a title and not a question.")
        transcript = self._transcript(values, choices)
        answer_prefix = self._answer_prefix(values, transcript)
        self._note_traits(transcript)
        given = _optional_text(values, layout.input)
        turns = [Message(text, given) for text in transcript.asked]
        last = replace(turns[-1], answer_prefix=answer_prefix)
        turns[-1] = self._whole_question(last, values, choices)
        references = [
            _alternatives(None if self._settings.reference_field == NONE else one) for one in transcript.answers
        ]
        stated = values.get(layout.reference or "")
        if stated not in _NOTHING:
            from_field = _references(list_of(str, stated) if self._is_table else stated, len(turns), layout.reference)
            references = [first or recorded for first, recorded in zip(from_field, references, strict=True)]
        references[-1] = self._last_references(references[-1], values, choices)
        history = _history(values.get(layout.history or ""))
        if self._settings.recorded != "references":
            if None in transcript.answers[:-1]:
                raise InputError(
                    f"prompts.recorded={self._settings.recorded} needs an assistant's message after each earlier turn."
                )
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
            max_new_tokens=_limit(values.get(layout.max_new_tokens or "")),
        )

    def _require_readable(self, fields: dict[str, Any], values: Values) -> None:
        if len(values) < len(fields):
            raise InputError(f"two of the fields {', '.join(fields)} differ only in case or spacing.")
        for name in self._read:
            if isinstance(values.get(name), Unreadable):
                raise InputError(
                    f"{name} holds {values[name]}, which is an error, binary, or a formula with no result."
                )
        for name in self._layout.unsupported:
            if values.get(name) not in (*_NOTHING, "[]"):
                raise InputError(f"it has {name}, and only text is supported. prompts.field runs the text alone.")

    def _note_traits(self, transcript: Transcript) -> None:
        """Collects what the notes about the whole file will say."""
        self.unread |= transcript.unread
        self.answered |= any(transcript.answers)
        self.ends_unanswered |= any(transcript.answers) and transcript.answers[-1] is None
        self.ends_unfinished |= bool(_UNFINISHED.search(transcript.answers[-1] or ""))

    def _answer_prefix(self, values: Values, transcript: Transcript) -> str:
        if self._settings.recorded == "prefix" and transcript.answers[-1] is not None:
            prefix = transcript.answers[-1]
            transcript.answers[-1] = None
            return prefix
        return _optional_text(values, self._layout.answer_prefix) or ""

    def _whole_question(self, message: Message, values: Values, choices: Choices | None) -> Message:
        """Puts the context before the question and the choices after it. A format string places them itself."""
        if not isinstance(self._layout.prompt, str):
            return message
        text = message.text
        if choices and not shown_choices(text):
            text = f"{text.rstrip()}\n{choices.lettered()}\nAnswer:"
        context = _optional_text(values, self._layout.context)
        if context is None:
            return replace(message, text=text)
        joint = "" if context[-1].isspace() or not text or text[0].isspace() else "\n\n"
        return replace(message, text=context + joint + text, context_end=len(context), is_split=True)

    def _last_references(self, references: tuple[str, ...], values: Values, choices: Choices | None) -> tuple[str, ...]:
        layout = self._layout
        if choices and layout.choices and layout.choices.key != NONE:
            return tuple(layout.choices.letter(reference, choices) for reference in references)
        more = values.get(layout.more_references or "")
        if not more:
            return references
        more = list_of(str, more)
        others = more.split(";") if isinstance(more, str) else _alternatives(more, layout.more_references)
        return tuple(dict.fromkeys([*references, *filter(None, map(str.strip, others))]))

    def _transcript(self, values: Values, choices: Choices | None) -> Transcript:
        name = self._layout.prompt
        if isinstance(name, str):
            return self._messages(values.get(name), values)
        if self._layout.choices:
            lists = name.whole_fields & {"choices", *self._layout.choices.names} & {*LISTS}
            values = {**values, **dict.fromkeys(lists, choices.lettered() if choices else "")}
        return self._messages(name.fill(values), values)

    def _messages(self, value: Any, values: Values) -> Transcript:
        name = self._layout.prompt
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
        if value == "" and name == "input" and _optional_text(values, self._layout.context):
            return Transcript(asked=[""], answers=[None])  # a text to sum up has no question
        texts = value if isinstance(value, list) else [value]
        for number, text in enumerate(texts, start=1):
            if not isinstance(text, str) or not text.strip():
                what = f"turn {number}" if isinstance(value, list) and value else "the prompt"
                raise InputError(f"{what} is {'empty' if isinstance(text, str) else 'not text. Put it in quotes'}.")
        return Transcript(asked=texts, answers=[None] * len(texts))


def by_folded_name(fields: Values) -> Values:
    return {folded(name): None if _is_nan(value) else value for name, value in fields.items()}


def _limit(value: Any) -> int | None:
    if value in _NOTHING:
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}(?:\.0)?", str(value).strip()):
        raise InputError(f"max_new_tokens is {value!r:.40}, and must be a whole number above 0.")
    return int(float(value))


def _is_nan(value: object) -> bool:
    """Tells whether a value is NaN, as pandas writes a missing one."""
    return isinstance(value, float) and math.isnan(value)


def _as_text(value: Any, name: str | None) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"{name} is not text.")
    return value if isinstance(value, str) else json.dumps(value)


def _optional_text(values: Values, name: str | None) -> str | None:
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
    answers = value if isinstance(value, list) else [value]
    if answers and all(isinstance(answer, dict) and "text" in answer for answer in answers):  # SQuAD's own file
        value = list(dict.fromkeys(_as_text(answer["text"], name) for answer in answers))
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
