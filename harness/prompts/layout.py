"""The part that each field of a file plays in its prompts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

from harness.errors import InputError
from harness.files.reader import LIST_FIELDS
from harness.files.tables import is_blank
from harness.metrics.marks.choices import shown_choices
from harness.prompts.choices import (
    LISTS,
    Answered,
    ChoiceFields,
    RightAndWrong,
    Values,
    find_choices,
    is_letter,
    with_key,
)
from harness.prompts.field_values import FormatString
from harness.settings import PromptSettings
from harness.wording import Note

NONE = "none"  # as id_field or reference_field
HOW_TO_NAME = "Name the field that holds the prompt by prompts.field=NAME, or join several by prompts.format."


@dataclass(frozen=True)
class Layout:
    """Each field by its folded name, or None where the file has none."""

    prompt: str | FormatString
    input: str | None
    id: str | None
    category: str | None
    unsupported: tuple[str, ...]
    reference: str | None = None
    system: str | None = None
    history: str | None = None
    context: str | None = None
    answer_prefix: str | None = None
    max_new_tokens: str | None = None
    more_references: str | None = None  # as a list, or parted by semicolons as in TruthfulQA
    choices: ChoiceFields | None = None
    spare_key: str | None = None  # names the right choice by its letter, where a record's reference is empty
    right_and_wrong: RightAndWrong | None = None  # in place of `choices`
    still_meta: frozenset[str] = frozenset()  # have a part, and stay meta columns too, as released

    @property
    def choice_names(self) -> tuple[str, ...]:
        fields = self.choices or self.right_and_wrong
        return fields.names if fields else ()

    @property
    def taken(self) -> frozenset[str]:
        """The fields that do not go to the tables as meta columns."""
        names = (self.prompt, self.input, self.id, self.category, self.reference, self.system, self.history)
        return frozenset(name for name in names if isinstance(name, str)) - self.still_meta

    @property
    def used(self) -> frozenset[str]:
        """The fields that have an effect."""
        added = (self.context, self.answer_prefix, self.max_new_tokens, self.more_references, self.spare_key)
        formatted = () if isinstance(self.prompt, str) else self.prompt.names
        return self.taken | self.still_meta | {*filter(None, added), *formatted, *self.choice_names}


# ~ Decides whether a file's prompts show lettered choices, and which field names the right one.


_NAMED_AS_CHOICE = re.compile(r"choice|opt|opa|alternative")
_OPERANDS = (("a", "b"), ("a", "b", "c"))


def with_choices(
    layout: Layout,
    names: Sequence[str],
    records: Sequence[Values],
    settings: PromptSettings,
    key_field: str | None,
    warn: Note,
) -> Layout:
    """Adds the choices among the fields `names`, if the prompt shows them. `key_field` may hold the right one."""
    fields = find_choices(records, [name for name in names if name != key_field], settings.header)
    answered = [(values, values[key_field]) for values in records if key_field and _is_key(values.get(key_field))]
    if fields is not None and not settings.header and not settings.reference_field and settings.field is None:
        _require_key_last(fields, records, answered)
    if fields is not None and _are_choices(fields, answered, settings):
        if settings.reference_field == NONE:
            key_field = None
            answered = []
        adds_letters = _adds_letters(layout.prompt, fields, settings)
        has_typed_letters = not adds_letters and typed_letter_count(layout.prompt, records) > 0
        if has_typed_letters and settings.header and settings.choice_key == "auto":
            return _with_typed_letters(layout, fields, answered, warn)
        if adds_letters or has_typed_letters:
            settled = with_key(fields, answered, settings.choice_key, warn)
            if settled:
                return replace(layout, choices=settled, reference=key_field)
            if fields.names[0] in LISTS:
                warn(f"most of its answers in {key_field} are none of the choices.")
                return replace(layout, choices=replace(fields, key=NONE))
    if not settings.header and settings.field is None and settings.format is None and key_field:
        raise InputError(
            f"its last column does not name one of the columns before it as the right choice.\n{HOW_TO_NAME}"
        )
    if settings.choice_key != "auto":
        raise InputError("prompts.choice_key would have no effect, since the prompts show no lettered choices.")
    return layout


def with_right_and_wrong(layout: Layout, fields: RightAndWrong, settings: PromptSettings) -> Layout:
    """Adds choices that are shuffled, if the prompt shows them."""
    if not _adds_letters(layout.prompt, ChoiceFields(fields.names), settings):
        return layout
    if settings.choice_key != "auto":
        raise InputError(f"prompts.choice_key would have no effect, since {fields.right} holds the answer itself.")
    return replace(layout, right_and_wrong=fields, reference=None if settings.reference_field == NONE else fields.right)


def _is_key(value: Any) -> bool:
    return not is_blank(value) and not isinstance(value, dict | list)


def _require_key_last(fields: ChoiceFields, records: Sequence[Values], answered: Answered) -> None:
    """Refuses a column of letters among the choices. A number after it, such as a level, would pass for the key."""
    lettered = [name for name in fields.names if all(is_letter(values.get(name)) for values in records)]
    if len(lettered) == 1 and not all(is_letter(answer) for _, answer in answered):
        raise InputError(
            f"{lettered[0]} holds letters, and is not its last column. Name the column of the right choices, "
            f"as in prompts.reference_field={lettered[0]}."
        )


def _are_choices(fields: ChoiceFields, answered: Answered, settings: PromptSettings) -> bool:
    """Tells whether the fields are choices.

    Columns that count up may also be a sum's operands, or several models' answers. Then the key must tell.
    """
    first = fields.names[0]
    if first in LISTS or _NAMED_AS_CHOICE.match(first) or settings.choice_key != "auto":
        return True
    are_lettered = 2 * sum(fields.is_labelled(*pair) for pair in answered) > len(answered)
    if not settings.header:
        return bool(answered) and (are_lettered or settings.field is None)
    if fields.names in _OPERANDS or len(fields.names) == 2:
        return are_lettered
    if not answered:
        return first.strip("().") == "a"
    rows = [choices.texts for _, choices in fields.answers_with_choices(answered)]
    return are_lettered or 2 * sum(len(set(texts)) == len(texts) for texts in rows) > len(rows)


def _adds_letters(prompt: str | FormatString, fields: ChoiceFields, settings: PromptSettings) -> bool:
    if isinstance(prompt, str):
        return (settings.field is None or not settings.header) and prompt not in LIST_FIELDS
    return bool(fields.placeholders_in(prompt))


def typed_letter_count(prompt: str | FormatString, records: Sequence[Values]) -> int:
    """Counts the choices whose letters the user has written into prompts.format."""
    try:
        return len(shown_choices(prompt.fill(records[0]))) if isinstance(prompt, FormatString) else 0
    except InputError:
        return 0


def _with_typed_letters(layout: Layout, fields: ChoiceFields, answered: Answered, warn: Note) -> Layout:
    """Settles the references where the user's format string letters the choices.

    The references stay as they are written, unless they plainly count the choices, which no answer would match.
    """
    if layout.reference is None:
        return layout
    settled = with_key(fields, answered, "auto", warn)
    if settled is None:
        return layout
    rows = [(str(answer).strip(), choices) for answer, choices in fields.answers_with_choices(answered)]
    has_numbered_labels = any(answer.isdigit() and answer in choices.labels for answer, choices in rows)
    if settled.key in ("from_0", "from_1") or has_numbered_labels:
        return replace(layout, choices=settled)
    if any(answer in choices.texts and not is_letter(answer) for answer, choices in rows):
        warn("its references are the choices' texts. To mark the answers by their letter, add prompts.choice_key=text.")
    return layout


# ~ Finds the question in a table that has no header, which may have an id before it.


FEWEST_COLUMNS = 4  # a question, two choices and the right one
_NUMBERED = re.compile(r"[A-Za-z_#-]*(\d{1,18})[.)]?")
_LABEL = re.compile(r"[\w./#-]+", re.ASCII)
_QUESTION_MARKS = ("?", "\N{FULLWIDTH QUESTION MARK}")


def filled_columns(names: Sequence[str], records: Sequence[Values]) -> list[str]:
    return [name for name in names if not all(is_blank(record.get(name)) for record in records)]


def find_question(columns: Sequence[str], records: Sequence[Values]) -> tuple[str | None, str]:
    """Gives the column of the ids, if there is one, and that of the questions."""
    if len(columns) < FEWEST_COLUMNS:
        return None, columns[0]
    cells = [_cells(name, records) for name in columns[:-1]]
    if _is_question(cells[0], cells[1:]):
        return None, columns[0]
    may_have_ids = len(columns) > FEWEST_COLUMNS and _are_ids(cells[0]) and _is_question(cells[1], cells[2:])
    if may_have_ids and (_counts_up(cells[0]) or _stands_out(cells[1], cells[2:])):
        return columns[0], columns[1]
    raise InputError(
        f"its first column holds {cells[0][0]!r:.40}, which may not be a question. "
        f"Name the column of the questions, as in prompts.field={columns[1]}. The choices follow that column."
    )


def _cells(name: str, records: Sequence[Values]) -> list[str]:
    return [str(record[name]).strip() for record in records if not is_blank(record.get(name))]


def _is_question(column: Sequence[str], later: Sequence[Sequence[str]]) -> bool:
    if all(map(_NUMBERED.fullmatch, column)):
        return False
    if not _asks(column) and any(map(_asks, later)):
        return False
    return not (all(map(_LABEL.fullmatch, column)) and _stands_out(later[0], later[1:]))


def _asks(column: Sequence[str]) -> bool:
    return 2 * sum(cell.endswith(_QUESTION_MARKS) for cell in column) >= len(column)


def _stands_out(column: Sequence[str], later: Sequence[Sequence[str]]) -> bool:
    """Tells whether a column is unlike the choices after it, as a question is."""
    if not later:
        return False
    is_longer = fmean(map(len, column)) > 2 * max(fmean(map(len, choices)) for choices in later)
    return is_longer or (_asks(column) and not any(map(_asks, later)))


def _are_ids(column: Sequence[str]) -> bool:
    return len(set(column)) == len(column) and all(re.fullmatch(r"\S*\d\S*", cell) for cell in column)


def _counts_up(column: Sequence[str]) -> bool:
    numbers = [int(match[1]) for match in map(_NUMBERED.fullmatch, column) if match]
    return len(numbers) == len(column) > 1 and all(later == number + 1 for number, later in pairwise(numbers))
