"""Finds which of a file's fields hold the prompt, its id, its reference, its choices and so on."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from shlex import quote
from statistics import fmean
from typing import Any

from harness.errors import InputError
from harness.files.data_files import LIST_FIELDS, WEAK_FIELDS, folded, is_blank
from harness.metrics.marks.choices import shown_choices
from harness.prompts.choices import (
    CHOICE_LISTS,
    Answered,
    find_choice_key,
    find_choices,
    find_wrong_answers,
    is_letter,
    placeholders,
    read_choices,
)
from harness.prompts.field_values import FormatString, Values, is_answer_object
from harness.prompts.nesting import QUESTIONS
from harness.settings import PromptSettings
from harness.wording import Note, suggest

NONE = "none"  # as id_field or reference_field
HOW_TO_NAME = "Name the field that holds the prompt by prompts.field=NAME, or join several by prompts.format."

_TEXT_FIELDS = ("prompt", "question", "instruction", "text")
_IDS = ("question_id", "id", "task_id", "prompt_id")
_REFERENCES = (
    *("reference", "references", "answer", "answers", "output", "response", "completion", "target"),
    *("canonical_solution", "solution"),
)
# Benchmarks' own names, which count only where a file has none of those above.
_OTHER_IDS = ("unique_id", "uid", "custom_id", "key", "_id")
_OTHER_REFERENCES = (
    *("answerkey", "answer_key", "best_answer", "correct_answer", "ground_truth", "outputs"),
    *("final_answer", "answers_spans"),
)
# Other files use these names for other things, so each is the id only beside a field that tells its benchmark.
_IDS_BESIDE = {"record_id": "incorrect_answer_1", "query_id": "section_id", "questionid": "questionsource"}
_MORE_REFERENCES = {"best_answer": "correct_answers", "answer": "validated_answers"}  # TruthfulQA's and DROP's
_KEYS_OF_CHOICES = ("correct", "correct_option", "correct_choice", "answer_index", "label", "gold", "key")
_TAKE_A_CONTEXT = ("question", *WEAK_FIELDS)
_UNSUPPORTED = re.compile(r"(?:image|audio|video)(?:s|_?\d+)?|tools|functions")
_NAMED_AS_CHOICE = re.compile(r"choice|opt|opa|alternative")
_OPERANDS = (("a", "b"), ("a", "b", "c"))

# These are for a table that has no header.
_FEWEST_COLUMNS = 4  # a question, two choices and the right one
_NUMBERED = re.compile(r"[A-Za-z_#-]*(\d{1,18})[.)]?")
_LABEL = re.compile(r"[\w./#-]+", re.ASCII)
_QUESTION_MARKS = ("?", "\N{FULLWIDTH QUESTION MARK}")


@dataclass
class Layout:
    """Each field by its folded name, or None where the file has none."""

    prompt: str | FormatString
    input: str | None = None
    id: str | None = None
    category: str | None = None
    unsupported: tuple[str, ...] = ()
    reference: str | None = None
    system: str | None = None
    history: str | None = None
    context: str | None = None
    answer_prefix: str | None = None
    max_new_tokens: str | None = None
    more_references: str | None = None  # as a list, or parted by semicolons as in TruthfulQA
    choices: tuple[str, ...] = ()  # one field that lists them, or a column for each
    is_shuffled: bool = False  # the first of `choices` holds the right answer, and the others wrong ones
    choice_key: str | None = None  # as prompts.choice_key. None leaves the references as they are written
    spare_key: str | None = None  # names the right choice by its letter, where a record's reference is empty
    # An id or a reference under a benchmark's own name stays in `meta` too, which is part of a run's id.
    still_meta: frozenset[str] = frozenset()

    @property
    def taken(self) -> frozenset[str]:
        """The fields that do not go to the tables as meta columns."""
        names = (self.prompt, self.input, self.id, self.category, self.reference, self.system, self.history)
        return frozenset(name for name in names if isinstance(name, str)) - self.still_meta

    @property
    def used(self) -> frozenset[str]:
        """The fields that have an effect."""
        added = (self.context, self.answer_prefix, self.max_new_tokens, self.more_references, self.spare_key)
        return self.taken | self.still_meta | {*filter(None, added), *self.prompt_fields, *self.choices}

    @property
    def prompt_fields(self) -> tuple[str, ...]:
        return (self.prompt,) if isinstance(self.prompt, str) else self.prompt.names


def prompt_names(settings: PromptSettings, of_lines: bool = False) -> tuple[str, ...]:
    """The fields of which a file must have one."""
    if settings.format is not None:
        return FormatString(settings.format).names
    if settings.field:
        return (folded(settings.field),)
    names = (*_TEXT_FIELDS, *LIST_FIELDS)
    return names if of_lines else (*names, *WEAK_FIELDS)


def find_layout(
    fields: Iterable[str], records: Sequence[Values], settings: PromptSettings, scoring: bool, warn: Note
) -> Layout:
    finder = _LayoutFinder(fields, records, settings, warn)
    if not scoring:
        finder.add_answer_fields()
    layout = finder.layout
    usual = {*_IDS, *_REFERENCES, *finder.typed.values()}
    layout.still_meta = frozenset(filter(None, {layout.id, layout.reference} - usual))
    return layout


class _LayoutFinder:
    """Begins with the layout of the user's messages alone, which is all that scoring reads."""

    def __init__(self, fields: Iterable[str], records: Sequence[Values], settings: PromptSettings, warn: Note) -> None:
        self._spelled = {folded(name): name for name in fields}
        self._records = records
        self._settings = settings
        self._warn = warn
        # The filled columns of a table that has no header.
        self._columns = [] if settings.header else [name for name in self._spelled if self._is_filled(name)]
        # Under prompts.field or prompts.format, the benchmarks' names would change the ids of saved runs.
        self._knows_benchmarks = settings.field is None and settings.format is None
        self.typed: dict[str, str | None] = {}  # the field that each key names, or None where it is turned off
        for key in ("id_field", "category_field", "reference_field"):
            name = getattr(settings, key)
            if name is not None:
                self.typed[key] = None if name == NONE else self._named(key, name)

        layout = self.layout = self._find_prompt()
        self._is_of_turns = any(name in LIST_FIELDS for name in layout.prompt_fields)
        if settings.format is not None and self._is_of_turns and self.typed.get("reference_field"):
            raise InputError("prompts.format makes one turn of several, so their references no longer fit.")
        layout.input = self._first_free("input") if layout.prompt == "instruction" else None
        layout.id = self.typed.get("id_field", next((name for name in _IDS if name in self._spelled), layout.id))
        layout.category = self.typed.get("category_field", "category" if "category" in self._spelled else None)
        if self._knows_benchmarks:
            layout.unsupported = tuple(filter(_UNSUPPORTED.fullmatch, self._spelled))

    def add_answer_fields(self) -> None:
        layout = self.layout
        is_typed = "reference_field" in self.typed
        other_reference = self._first_filled(*filter(self._holds_references, _OTHER_REFERENCES))
        layout.reference = self._find_reference(other_reference)
        if layout.reference in _MORE_REFERENCES and not is_typed:
            layout.more_references = self._first_free(_MORE_REFERENCES[layout.reference])
        layout.system = self._first_free("system", "system_prompt")
        if "instruction" in layout.prompt_fields:
            layout.history = self._first_free("history")
        if self._holds_texts("answer_prefix"):
            layout.answer_prefix = self._first_free("answer_prefix")
        context = self._find_context()
        if context:
            layout.context = context if context != layout.prompt else None
            layout.max_new_tokens = self._first_free("max_new_tokens")
        self._add_choices(other_reference)
        if other_reference and layout.reference is None and not is_typed:
            name = self._spelled[other_reference]
            self._warn(f"the field {name} is not read as the references. prompts.reference_field={quote(name)} would.")

    def _find_prompt(self) -> Layout:
        """The layout also has the field of the ids, where that has no usual name."""
        if self._settings.format is not None:
            format_string = FormatString(self._settings.format)
            for name in format_string.names:
                if name != "choices":  # which also stands for choices that have a column each
                    self._named("format", name)
            return Layout(format_string)
        if self._settings.field:
            return Layout(self._named("field", self._settings.field))
        labels = (self.typed.get("id_field"), self.typed.get("category_field"))
        unlabelled = [name for name in self._columns if name not in labels]
        if len(unlabelled) == 1:
            return Layout(unlabelled[0])
        if len(unlabelled) >= _FEWEST_COLUMNS:
            return _find_question(unlabelled, self._records)
        names = (*_OTHER_IDS, *(name for name, beside in _IDS_BESIDE.items() if beside in self._spelled))
        return Layout(self._prompt_by_name(), id=next(filter(self._holds_ids, names), None))

    def _prompt_by_name(self) -> str:
        spelled = self._spelled
        for names in (LIST_FIELDS, _TEXT_FIELDS, WEAK_FIELDS):
            found = [name for name in names if name in spelled]
            # Alpaca's copy on the hub adds the rendered text.
            if len(found) == 1 or (found == ["instruction", "text"] and "input" in spelled):
                return found[0]
            if found:
                raise InputError(
                    f"{' and '.join(spelled[name] for name in found)} could each be the prompt.\n{HOW_TO_NAME}"
                )
        raise InputError(f"no field holds a prompt. Its fields are {', '.join(spelled.values())}.\n{HOW_TO_NAME}")

    def _find_context(self) -> str | None:
        prompt = self.layout.prompt
        if "context" in self.layout.prompt_fields:
            return "context"
        if prompt == QUESTIONS:
            return self._first_filled("context", "input")
        if not self._knows_benchmarks or not isinstance(prompt, str) or self._is_of_turns:
            return None
        if prompt in _TAKE_A_CONTEXT and self._holds_texts("context"):
            return "context"
        if not self._holds_texts("passage"):
            return None
        is_shown = all((values.get("passage") or "").strip() in str(values.get(prompt)) for values in self._records)
        return None if is_shown else self._first_free("passage")

    def _find_reference(self, other_reference: str | None) -> str | None:
        if self._settings.format is not None and self._is_of_turns:
            return None  # its references would be for other turns too
        names = list(_REFERENCES)
        if "solution" in self._spelled and self._holds_references("final_answer"):
            names.insert(names.index("solution"), "final_answer")  # beside which a solution is the working
        prompt = self.layout.prompt
        has_one_turn = isinstance(prompt, str) and not self._is_of_turns and self._holds_texts(prompt)
        if other_reference and self._knows_benchmarks and has_one_turn:
            names.append(other_reference)
        return self.typed.get("reference_field", self._first_filled(*names))

    def _add_choices(self, other_reference: str | None) -> None:
        """Adds the choices if the prompt shows them. A key is the field, or its value, that names the right one."""
        layout, settings = self.layout, self._settings
        key_field = self.typed.get("reference_field")
        other_keys = (other_reference, *_KEYS_OF_CHOICES)
        if settings.header:
            key_field = key_field or self._first_filled(layout.reference, *_REFERENCES, *other_keys)
            free = [name for name in self._spelled if name not in layout.taken]
        else:
            if key_field is None and len(self._columns) >= _FEWEST_COLUMNS:
                key_field = self._columns[-1]
            free = self._choice_columns(key_field)
        self._add_shuffled_choices(free, key_field)
        if layout.is_shuffled:
            return
        self._add_keyed_choices(free, key_field)
        if layout.choices:
            if "reference_field" not in self.typed and any(map(is_blank, self._column(key_field))):
                layout.spare_key = self._first_filled(*(name for name in other_keys if name != key_field))
        elif not settings.header and self._knows_benchmarks and key_field:
            raise InputError(
                f"its last column does not name one of the columns before it as the right choice.\n{HOW_TO_NAME}"
            )
        elif settings.choice_key != "auto":
            raise InputError("prompts.choice_key would have no effect, since the prompts show no lettered choices.")
        elif "choices" in layout.prompt_fields:
            self._named("format", "choices")

    def _choice_columns(self, key_field: str | None) -> list[str]:
        """The columns between the question and the key, in a table that has no header."""
        columns = self._columns
        shown = [name for name in self.layout.prompt_fields if name in columns]
        if not shown or key_field not in columns:
            return []
        letters = self._typed_letter_count()
        if letters:
            return shown[-letters:]
        between = columns[max(map(columns.index, shown)) + 1 : columns.index(key_field)]
        return [name for name in between if name not in self.layout.taken]

    def _add_shuffled_choices(self, free: Sequence[str], key_field: str | None) -> None:
        right = self.typed.get("reference_field") or self._first_free("correct_answer", "right_answer") or key_field
        wrong = find_wrong_answers(self._records, free)
        # TruthfulQA lists wrong answers too, and is asked without them.
        if not (right and wrong) or "best_answer" in self._spelled or find_choices(self._records, free, True):
            return
        if not self._adds_letters((right, *wrong)):
            return
        if self._settings.choice_key != "auto":
            raise InputError(f"prompts.choice_key would have no effect, since {right} holds the answer itself.")
        self.layout.choices = (right, *wrong)
        self.layout.is_shuffled = True
        self.layout.reference = None if self._settings.reference_field == NONE else right

    def _add_keyed_choices(self, free: Sequence[str], key_field: str | None) -> None:
        layout, settings = self.layout, self._settings
        names = find_choices(self._records, [name for name in free if name != key_field], settings.header)
        if not names:
            return
        answered = [
            Answered(values, key, read_choices(values, names))
            for values, key in zip(self._records, self._column(key_field), strict=True)
            if not is_blank(key) and not isinstance(key, dict | list)
        ]
        if not settings.header and not settings.reference_field and settings.field is None:
            self._require_key_last(names, answered)
        if not self._are_choices(names, answered):
            return
        if settings.reference_field == NONE:
            key_field, answered = None, []
        if not self._adds_letters(names):
            if not self._typed_letter_count():
                return
            if settings.header and settings.choice_key == "auto":
                self._add_typed_choices(names, answered)
                return
        key = find_choice_key(names, answered, self._warn) if settings.choice_key == "auto" else settings.choice_key
        if key:
            layout.choices, layout.choice_key, layout.reference = names, key, key_field
        elif names[0] in CHOICE_LISTS:
            self._warn(f"most of its answers in {key_field} are none of the choices.")
            layout.choices = names

    def _add_typed_choices(self, names: tuple[str, ...], answered: Sequence[Answered]) -> None:
        """Settles the references where the user's format string letters the choices.

        The references stay as they are written, unless they plainly count the choices, which no answer would match.
        """
        key = find_choice_key(names, answered, self._warn) if self.layout.reference else None
        if key is None:
            return
        rows = [(str(answer).strip(), choices) for _, answer, choices in answered if choices]
        if key in ("from_0", "from_1") or any(answer.isdigit() and answer in found.labels for answer, found in rows):
            self.layout.choices, self.layout.choice_key = names, key
        elif any(answer in choices.texts and not is_letter(answer) for answer, choices in rows):
            self._warn(
                "its references are the choices' texts. To mark the answers by their letter, "
                "add prompts.choice_key=text."
            )

    def _require_key_last(self, names: Sequence[str], answered: Sequence[Answered]) -> None:
        """Refuses a column of letters among the choices. A number after it, such as a level, would pass for the key."""
        lettered = [name for name in names if all(map(is_letter, self._column(name)))]
        if len(lettered) == 1 and not all(is_letter(record.answer) for record in answered):
            raise InputError(
                f"{lettered[0]} holds letters, and is not its last column. Name the column of the right choices, "
                f"as in prompts.reference_field={lettered[0]}."
            )

    def _are_choices(self, names: tuple[str, ...], answered: Sequence[Answered]) -> bool:
        """Columns that count up may also be a sum's operands, or several models' answers. Then the key must tell."""
        if names[0] in CHOICE_LISTS or _NAMED_AS_CHOICE.match(names[0]) or self._settings.choice_key != "auto":
            return True
        are_lettered = 2 * sum(choices.is_label(answer) for _, answer, choices in answered if choices) > len(answered)
        if not self._settings.header:
            return bool(answered) and (are_lettered or self._settings.field is None)
        if names in _OPERANDS or len(names) == 2:
            return are_lettered
        if not answered:
            return names[0].strip("().") == "a"
        rows = [record.choices.texts for record in answered if record.choices]
        return are_lettered or 2 * sum(len(set(texts)) == len(texts) for texts in rows) > len(rows)

    def _adds_letters(self, names: Sequence[str]) -> bool:
        """Tells whether the prompt gets lettered lines for the choices in these fields."""
        if isinstance(self.layout.prompt, FormatString):
            return bool(placeholders(self.layout.prompt, names))
        return (self._settings.field is None or not self._settings.header) and not self._is_of_turns

    def _typed_letter_count(self) -> int:
        """Counts the choices whose letters the user has written into prompts.format."""
        prompt = self.layout.prompt
        try:
            return len(shown_choices(prompt.fill(self._records[0]))) if isinstance(prompt, FormatString) else 0
        except InputError:
            return 0

    def _named(self, key: str, name: str) -> str:
        """Folds the name that a key gives, and refuses one that the file lacks."""
        if folded(name) not in self._spelled:
            hint = suggest(name, self._spelled.values())
            raise InputError(f"there is no field {name}, which prompts.{key} names. {hint}")
        return folded(name)

    def _first_free(self, *names: str | None) -> str | None:
        """The first of these that the file has, and that neither the prompt nor a key has taken."""
        taken = {*self.layout.prompt_fields, *self.typed.values()}
        return next((name for name in names if name in self._spelled and name not in taken), None)

    def _first_filled(self, *names: str | None) -> str | None:
        """As `_first_free`, but a field that is empty throughout gives way to a later one."""
        present = [name for name in names if name in self._spelled]
        return self._first_free(*filter(self._is_filled, present), *present)

    def _column(self, name: str | None) -> list[Any]:
        return [None if name is None else values.get(name) for values in self._records]

    def _is_filled(self, name: str | None) -> bool:
        return not all(is_blank(value) or value == [] for value in self._column(name))

    def _holds_ids(self, name: str) -> bool:
        ids = self._column(name)
        are_valid = all(type(value) in (str, int) and not is_blank(value) for value in ids)
        return are_valid and len(set(map(str, ids))) == len(ids) and not all(map(is_letter, ids))

    def _holds_texts(self, name: str) -> bool:
        values = [value for value in self._column(name) if value is not None]
        return bool(values) and all(isinstance(value, str) for value in values)

    def _holds_references(self, name: str) -> bool:
        return name in self._spelled and all(map(_is_answer, self._column(name)))


