"""A multiple-choice record: where its choices are, and which of them its reference means."""

import itertools
import re
import string
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError
from harness.files.reader import folded
from harness.files.text import text_sha256
from harness.metrics.marks.choices import shown_choices
from harness.metrics.marks.texts import normalised
from harness.prompts.field_values import FormatString, parsed_cell
from harness.wording import Note

LISTS = ("choices", "options", "answer_choices", "answer_options", "endings")
_COLUMN = re.compile(r"((?:choice|option|opt|op|answer|ans|alternative)?)[-_.]?\(?([a-z]|\d{1,2})[).]?")
LETTERS = string.ascii_uppercase
_LEADING_LETTER = r"\s*\(?{}\s?[).:]\s*"
# Layouts that are known to count from 0: the field of the choices, that of the answer, and any that tell the benchmark.
_FROM_0 = (
    ("choices", "answer", "subject"),  # MMLU, ScienceQA
    ("endings", "label"),  # HellaSwag
    ("options", "answer_index"),  # MMLU-Pro
    ("choices", "answer_index"),  # MuSR
    ("choices", "gold"),  # lm-evaluation-harness
)
# A file with MMLU's `choices` and `answer` alone may be anyone's. Only one this small lacks a 0 by mere chance.
_FEW_ANSWERS = 5

Values = Mapping[str, Any]  # a record's, by folded name
Answered = Sequence[tuple[Values, Any]]  # each record that names its right choice, with that answer


