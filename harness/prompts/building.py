"""Makes a prompt of one record."""

import json
import math
import re
import unicodedata
from dataclasses import replace
from typing import Any

from harness.errors import InputError
from harness.files.reader import LIST_FIELDS, Unreadable, folded
from harness.prompts.choices import ChoiceFields, Choices, Values, with_lettered
from harness.prompts.field_values import list_of, parsed_cell
from harness.prompts.layout import NONE, Layout
from harness.prompts.nesting import QUESTIONS, Transcript, context_text, read_messages, read_questions
from harness.prompts.references import all_of, alternatives, as_text, by_turn, from_cell, merges_annotators
from harness.records import Message, Prompt
from harness.settings import PromptSettings

_NOTHING: tuple[Any, ...] = (None, "", [])
_UNFINISHED = re.compile(r"""(?:[:{\[(=]\s*["']?|```\w+\n?|<think>\s*)\Z""")
_FIGURE = re.compile(r"<img_\d+>")  # in OlympiadBench's own files, which keep the images apart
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
        self.merges_annotators = False  # some record's spans are several people's answers

    def build(self, fields: dict[str, Any], values: Values, number: int) -> Prompt:
        """Makes a record's prompt. `values` are the `fields`, by their folded names."""
        layout = self._layout
        self._require_readable(fields, values)
        prompt_id = _id(values.get(layout.id or ""))
        if prompt_id is None:
            prompt_id = number
            self.numbered += 1
        choices = layout.choices.of(values) if layout.choices else None
        if layout.choices and choices is None and not self._settings.header:
            raise InputError("it has no choices, so it may be a title and not a question.")
        letters: tuple[str, ...] = ()
        if layout.right_and_wrong:
            choices, letters = layout.right_and_wrong.shuffled(values, str(prompt_id))
        transcript = self._transcript(values, choices)
        answer_prefix = self._answer_prefix(values, transcript)
        self._note_traits(transcript)
        input_text = _optional_text(values, layout.input)
        turns = [Message(text, input_text) for text in transcript.asked]
        turns[-1] = replace(turns[-1], answer_prefix=answer_prefix)
        if isinstance(layout.prompt, str):  # a format string places the choices and the context itself
            turns[-1] = self._with_choices(turns[-1], choices)
            turns[0] = self._with_context(turns[0], values)
        references = self._turn_references(values, transcript)
        if letters and layout.reference:
            references[-1] = letters
        else:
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
        if "final_answer" in values and self._settings.field is None:
            figure = _FIGURE.search(f"{values.get('context')} {values.get('question')}")
            if figure:
                raise InputError(f"it has {figure[0]}, and only text is supported. prompts.field runs the text alone.")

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
            transcript.references[-1:] = [()] if transcript.references else []
            return prefix
        return _optional_text(values, self._layout.answer_prefix) or ""

    def _with_choices(self, message: Message, choices: Choices | None) -> Message:
        # A question that lists shuffled choices has them in another order.
        if choices is None or (self._layout.choices and choices.are_shown_in(message.whole)):
            return message
        if message.input:  # which follows the instruction
            return replace(message, input=with_lettered(message.input, choices))
        return replace(message, text=with_lettered(message.text, choices))

    def _with_context(self, message: Message, values: Values) -> Message:
        name = self._layout.context or ""
        context = _optional_text({name: context_text(values.get(name))}, name)
        if context is None:
            return message
        text = message.text
        joint = "" if context[-1].isspace() or not text or text[0].isspace() else "\n\n"
        return replace(message, text=context + joint + text, context_end=len(context), is_split=True)

    def _turn_references(self, values: Values, transcript: Transcript) -> list[tuple[str, ...]]:
        """Gives each turn's references: those in the reference field, or else its recorded answer."""
        recorded = transcript.references or list(map(alternatives, transcript.answers))
        if self._settings.reference_field == NONE:
            recorded = [()] * len(recorded)
        name = self._layout.reference
        stated = values.get(name or "")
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
        if choices and layout.choices and layout.choices.key != NONE:
            spare = values.get(layout.spare_key or "")
            if not references and layout.choices.is_labelled(values, spare):
                return (ChoiceFields(layout.choices.names).letter(str(spare), choices),)
            return tuple(layout.choices.letter(reference, choices) for reference in references)
        if references[1:] and str(values.get("is_multiple_answer")).casefold() == "true":  # as in OlympiadBench
            return (all_of(references),)
        more = from_cell(values.get(layout.more_references or ""))
        if not more or more == "[]":
            return references
        others = more.split(";") if isinstance(more, str) else alternatives(more, layout.more_references)
        return tuple(dict.fromkeys([*references, *filter(None, map(str.strip, others))]))

    def _transcript(self, values: Values, choices: Choices | None) -> Transcript:
        prompt = self._layout.prompt
        if isinstance(prompt, str):
            if prompt not in values:
                raise InputError(f"it has no {prompt}, which other records have.")
            return self._read_field(prompt, values)
        if self._layout.choice_names:
            placeholders = ChoiceFields(self._layout.choice_names).placeholders_in(prompt)
            values = {**values, **dict.fromkeys(placeholders, choices.lettered() if choices else "")}
        return _user_turns(prompt.fill(values))

    def _read_field(self, name: str, values: Values) -> Transcript:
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


def _optional_text(values: Values, name: str | None) -> str | None:
    value = values.get(name or "")
    return None if value is None or not str(value).strip() else as_text(value, name)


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
    return unicodedata.normalize("NFC", as_text(value, "category").strip()) or None


def _history(value: Any) -> tuple[tuple[Message, str], ...]:
    """Reads earlier turns, as Alpaca files give them."""
    pairs = [] if value in _NOTHING else parsed_cell(value)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs
    ):
        raise InputError('history must be a list of pairs: [["Question", "Answer"]].')
    return tuple((Message(asked), answer) for asked, answer in pairs)