def _is_answer(value: Any) -> bool:
    """Tells an answer from such data as a tool's arguments or a list of numbers."""
    if isinstance(value, list):
        return all(type(item) is str for item in value)
    return value is None or type(value) in (str, int, float, bool) or is_answer_object(value)


def _find_question(columns: Sequence[str], records: Sequence[Values]) -> Layout:
    """Finds the question in a table that has no header. It comes first, or after an id."""
    cells = [
        [str(record[name]).strip() for record in records if not is_blank(record.get(name))] for name in columns[:-1]
    ]
    if _is_question(*cells):
        return Layout(columns[0])
    may_have_ids = len(columns) > _FEWEST_COLUMNS and _are_ids(cells[0]) and _is_question(*cells[1:])
    if may_have_ids and (_counts_up(cells[0]) or _stands_out(*cells[1:])):
        return Layout(columns[1], id=columns[0])
    raise InputError(
        f"its first column holds {cells[0][0]!r:.40}, which may not be a question. "
        f"Name the column of the questions, as in prompts.field={columns[1]}. The choices follow that column."
    )


def _is_question(column: Sequence[str], *later: Sequence[str]) -> bool:
    if all(map(_NUMBERED.fullmatch, column)) or (not _asks(column) and any(map(_asks, later))):
        return False
    return not (all(map(_LABEL.fullmatch, column)) and _stands_out(*later))


def _asks(column: Sequence[str]) -> bool:
    return 2 * sum(cell.endswith(_QUESTION_MARKS) for cell in column) >= len(column)


def _stands_out(column: Sequence[str], *later: Sequence[str]) -> bool:
    """Tells whether a column is unlike the choices after it, as a question is."""
    is_longer = fmean(map(len, column)) > 2 * max(fmean(map(len, choices)) for choices in later)
    return is_longer or (_asks(column) and not any(map(_asks, later)))


def _are_ids(column: Sequence[str]) -> bool:
    return len(set(column)) == len(column) and all(re.fullmatch(r"\S*\d\S*", cell) for cell in column)


def _counts_up(column: Sequence[str]) -> bool:
    numbers = [int(match[1]) for match in map(_NUMBERED.fullmatch, column) if match]
    return len(numbers) == len(column) > 1 and all(later == number + 1 for number, later in pairwise(numbers))