@dataclass(frozen=True)
class Choices:
    texts: Sequence[str]
    labels: Sequence[str] = ()  # as the record gives them

    def lettered(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def are_shown_in(self, question: str) -> bool:
        """Tells whether a question lists these choices. It may as well list statements that they refer to."""
        shown = shown_choices(question)
        pairs = [(letter, text.partition("\n")[0]) for letter, text in zip(LETTERS, self.texts, strict=False)]
        if all(normalised(text) in ("", letter.lower()) for letter, text in pairs):  # the field has only the letters
            return bool(shown)
        return any(normalised(text) == normalised(shown[letter]) for letter, text in pairs if letter in shown)


@dataclass(frozen=True)
class ChoiceFields:
    names: tuple[str, ...]  # one field that lists them, or a column for each
    key: str = "auto"  # how to read a reference that is no label; see prompts.choice_key

    def of(self, values: Values) -> Choices | None:
        if len(self.names) == 1:
            return _from_list(parsed_cell(values.get(self.names[0])))
        cells = [values.get(name) for name in self.names]
        while cells and choice_text(cells[-1]) == "":  # a question with fewer choices
            cells.pop()
        return _from_list(cells)

    def placeholders_in(self, format_string: FormatString) -> set[str]:
        """Gives the fields of a format string that stand for the lettered lines."""
        return format_string.whole_fields & {"choices", *self.names} & set(LISTS)

    def answers_with_choices(self, answered: Answered) -> list[tuple[Any, Choices]]:
        """Pairs each answer with its record's choices, and leaves out the records that have none."""
        pairs = [(answer, self.of(values)) for values, answer in answered]
        return [(answer, choices) for answer, choices in pairs if choices is not None]

    def is_labelled(self, values: Values, reference: Any) -> bool:
        """Tells whether a reference is the letter or the label of one of the record's choices."""
        choices = self.of(values)
        return choices is not None and _labelled(choice_text(reference), choices) is not None

    def letter(self, reference: str, choices: Choices) -> str:
        index = _labelled(reference, choices) if self.key != "text" else None
        if index is None:
            index = _index(reference, choices, "text" if self.key == "auto" else self.key)
        if index is None:
            raise InputError(f"its answer {reference!r:.40} is none of its {len(choices.texts)} choices.")
        return LETTERS[index]


def with_lettered(question: str, choices: Choices) -> str:
    return f"{question.rstrip()}\n{choices.lettered()}\nAnswer:"


def find_choices(records: Sequence[Values], names: Collection[str], has_header: bool) -> ChoiceFields | None:
    """Finds the choices among the fields `names`."""
    candidates = [(name,) for name in LISTS if name in names] + _column_runs(names)
    if not has_header and len(names) > 1:
        candidates = [tuple(names)]
    found = map(ChoiceFields, candidates)
    return next((fields for fields in found if any(map(fields.of, records))), None)


def with_key(fields: ChoiceFields, answered: Answered, choice_key: str, note: Note) -> ChoiceFields | None:
    """Settles for the whole file how its references point at choices. It gives None if they do not."""
    if choice_key != "auto":
        return ChoiceFields(fields.names, choice_key)
    rows = [(choice_text(answer), choices) for answer, choices in fields.answers_with_choices(answered)]
    unlabelled = [(answer, choices) for answer, choices in rows if _labelled(answer, choices) is None]
    if not unlabelled:
        return ChoiceFields(fields.names)
    readings = {key: [_index(*row, key) for row in unlabelled] for key in ("from_0", "from_1", "text")}
    fitting = {key: len(indices) - indices.count(None) for key, indices in readings.items()}
    most = max(fitting.values())
    unexplained = len(unlabelled) - most
    if 2 * unexplained > len(rows):
        return None
    best = [key for key, count in fitting.items() if count == most]
    if best == ["text"] and all(_index(*row, "text") is not None for row in rows):  # though some may be letters
        return ChoiceFields(fields.names, "text")
    if all(readings[key] == readings[best[0]] for key in best):
        return ChoiceFields(fields.names, "auto" if "text" in best else best[0])
    return ChoiceFields(fields.names, _likeliest(fields, best, answered, note))


def is_letter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isalpha()


def _likeliest(fields: ChoiceFields, keys: Sequence[str], answered: Answered, note: Note) -> str:
    """Picks among the values of prompts.choice_key that fit equally well, or asks the user."""
    first_number = re.search(r"[01](?=\W*$)", fields.names[0]) if len(fields.names) > 1 else None
    if first_number and f"from_{first_number[0]}" in keys and "text" not in keys and _COLUMN.fullmatch(fields.names[0]):
        return f"from_{first_number[0]}"  # as the columns count
    if "from_0" in keys and any(_has_layout(fields, answered, *names) for names in _FROM_0):
        return "from_0"
    if "text" not in keys and len(answered) <= _FEW_ANSWERS and _has_layout(fields, answered, "choices", "answer"):
        note("its answers count from 0, as MMLU's do, so that 1 is B. If 1 is A, add prompts.choice_key=from_1.")
        return "from_0"
    options = " or ".join(f"prompts.choice_key={key}" for key in keys)
    raise InputError(
        "its answers are numbers. Do they count the choices from 0 or from 1, or are they a choice's text? "
        f"Say so by {options}."
    )


def _has_layout(fields: ChoiceFields, answered: Answered, choices: str, key: str, *others: str) -> bool:
    return fields.names == (choices,) and all(
        type(answer) is int and values.get(key) == answer and values.keys() >= set(others)
        for values, answer in answered
    )


def _column_runs(names: Collection[str]) -> list[tuple[str, ...]]:
    """Gives the columns that count up, such as A to D, or choice0 to choice3."""
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        match = _COLUMN.fullmatch(name)
        if match:
            by_prefix[match[1]][match[2]] = name
    runs = []
    for columns in by_prefix.values():
        for marks in (string.ascii_lowercase, range(26), range(1, 27)):
            unbroken = itertools.takewhile(columns.__contains__, map(str, marks))
            runs.append(tuple(columns[mark] for mark in unbroken))
    return sorted((run for run in runs if len(run) > 1), key=len, reverse=True)


def choice_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()


def _from_list(value: Any) -> Choices | None:
    labels: Any = ()
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC on the hub
        labels = value.get("label") or ()
        value = value["text"]
    elif isinstance(value, dict):
        labels = [label for label, text in value.items() if text is not None]
        if not any(len(run) == len(labels) for run in _column_runs(list(map(folded, labels)))):
            return None  # its keys do not count up, so it holds such data as a request's settings
        value = [value[label] for label in labels]
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):  # ARC
        labels = [item.get("label") for item in value]
        value = [item["text"] for item in value]
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        return None
    if any(isinstance(item, dict | list) for item in value):
        return None
    texts = list(map(choice_text, value))
    letters = [re.match(_LEADING_LETTER.format(letter), text) for letter, text in zip(LETTERS, texts, strict=False)]
    if all(letters):
        texts = [text[letter.end() :] for text, letter in zip(texts, letters, strict=True) if letter]
    return Choices(texts, list(map(choice_text, labels)))


