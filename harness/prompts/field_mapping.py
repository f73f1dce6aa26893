"""Which of a file's fields hold the prompt, its id, its reference and so on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from shlex import quote
from typing import Any

from harness.errors import InputError
from harness.prompts.choice_layout import own_letters, with_choices
from harness.prompts.choices import Values, is_letter
from harness.prompts.format_string import FormatString
from harness.prompts.headerless import FEWEST_COLUMNS, filled_columns, find_question
from harness.prompts.layout import HOW_TO_NAME, NONE, Layout
from harness.readers import folded
from harness.readers.base import LIST_FIELDS, WEAK_FIELDS
from harness.readers.grid import is_blank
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
_OTHER_REFERENCES = ("answerkey", "answer_key", "best_answer", "correct_answer", "ground_truth", "outputs")
_KEYS_OF_CHOICES = ("correct", "correct_option", "correct_choice", "answer_index", "label", "gold", "key")
_TAKE_A_CONTEXT = ("question", *WEAK_FIELDS)
_UNSUPPORTED = ("image", "images", "audio", "audios", "video", "videos", "tools", "functions")


def prompt_names(settings: PromptSettings, of_lines: bool = False) -> tuple[str, ...]:
    """Gives the fields of which a file must have one."""
    if settings.format is not None:
        return FormatString(settings.format).names
    if settings.field:
        return (folded(settings.field),)
    return (*_TEXT_FIELDS, *LIST_FIELDS, *(() if of_lines else WEAK_FIELDS))


def find_layout(
    fields: Sequence[str], records: Sequence[Values], settings: PromptSettings, scoring: bool, warn: Note
) -> Layout:
    spelled = {folded(name): name for name in fields}
    columns = [] if settings.header else filled_columns(list(spelled), records)

    def named(key: str, name: str) -> str:
        if folded(name) not in spelled:
            raise InputError(f"there is no field {name}, which prompts.{key} names. {suggest(name, spelled.values())}")
        return folded(name)

    given = {key: getattr(settings, key) for key in ("id_field", "category_field", "reference_field")}
    chosen = {key: None if name == NONE else named(key, name) for key, name in given.items() if name is not None}
    # Under prompts.field or prompts.format, the benchmarks' names would change the ids of released runs.
    is_recognised = settings.field is None and settings.format is None
    other_id = next((name for name in _OTHER_IDS if is_recognised and _are_ids(records, name)), None)
    prompt: str | FormatString
    if settings.format is not None:
        prompt = FormatString(settings.format)
        # {choices} also stands for choices that have a column each.
        used = {name if name == "choices" else named("format", name) for name in prompt.names}
    else:
        labels = {chosen.get("id_field"), chosen.get("category_field")}
        unlabelled = [name for name in columns if name not in labels]
        if settings.field:
            prompt = named("field", settings.field)
        elif len(unlabelled) == 1 or len(unlabelled) >= FEWEST_COLUMNS:
            other_id, prompt = find_question(unlabelled, records)
        else:
            prompt = _prompt_field(spelled)
        used = {prompt}

    def usual(names: Iterable[str]) -> str | None:
        return next((name for name in names if name in spelled and name not in (*used, *chosen.values())), None)

    other_reference = usual(name for name in _OTHER_REFERENCES if _are_references(records, name))
    has_one_turn = prompt not in LIST_FIELDS and isinstance(prompt, str) and _are_texts(records, prompt)
    takes_other = is_recognised and has_one_turn
    reference = chosen.get("reference_field", usual(_REFERENCES) or (other_reference if takes_other else None))
    if settings.format is not None and used.intersection(LIST_FIELDS):  # its references would be for other turns too
        if chosen.get("reference_field"):
            raise InputError("prompts.format makes one turn of several, so their references no longer fit.")
        reference = None
    has_context = "context" in used or (is_recognised and prompt in _TAKE_A_CONTEXT and _are_texts(records, "context"))
    layout = Layout(
        prompt=prompt,
        input=usual(["input"]) if prompt == "instruction" else None,
        id=chosen.get("id_field", next((name for name in _IDS if name in spelled), other_id)),
        category=chosen.get("category_field", "category" if "category" in spelled else None),
        reference=None if scoring else reference,
        system=None if scoring else usual(["system", "system_prompt"]),
        history=usual(["history"]) if "instruction" in used and not scoring else None,
        unsupported=tuple(name for name in _UNSUPPORTED if name in spelled and is_recognised),
    )
    if not scoring:
        is_truthful_qa = reference == "best_answer" and "reference_field" not in chosen
        layout = replace(
            layout,
            context="context" if has_context and prompt != "context" else None,
            answer_prefix=usual(["answer_prefix"]) if _are_texts(records, "answer_prefix") else None,
            max_new_tokens=usual(["max_new_tokens"]) if has_context else None,
            more_references=usual(["correct_answers"]) if is_truthful_qa else None,
        )
        if settings.header:
            key_field = reference or usual(_REFERENCES) or other_reference or usual(_KEYS_OF_CHOICES)
            free = [name for name in spelled if name not in layout.taken]
        else:
            key_field = reference or (columns[-1] if len(columns) >= FEWEST_COLUMNS else None)
            free = _choice_columns(columns, layout, key_field, records)
        layout = with_choices(layout, free, records, settings, key_field, warn)
        if "choices" in used and "choices" not in spelled and layout.choices is None:
            named("format", "choices")
        if other_reference and layout.reference is None and "reference_field" not in chosen:
            name = spelled[other_reference]
            warn(f"the field {name} is not read as the references. prompts.reference_field={quote(name)} would.")
    released = {*_IDS, *_REFERENCES, *chosen.values()}
    return replace(layout, still_meta=frozenset(filter(None, {layout.id, layout.reference} - released)))


def _prompt_field(spelled: Mapping[str, str]) -> str:
    found = [name for name in LIST_FIELDS if name in spelled] or [name for name in _TEXT_FIELDS if name in spelled]
    found = found or [name for name in WEAK_FIELDS if name in spelled]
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
    letters = own_letters(prompt, records)
    if letters:
        return shown[-letters:]
    between = columns[max(map(columns.index, shown)) + 1 : columns.index(key_field)]
    return [name for name in between if name not in layout.taken]


def _are_ids(records: Sequence[Values], name: str) -> bool:
    values = [record.get(name) for record in records]
    are_valid = all(type(value) in (str, int) and not is_blank(value) for value in values)
    return are_valid and len(set(map(str, values))) == len(values) and not all(map(is_letter, values))


def _are_texts(records: Sequence[Values], name: str) -> bool:
    values = [record[name] for record in records if record.get(name) is not None]
    return bool(values) and all(isinstance(value, str) for value in values)


def _are_references(records: Sequence[Values], name: str) -> bool:
    """Tells whether a field holds answers, and not such data as a tool's arguments or a list of numbers."""

    def is_answer(value: Any) -> bool:
        if isinstance(value, list):
            return all(type(item) is str for item in value)
        return value is None or type(value) in (str, int, float, bool)

    return all(is_answer(record.get(name)) for record in records)
