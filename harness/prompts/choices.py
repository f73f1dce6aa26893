"""A multiple-choice record: where its choices are, and which of them its reference means."""

import itertools
import re
import string
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.files.data_files import folded
from harness.files.text import text_sha256
from harness.metrics.marks.choices import shown_choices
from harness.metrics.marks.texts import normalised
from harness.prompts.field_values import FormatString, Values, parsed_cell
from harness.wording import Note

CHOICE_LISTS = ("choices", "options", "answer_choices", "answer_options", "endings")
_COLUMN = re.compile(r"((?:choice|option|opt|op|answer|ans|alternative)?)[-_.]?\(?([a-z]|\d{1,2})[).]?")
_LETTERS = string.ascii_uppercase
_LEADING_LETTER = r"\s*\(?{}\s?[).:]\s*"
_KEYS = ("from_0", "from_1", "text")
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

_WRONG = re.compile(r"(?:incorrect|wrong|distractor)(?:_?(?:answer|option|choice))?s?(?P<mark>_?\d+|_[a-z])?")


@dataclass(frozen=True)
class Choices:
    texts: Sequence[str]
    labels: Sequence[str] = ()  # as the record gives them

    def lettered(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(_LETTERS, self.texts, strict=False))

    def are_shown_in(self, question: str) -> bool:
        """Tells whether a question lists these choices. It may as well list statements that they refer to."""
        shown = shown_choices(question)
        pairs = [(letter, text.partition("\n")[0]) for letter, text in zip(_LETTERS, self.texts, strict=False)]
        if all(normalised(text) in ("", letter.lower()) for letter, text in pairs):  # the field has only the letters
            return bool(shown)
        return any(normalised(text) == normalised(shown[letter]) for letter, text in pairs if letter in shown)

    def added_to(self, question: str) -> str:
        return f"{question.rstrip()}\n{self.lettered()}\nAnswer:"

    def letter(self, reference: str, key: str = "auto") -> str:
        """`key` says how to read a reference that is no label, as prompts.choice_key does."""
        index = self._label_index(reference) if key != "text" else None
        if index is None:
            index = self.index(reference, key)
        if index is None:
            raise InputError(f"its answer {reference!r:.40} is none of its {len(self.texts)} choices.")
        return _LETTERS[index]

    def is_label(self, reference: Any) -> bool:
        return self._label_index(_text(reference)) is not None

    def index(self, reference: str, key: str) -> int | None:
        """Reads a reference as a choice's text, or as its number."""
        reference = reference.strip()
        if key in ("auto", "text"):
            equal = [index for index, text in enumerate(self.texts) if text == reference]
            alike = [index for index, text in enumerate(self.texts) if text.casefold() == reference.casefold()]
            same_number = [index for index, text in enumerate(self.texts) if f"{text}.0" == reference]
            return next(iter(equal + alike + same_number), None)
        number = re.fullmatch(r"(\d{1,2})(?:\.0)?", reference)
        if number is None:
            return None
        index = int(number[1]) - (1 if key == "from_1" else 0)
        return index if 0 <= index < len(self.texts) else None

    def _label_index(self, reference: str) -> int | None:
        """Reads a reference that is a choice's label or letter, alone or before that choice's text."""
        reference = reference.strip()
        if reference in self.labels:
            return self.labels.index(reference)
        match = re.fullmatch(r"(?:(?:option|choice)[ _]?)?\(?([a-z])(?:[).:]\s*(.*))?", reference, re.IGNORECASE)
        if match is None or not match[1].isascii():
            return None
        index = _LETTERS.index(match[1].upper())
        return index if index < len(self.texts) and match[2] in (None, "", self.texts[index]) else None


class Answered(NamedTuple):
    """A record that names its right choice."""

    values: Values
    answer: Any
    choices: Choices | None


def read_choices(values: Values, names: Sequence[str]) -> Choices | None:
    """`names` are one field that lists the choices, or a column for each."""
    if len(names) == 1:
        return _from_list(parsed_cell(values.get(names[0])))
    cells = [values.get(name) for name in names]
    while cells and _text(cells[-1]) == "":  # a question with fewer choices
        cells.pop()
    return _from_list(cells)


def shuffle_choices(values: Values, names: Sequence[str], prompt_id: str) -> tuple[Choices, tuple[str, ...]]:
    """Mixes the right answer, in the first field, with the wrong ones, as GPQA needs. A record may repeat it there.

    The result also has the right letters. The order goes by a hash of the id, so it is the same under any seed,
    selection and version of Python.
    """
    first, *cells = (values.get(name) for name in names)
    listed = parsed_cell(cells[0]) if len(cells) == 1 else cells
    answers = [first, *(listed if isinstance(listed, list) else cells)]
    if any(isinstance(answer, dict | list) for answer in answers):
        raise InputError("its right answer or a wrong one is not text.")
    right, *wrong = map(_text, answers)
    texts = [right, *filter(None, wrong)]
    if not right:
        raise InputError(f"its {names[0]} is empty, so none of its choices is right.")
    if not 2 <= len(texts) <= len(_LETTERS):
        raise InputError(f"it has {len(texts) - 1} wrong answers, and needs 1 to {len(_LETTERS) - 1}.")
    order = sorted(range(len(texts)), key=lambda index: text_sha256(f"{prompt_id} {index}"))
    texts = [texts[index] for index in order]
    return Choices(texts), tuple(letter for letter, text in zip(_LETTERS, texts, strict=False) if text == right)


