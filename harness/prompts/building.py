"""Makes a prompt of one record."""

import json
import re
import unicodedata
from dataclasses import replace
from typing import Any

from harness.errors import InputError
from harness.files.data_files import LIST_FIELDS, Unreadable, folded, is_blank
from harness.prompts.choices import Choices, placeholders, read_choices, shuffle_choices
from harness.prompts.field_values import (
    Values,
    all_of,
    alternatives,
    as_text,
    by_turn,
    from_cell,
    list_of,
    merges_annotators,
    parsed_cell,
)
from harness.prompts.layout import NONE, Layout
from harness.prompts.nesting import QUESTIONS, Transcript, read_messages, read_questions
from harness.records import Message, Prompt
from harness.settings import PromptSettings

_NOTHING: tuple[Any, ...] = (None, "", [])
_UNFINISHED = re.compile(r"""(?:[:{\[(=]\s*["']?|```\w+\n?|<think>\s*)\Z""")
_FIGURE = re.compile(r"<img_\d+>")  # in OlympiadBench's own files, which keep the images apart
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content|value)['"]""")


class PromptBuilder:
    """Its public attributes collect what the notes about the whole file will say."""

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
        self.merges_annotators = False  # some record's spans are several people's answers

    def build(self, fields: dict[str, Any], values: Values, number: int) -> Prompt:
        """`values` are the record's `fields`, by their folded names."""
        layout = self._layout
        self._require_readable(fields, values)
        prompt_id = _id(_field(values, layout.id))
        if prompt_id is None:
            prompt_id = number
            self.numbered += 1
        choices, right_letters = self._choices(values, str(prompt_id))
        transcript = self._transcript(values, choices)
        turns = self._turns(values, transcript, choices)
        references = self._references(values, transcript)
        references[-1] = right_letters or self._last_references(references[-1], values, choices)
        history = _history(_field(values, layout.history))
        if self._settings.recorded != "references":
            if None in transcript.answers[:-1]:
                raise InputError(
                    f"prompts.recorded={self._settings.recorded} needs an assistant's message after each earlier turn."
                )
            history += tuple(zip(turns[:-1], map(str, transcript.answers), strict=False))
            turns = turns[-1:]
            references = references[-1:]
        if layout.choices and choices is None:
            self.without_choices += 1
        system = _optional_text(values, layout.system)
        if system and transcript.system not in (None, system):
            raise InputError(f"it has a system message, and another in the field {layout.system}.")
        return Prompt(
            id=str(prompt_id),
            turns=tuple(turns),
            category=_category(_field(values, layout.category)),
            meta={name: value for name, value in fields.items() if folded(name) not in self._taken},
            numeric_id=isinstance(prompt_id, int),
            system=system or transcript.system or None,
            history=history,
            references=tuple(references) if any(references) else (),
            max_new_tokens=_limit(_field(values, layout.max_new_tokens)),
        )

    def _require_readable(self, fields: dict[str, Any], values: Values) -> None:
        if len(values) < len(fields):
            raise InputError(f"two of the fields {', '.join(fields)} differ only in case or spacing.")
        for name in self._read:
            if isinstance(values.get(name), Unreadable):
                raise InputError(
                    f"{name} holds {values[name]}, which is an error, binary, or a formula with no result."
                )
        media = [name for name in self._layout.unsupported if values.get(name) not in (*_NOTHING, "[]")]
        if "final_answer" in values and self._settings.field is None:
            media += _FIGURE.findall(f"{values.get('context')} {values.get('question')}")
        if media:
            raise InputError(f"it has {media[0]}, and only text is supported. prompts.field runs the text alone.")

    def _choices(self, values: Values, prompt_id: str) -> tuple[Choices | None, tuple[str, ...]]:
        """Shuffled choices come with the letters that are right."""
        layout = self._layout
        if layout.is_shuffled:
            shuffled, right_letters = shuffle_choices(values, layout.choices, prompt_id)
            return shuffled, right_letters if layout.reference else ()
        choices = read_choices(values, layout.choices) if layout.choices else None
        if layout.choices and choices is None and not self._settings.header:
            raise InputError("it has no choices, so it may be a title and not a question.")
        return choices, ()

    def _transcript(self, values: Values, choices: Choices | None) -> Transcript:
        prompt = self._layout.prompt
        if isinstance(prompt, str):
            return self._read_field(prompt, values)
        names = placeholders(prompt, self._layout.choices) if self._layout.choices else ()
        return _user_turns(prompt.fill({**values, **dict.fromkeys(names, choices.lettered() if choices else "")}))

    def _read_field(self, name: str, values: Values) -> Transcript:
        if name not in values:
            raise InputError(f"it has no {name}, which other records have.")
        value = values[name]
        if name == QUESTIONS:
            # Only scbench_vt calls its context `input`, and it asks for all the variables of a chain.
            return read_questions(value, needs_all=self._layout.context == "input")
        if self._is_table and _MESSAGES.match(str(value)):
            value = list_of(dict, value)
        if name in LIST_FIELDS:
            value = parsed_cell(value)
            may_be_text = self._settings.field is not None and not str(value).startswith("[")
            if not isinstance(value, list) and value not in _NOTHING and not may_be_text:
                raise InputError(f'{name} must be a list, in JSON: ["First turn", "Second turn"].')
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            return read_messages(value)
        if value not in _NOTHING:
            return _user_turns(value)
        if name == "input" and _optional_text(values, self._layout.context):
            return Transcript(asked=[""], answers=[None], references=[()])  # a text to sum up has no question
        raise InputError("the prompt is empty.")

    def _turns(self, values: Values, transcript: Transcript, choices: Choices | None) -> list[Message]:
        prefix = transcript.answers[-1] if self._settings.recorded == "prefix" else None
        if prefix is None:
            prefix = _optional_text(values, self._layout.answer_prefix) or ""
        else:
            transcript.set_last_answer(None)
        self.unread |= transcript.unread
        self.answered |= any(transcript.answers)
        self.ends_unanswered |= any(transcript.answers) and transcript.answers[-1] is None
        self.ends_unfinished |= bool(_UNFINISHED.search(transcript.answers[-1] or ""))
        input_text = _optional_text(values, self._layout.input)
        turns = [Message(text, input_text) for text in transcript.asked]
        turns[-1] = replace(turns[-1], answer_prefix=prefix)
        if isinstance(self._layout.prompt, str):  # a format string places the choices and the context itself
            turns[-1] = self._with_choices(turns[-1], choices)
            turns[0] = self._with_context(turns[0], values)
        return turns

    def _with_choices(self, message: Message, choices: Choices | None) -> Message:
        # A question that lists shuffled choices has them in another order.
        if choices is None or (not self._layout.is_shuffled and choices.are_shown_in(message.whole)):
            return message
        if message.input:  # which follows the instruction
            return replace(message, input=choices.added_to(message.input))
        return replace(message, text=choices.added_to(message.text))

    def _with_context(self, message: Message, values: Values) -> Message:
        context = _field(values, self._layout.context)
        if isinstance(context, list) and all(type(item) in (int, float) for item in context):  # as in scbench_mf
            context = json.dumps(context)
        if is_blank(context):
            return message
        context = as_text(context, self._layout.context)
        text = message.text
        joint = "" if context[-1].isspace() or not text or text[0].isspace() else "\n\n"
        return replace(message, text=context + joint + text, context_end=len(context), is_split=True)

    def _references(self, values: Values, transcript: Transcript) -> list[tuple[str, ...]]:
        """Each turn's references are those in the reference field, or else its recorded answer."""
        recorded = transcript.references
        if self._settings.reference_field == NONE:
            recorded = [()] * len(recorded)
        name = self._layout.reference
        stated = _field(values, name)
        if stated in _NOTHING:
            return recorded
        if self._is_table:
            stated = from_cell(stated)
        self.merges_annotators |= merges_annotators(stated)
        from_field = by_turn(stated, len(recorded), name)
        return [first or second for first, second in zip(from_field, recorded, strict=True)]

    def _last_references(self, references: tuple[str, ...], values: Values, choices: Choices | None) -> tuple[str, ...]:
        """Turns the last turn's references into letters, or adds the record's other right answers."""
        layout = self._layout
        if choices and layout.choice_key:
            spare = _field(values, layout.spare_key)
            if not references and choices.is_label(spare):
                return (choices.letter(str(spare)),)
            return tuple(choices.letter(reference, layout.choice_key) for reference in references)
        if references[1:] and str(values.get("is_multiple_answer")).casefold() == "true":  # as in OlympiadBench
            return (all_of(references),)
        more = from_cell(_field(values, layout.more_references))
        if not more or more == "[]":
            return references
        others = more.split(";") if isinstance(more, str) else alternatives(more, layout.more_references)
        return tuple(dict.fromkeys([*references, *filter(None, map(str.strip, others))]))


def _field(values: Values, name: str | None) -> Any:
    return None if name is None else values.get(name)


def _user_turns(value: Any) -> Transcript:
    """Reads one text, or a list with a text for each turn."""
    texts = value if isinstance(value, list) else [value]
    for number, text in enumerate(texts, start=1):
        what = f"turn {number}" if isinstance(value, list) else "the prompt"
        if not isinstance(text, str):
            raise InputError(f"{what} is not text. Put it in quotes.")
        if not text.strip():
            raise InputError(f"{what} is empty.")
    return Transcript(asked=texts, answers=[None] * len(texts), references=[()] * len(texts))


def _limit(value: Any) -> int | None:
    if value in _NOTHING:
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}(?:\.0)?", str(value).strip()):
        raise InputError(f"max_new_tokens is {value!r:.40}, and must be a whole number above 0.")
    return int(float(value))


def _optional_text(values: Values, name: str | None) -> str | None:
    value = _field(values, name)
    return None if is_blank(value) else as_text(value, name)


def _id(value: Any) -> str | int | None:
    if is_blank(value):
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
    return unicodedata.normalize("NFC", as_text(value, "category").strip()) or None


def _history(value: Any) -> tuple[tuple[Message, str], ...]:
    """Reads earlier turns, as Alpaca files give them."""
    pairs = [] if value in _NOTHING else parsed_cell(value)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs
    ):
        raise InputError('history must be a list of pairs: [["Question", "Answer"]].')
    return tuple((Message(asked), answer) for asked, answer in pairs)
