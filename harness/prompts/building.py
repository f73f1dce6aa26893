"""Makes a prompt of one record."""

import json
import math
import re
import unicodedata
from dataclasses import replace
from typing import Any

from harness.errors import InputError
from harness.prompts.choices import Choices, Values
from harness.prompts.layout import NONE, Layout
from harness.prompts.list_cells import list_of, parsed_list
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
        self.without_choices = 0  # records that have none, in a file whose others do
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
        input_text = _optional_text(values, layout.input)
        turns = [Message(text, input_text) for text in transcript.asked]
        turns[-1] = self._whole_question(replace(turns[-1], answer_prefix=answer_prefix), values, choices)
        references = self._turn_references(values, transcript)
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
        prompt_id = _id(values.get(layout.id or ""))
        if prompt_id is None:
            prompt_id = number
            self.numbered += 1
        if layout.choices and choices is None:
            self.without_choices += 1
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
        if choices and not choices.are_shown_in(message.whole):
            ending = f"\n{choices.lettered()}\nAnswer:"
            if message.input:  # which follows the instruction
                message = replace(message, input=message.input.rstrip() + ending)
            else:
                message = replace(message, text=message.text.rstrip() + ending)
        context = _optional_text(values, self._layout.context)
        if context is None:
            return message
        text = message.text
        joint = "" if context[-1].isspace() or not text or text[0].isspace() else "\n\n"
        return replace(message, text=context + joint + text, context_end=len(context), is_split=True)

    def _turn_references(self, values: Values, transcript: Transcript) -> list[tuple[str, ...]]:
        """Gives each turn's references: those in the reference field, or else its recorded answer."""
        is_off = self._settings.reference_field == NONE
        recorded = [() if is_off else _alternatives(answer) for answer in transcript.answers]
        name = self._layout.reference
        stated = values.get(name or "")
        if stated in _NOTHING:
            return recorded
        if self._is_table:
            stated = list_of(str, stated)
        from_field = _references(stated, len(recorded), name)
        return [first or second for first, second in zip(from_field, recorded, strict=True)]

    def _last_references(self, references: tuple[str, ...], values: Values, choices: Choices | None) -> tuple[str, ...]:
        """Turns the last turn's references into letters, or adds the record's other right answers."""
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
        prompt = self._layout.prompt
        if isinstance(prompt, str):
            if prompt not in values:
                raise InputError(f"it has no {prompt}, which other records have.")
            return self._read_field(prompt, values)
        if self._layout.choices:
            lettered = choices.lettered() if choices else ""
            values = {**values, **dict.fromkeys(self._layout.choices.placeholders_in(prompt), lettered)}
        return _user_turns(prompt.fill(values))

    def _read_field(self, name: str, values: Values) -> Transcript:
        value = values[name]
        if self._is_table and _MESSAGES.match(str(value)):
            value = list_of(dict, value)
        if name in LIST_FIELDS:
            value = parsed_list(value)
            may_be_text = self._settings.field is not None and not str(value).startswith("[")
            if not isinstance(value, list) and value not in _NOTHING and not may_be_text:
                raise InputError(f'{name} must be a list, in JSON: ["First turn", "Second turn"].')
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            return read_messages(value)
        if value not in _NOTHING:
            return _user_turns(value)
        if name == "input" and _optional_text(values, self._layout.context):
            return Transcript(asked=[""], answers=[None])  # a text to sum up has no question
        raise InputError("the prompt is empty.")


def _user_turns(value: Any) -> Transcript:
    """Reads one text, or a list with a text for each turn."""
    texts = value if isinstance(value, list) else [value]
    for number, text in enumerate(texts, start=1):
        what = f"turn {number}" if isinstance(value, list) else "the prompt"
        if not isinstance(text, str):
            raise InputError(f"{what} is not text. Put it in quotes.")
        if not text.strip():
            raise InputError(f"{what} is empty.")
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
    """Shares a field's references out among the turns. A single text or message belongs to the last."""
    is_single = isinstance(value, list) and len(value) == 1
    if turns == 1 or not isinstance(value, list) or (is_single and isinstance(value[0], dict)):
        earlier: list[tuple[str, ...]] = [()] * (turns - 1)
        return [*earlier, _alternatives(value[0] if is_single else value, name)]
    if len(value) != turns:
        raise InputError(f'{name} has {len(value)} entries for {turns} turns. Write "" for a turn that has none.')
    return [_alternatives(item, name) for item in value]


def _history(value: Any) -> tuple[tuple[Message, str], ...]:
    """Reads earlier turns, as Alpaca files give them."""
    pairs = [] if value in _NOTHING else parsed_list(value)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs
    ):
        raise InputError('history must be a list of pairs: [["Question", "Answer"]].')
    return tuple((Message(asked), answer) for asked, answer in pairs)
