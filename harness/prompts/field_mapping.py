"""Which of a file's fields hold the prompt, its id, its reference and so on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from shlex import quote
from typing import Any

from harness.errors import InputError
from harness.files.reader import LIST_FIELDS, WEAK_FIELDS, folded
from harness.files.tables import is_blank
from harness.prompts.choices import RightAndWrong, Values, find_choices, find_wrong_answers, is_letter
from harness.prompts.field_values import FormatString
from harness.prompts.layout import (
    FEWEST_COLUMNS,
    HOW_TO_NAME,
    NONE,
    Layout,
    filled_columns,
    find_question,
    typed_letter_count,
    with_choices,
    with_right_and_wrong,
)
from harness.prompts.nesting import QUESTIONS
from harness.prompts.references import is_answer_object
from harness.settings import PromptSettings
from harness.wording import Note, suggest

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


def prompt_names(settings: PromptSettings, of_lines: bool = False) -> tuple[str, ...]:
    """Gives the fields of which a file must have one."""
    if settings.format is not None:
        return FormatString(settings.format).names
    if settings.field:
        return (folded(settings.field),)
    names = (*_TEXT_FIELDS, *LIST_FIELDS)
    return names if of_lines else (*names, *WEAK_FIELDS)


def find_layout(
    fields: Sequence[str], records: Sequence[Values], settings: PromptSettings, scoring: bool, warn: Note
) -> Layout:
    finder = _LayoutFinder(fields, records, settings)
    layout = finder.for_scoring()
    if not scoring:
        layout = finder.for_answering(layout, warn)
    released = {*_IDS, *_REFERENCES, *finder.typed.values()}
    return replace(layout, still_meta=frozenset(filter(None, {layout.id, layout.reference} - released)))


class _LayoutFinder:
    def __init__(self, fields: Sequence[str], records: Sequence[Values], settings: PromptSettings) -> None:
        self._spelled = {folded(name): name for name in fields}
        self._records = records
        self._settings = settings
        self._columns = [] if settings.header else filled_columns(list(self._spelled), records)
        # Under prompts.field or prompts.format, the benchmarks' names would change the ids of released runs.
        self._knows_benchmarks = settings.field is None and settings.format is None
        self.typed: dict[str, str | None] = {}  # the field that each key names, or None where it is turned off
        for key in ("id_field", "category_field", "reference_field"):
            name = getattr(settings, key)
            if name is not None:
                self.typed[key] = None if name == NONE else self._named(key, name)
        self._other_id, self._prompt = self._find_prompt()
        self._in_prompt = {self._prompt} if isinstance(self._prompt, str) else set(self._prompt.names)
        if settings.format is not None and self._is_of_turns and self.typed.get("reference_field"):
            raise InputError("prompts.format makes one turn of several, so their references no longer fit.")

    def for_scoring(self) -> Layout:
        """Gives the layout of the user's messages alone."""
        usual_id = next((name for name in _IDS if name in self._spelled), self._other_id)
        return Layout(
            prompt=self._prompt,
            input=self._first_free(["input"]) if self._prompt == "instruction" else None,
            id=self.typed.get("id_field", usual_id),
            category=self.typed.get("category_field", "category" if "category" in self._spelled else None),
            unsupported=tuple(filter(_UNSUPPORTED.fullmatch, self._spelled)) if self._knows_benchmarks else (),
        )

    def for_answering(self, layout: Layout, warn: Note) -> Layout:
        """Adds the fields that bear on an answer."""
        records = self._records
        other_reference = self._first_filled(name for name in _OTHER_REFERENCES if _are_references(records, name))
        reference = self._reference(other_reference)
        is_typed = "reference_field" in self.typed
        context = self._context()
        more = _MORE_REFERENCES.get(reference or "")
        layout = replace(
            layout,
            reference=reference,
            system=self._first_free(["system", "system_prompt"]),
            history=self._first_free(["history"]) if "instruction" in self._in_prompt else None,
            context=context if context != self._prompt else None,
            answer_prefix=self._first_free(["answer_prefix"]) if _are_texts(records, "answer_prefix") else None,
            max_new_tokens=self._first_free(["max_new_tokens"]) if context else None,
            more_references=self._first_free([more]) if more and not is_typed else None,
        )
        layout = self._with_choices(layout, other_reference, warn)
        if other_reference and layout.reference is None and not is_typed:
            name = self._spelled[other_reference]
            warn(f"the field {name} is not read as the references. prompts.reference_field={quote(name)} would.")
        return layout

    @property
    def _is_of_turns(self) -> bool:
        return not self._in_prompt.isdisjoint(LIST_FIELDS)

    def _find_prompt(self) -> tuple[str | None, str | FormatString]:
        """Gives the field that holds the ids where none has a usual name, and what holds the prompt."""
        if self._settings.format is not None:
            format_string = FormatString(self._settings.format)
            for name in format_string.names:
                if name != "choices":  # which also stands for choices that have a column each
                    self._named("format", name)
            return None, format_string
        if self._settings.field:
            return None, self._named("field", self._settings.field)
        labels = (self.typed.get("id_field"), self.typed.get("category_field"))
        unlabelled = [name for name in self._columns if name not in labels]
        if len(unlabelled) == 1 or len(unlabelled) >= FEWEST_COLUMNS:
            return find_question(unlabelled, self._records)
        names = (*_OTHER_IDS, *(name for name, beside in _IDS_BESIDE.items() if beside in self._spelled))
        return next((name for name in names if _are_ids(self._records, name)), None), _prompt_field(self._spelled)

    def _context(self) -> str | None:
        if "context" in self._in_prompt:
            return "context"
        prompt = self._prompt
        if prompt == QUESTIONS:
            return self._first_filled(["context", "input"])
        if not self._knows_benchmarks or not isinstance(prompt, str) or self._is_of_turns:
            return None
        if prompt in _TAKE_A_CONTEXT and _are_texts(self._records, "context"):
            return "context"
        if not _are_texts(self._records, "passage"):
            return None
        is_shown = all((values.get("passage") or "").strip() in str(values.get(prompt)) for values in self._records)
        return None if is_shown else self._first_free(["passage"])

    def _reference(self, other_reference: str | None) -> str | None:
        if self._settings.format is not None and self._is_of_turns:
            return None  # its references would be for other turns too
        names = list(_REFERENCES)
        if "solution" in self._spelled and _are_references(self._records, "final_answer"):
            names.insert(names.index("solution"), "final_answer")  # beside which a solution is the working
        prompt = self._prompt
        has_one_turn = isinstance(prompt, str) and not self._is_of_turns and _are_texts(self._records, prompt)
        if other_reference and self._knows_benchmarks and has_one_turn:
            names.append(other_reference)
        return self.typed.get("reference_field", self._first_filled(names))

    def _with_choices(self, layout: Layout, other_reference: str | None, warn: Note) -> Layout:
        records = self._records
        key_field = self.typed.get("reference_field")
        if self._settings.header:
            keys = [name for name in (layout.reference, *_REFERENCES, other_reference, *_KEYS_OF_CHOICES) if name]
            key_field = key_field or self._first_filled(keys)
            free = [name for name in self._spelled if name not in layout.taken]
        else:
            if key_field is None and len(self._columns) >= FEWEST_COLUMNS:
                key_field = self._columns[-1]
            free = _choice_columns(self._columns, layout, key_field, records)
        fields = self._right_and_wrong(free, key_field)
        if fields:
            layout = with_right_and_wrong(layout, fields, self._settings)
        if not layout.right_and_wrong:
            layout = with_choices(layout, free, records, self._settings, key_field, warn)
        if "choices" in self._in_prompt and not layout.choice_names:
            self._named("format", "choices")
        if layout.choices and "reference_field" not in self.typed:
            others = (name for name in (other_reference, *_KEYS_OF_CHOICES) if name and name != key_field)
            if any(is_blank(values.get(key_field or "")) for values in records):
                layout = replace(layout, spare_key=self._first_filled(others))
        return layout

    def _right_and_wrong(self, free: Sequence[str], key_field: str | None) -> RightAndWrong | None:
        right = self.typed.get("reference_field") or self._first_free(["correct_answer", "right_answer"]) or key_field
        wrong = find_wrong_answers(free, self._records)
        # TruthfulQA lists wrong answers too, and is asked without them.
        if not (right and wrong) or "best_answer" in self._spelled or find_choices(self._records, free, True):
            return None
        return RightAndWrong(right, wrong)

    def _named(self, key: str, name: str) -> str:
        """Gives the field that a key names, and refuses one that the file lacks."""
        if folded(name) not in self._spelled:
            hint = suggest(name, self._spelled.values())
            raise InputError(f"there is no field {name}, which prompts.{key} names. {hint}")
        return folded(name)

    def _first_free(self, names: Iterable[str]) -> str | None:
        """Gives the first of these that the file has, and that neither the prompt nor a key has taken."""
        taken = {*self._in_prompt, *self.typed.values()}
        return next((name for name in names if name in self._spelled and name not in taken), None)

    def _first_filled(self, names: Iterable[str]) -> str | None:
        """As `_first_free`, but a field that is empty throughout gives way to a later one."""
        return self._first_free(sorted(names, key=lambda name: not _is_filled(self._records, name)))