def placeholders(format_string: FormatString, names: Sequence[str]) -> set[str]:
    """The fields of a format string that stand for the lettered lines of the choices in `names`."""
    return format_string.whole_fields & {"choices", *names} & set(CHOICE_LISTS)


def find_choices(records: Sequence[Values], names: Collection[str], has_header: bool) -> tuple[str, ...]:
    """Finds the fields of the choices among `names`."""
    candidates = [(name,) for name in CHOICE_LISTS if name in names] + _column_runs(names)
    if not has_header and len(names) > 1:
        candidates = [tuple(names)]
    return next((fields for fields in candidates if any(read_choices(values, fields) for values in records)), ())


def find_wrong_answers(records: Sequence[Values], names: Collection[str]) -> tuple[str, ...]:
    """Finds numbered columns of wrong answers, or a list of them. One text alone may be anything."""
    matches = [match for match in map(_WRONG.fullmatch, sorted(names)) if match]
    numbered = tuple(match[0] for match in matches if match["mark"])
    lists = (
        match[0] for match in matches if any(isinstance(parsed_cell(values.get(match[0])), list) for values in records)
    )
    return numbered or tuple(lists)[:1]


def find_choice_key(names: tuple[str, ...], answered: Sequence[Answered], warn: Note) -> str | None:
    """Settles prompts.choice_key for a whole file. None means that its references do not point at choices."""
    rows = [(_text(answer), choices) for _, answer, choices in answered if choices]
    unlabelled = [(answer, choices) for answer, choices in rows if not choices.is_label(answer)]
    if not unlabelled:
        return "auto"
    indices = {key: [choices.index(answer, key) for answer, choices in unlabelled] for key in _KEYS}
    unexplained = min(found.count(None) for found in indices.values())
    if 2 * unexplained > len(rows):
        return None
    best = [key for key in _KEYS if indices[key].count(None) == unexplained]
    if best == ["text"] and all(choices.index(answer, "text") is not None for answer, choices in rows):
        return "text"  # though some may be letters
    if all(indices[key] == indices[best[0]] for key in best):
        return "auto" if "text" in best else best[0]
    return _likeliest_key(names, best, answered, warn)


def is_letter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isalpha()


def _likeliest_key(names: tuple[str, ...], keys: Sequence[str], answered: Sequence[Answered], warn: Note) -> str:
    """Picks among the keys that fit equally well, or asks the user."""

    def has_fields(choices: str, key: str, *others: str) -> bool:
        return names == (choices,) and all(
            type(answer) is int and values.get(key) == answer and values.keys() >= set(others)
            for values, answer, _ in answered
        )

    first_number = re.search(r"[01](?=\W*$)", names[0]) if len(names) > 1 else None
    if first_number and f"from_{first_number[0]}" in keys and "text" not in keys and _COLUMN.fullmatch(names[0]):
        return f"from_{first_number[0]}"  # as the columns count
    if "from_0" in keys and any(has_fields(*fields) for fields in _FROM_0):
        return "from_0"
    if "text" not in keys and len(answered) <= _FEW_ANSWERS and has_fields("choices", "answer"):
        warn("its answers count from 0, as MMLU's do, so that 1 is B. If 1 is A, add prompts.choice_key=from_1.")
        return "from_0"
    options = " or ".join(f"prompts.choice_key={key}" for key in keys)
    raise InputError(
        "its answers are numbers. Do they count the choices from 0 or from 1, or are they a choice's text? "
        f"Say so by {options}."
    )


def _column_runs(names: Collection[str]) -> list[tuple[str, ...]]:
    """The columns that count up, such as A to D, or choice0 to choice3."""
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


def _text(value: Any) -> str:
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
    if not isinstance(value, list) or not 2 <= len(value) <= len(_LETTERS):
        return None
    if any(isinstance(item, dict | list) for item in value):
        return None
    texts = list(map(_text, value))
    letters = [re.match(_LEADING_LETTER.format(letter), text) for letter, text in zip(_LETTERS, texts, strict=False)]
    if all(letters):
        texts = [text[letter.end() :] for text, letter in zip(texts, letters, strict=True) if letter]
    return Choices(texts, list(map(_text, labels)))