def _labelled(reference: str, choices: Choices) -> int | None:
    """Reads a reference that is a choice's label or letter, alone or before that choice's text."""
    if reference.strip() in choices.labels:
        return choices.labels.index(reference.strip())
    match = re.fullmatch(r"(?:(?:option|choice)[ _]?)?\(?([a-z])(?:[).:]\s*(.*))?", reference.strip(), re.IGNORECASE)
    if match is None or not match[1].isascii():
        return None
    index = LETTERS.index(match[1].upper())
    return index if index < len(choices.texts) and match[2] in (None, "", choices.texts[index]) else None


def _index(reference: str, choices: Choices, key: str) -> int | None:
    reference = reference.strip()
    if key == "text":
        equal = [index for index, text in enumerate(choices.texts) if text == reference]
        alike = [index for index, text in enumerate(choices.texts) if text.casefold() == reference.casefold()]
        same_number = [index for index, text in enumerate(choices.texts) if f"{text}.0" == reference]
        return next(iter(equal + alike + same_number), None)
    number = re.fullmatch(r"(\d{1,2})(?:\.0)?", reference)
    if number is None:
        return None
    first = 1 if key == "from_1" else 0
    index = int(number[1]) - first
    return index if 0 <= index < len(choices.texts) else None


# ~ Choices that a file keeps as a right answer and wrong ones, as GPQA's does.


_WRONG = re.compile(r"(?:incorrect|wrong|distractor)(?:_?(?:answer|option|choice))?s?(?P<mark>_?\d+|_[a-z])?")


@dataclass(frozen=True)
class RightAndWrong:
    right: str
    wrong: tuple[str, ...]  # one field that lists them, or a column for each

    @property
    def names(self) -> tuple[str, ...]:
        return (self.right, *self.wrong)

    def shuffled(self, values: Values, prompt_id: str) -> tuple[Choices, tuple[str, ...]]:
        """Gives the choices and the letters of the right one, which a record may repeat among the wrong.

        The order goes by a hash of the id, so it is the same under any seed, selection and version of Python.
        """
        cells = [values.get(name) for name in self.wrong]
        listed = parsed_cell(cells[0]) if len(cells) == 1 else cells
        answers = [values.get(self.right), *(listed if isinstance(listed, list) else cells)]
        if any(isinstance(answer, dict | list) for answer in answers):
            raise InputError("its right answer or a wrong one is not text.")
        right, *wrong = map(choice_text, answers)
        texts = [right, *filter(None, wrong)]
        if not right:
            raise InputError(f"its {self.right} is empty, so none of its choices is right.")
        if not 2 <= len(texts) <= len(LETTERS):
            raise InputError(f"it has {len(texts) - 1} wrong answers, and needs 1 to {len(LETTERS) - 1}.")
        order = sorted(range(len(texts)), key=lambda index: text_sha256(f"{prompt_id} {index}"))
        texts = [texts[index] for index in order]
        return Choices(texts), tuple(letter for letter, text in zip(LETTERS, texts, strict=False) if text == right)


def find_wrong_answers(names: Collection[str], records: Sequence[Values]) -> tuple[str, ...]:
    """Finds numbered columns of wrong answers, or a list of them. One text alone may be anything."""
    matches = [match for match in map(_WRONG.fullmatch, sorted(names)) if match]
    numbered = tuple(match[0] for match in matches if match["mark"])
    lists = (
        match[0] for match in matches if any(isinstance(parsed_cell(values.get(match[0])), list) for values in records)
    )
    return numbered or tuple(lists)[:1]