def _prompt_field(spelled: Mapping[str, str]) -> str:
    for names in (LIST_FIELDS, _TEXT_FIELDS, WEAK_FIELDS):
        found = [name for name in names if name in spelled]
        if found:
            break
    if found == ["instruction", "text"] and "input" in spelled:  # Alpaca's copy on the hub adds the rendered text
        return "instruction"
    if not found:
        raise InputError(f"no field holds a prompt. Its fields are {', '.join(spelled.values())}.\n{HOW_TO_NAME}")
    if len(found) > 1:
        raise InputError(f"{' and '.join(spelled[name] for name in found)} could each be the prompt.\n{HOW_TO_NAME}")
    return found[0]


def _choice_columns(columns: list[str], layout: Layout, key_field: str | None, records: Sequence[Values]) -> list[str]:
    """Gives the columns between the question and the key, in a table that has no header."""
    prompt = layout.prompt
    shown = [name for name in ([prompt] if isinstance(prompt, str) else prompt.names) if name in columns]
    if not shown or key_field not in columns:
        return []
    letters = typed_letter_count(prompt, records)
    if letters:
        return shown[-letters:]
    between = columns[max(map(columns.index, shown)) + 1 : columns.index(key_field)]
    return [name for name in between if name not in layout.taken]


def _are_ids(records: Sequence[Values], name: str) -> bool:
    values = [record.get(name) for record in records]
    are_valid = all(type(value) in (str, int) and not is_blank(value) for value in values)
    return are_valid and len(set(map(str, values))) == len(values) and not all(map(is_letter, values))


def _is_filled(records: Sequence[Values], name: str) -> bool:
    return not all(is_blank(record.get(name)) or record[name] == [] for record in records)


def _are_texts(records: Sequence[Values], name: str) -> bool:
    values = [record[name] for record in records if record.get(name) is not None]
    return bool(values) and all(isinstance(value, str) for value in values)


def _are_references(records: Sequence[Values], name: str) -> bool:
    """Tells whether a field holds answers, and not such data as a tool's arguments or a list of numbers."""

    def is_answer(value: Any) -> bool:
        if isinstance(value, list):
            return all(type(item) is str for item in value)
        return value is None or type(value) in (str, int, float, bool) or is_answer_object(value)

    return all(is_answer(record.get(name)) for record in records)
