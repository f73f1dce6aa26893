"""Which of a file's fields hold the prompt, its id, its reference and so on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.errors import InputError
from harness.metrics.marks.choices import shown_choices
from harness.prompts.choices import LISTS, ChoiceFields, Values, find_choices, with_key
from harness.prompts.format_string import FormatString
from harness.readers import folded
from harness.readers.base import LIST_FIELDS
from harness.readers.grid import is_blank
from harness.settings import PromptSettings
from harness.wording import Note, suggest

NONE = "none"  # as id_field or reference_field
_TEXT_FIELDS = ("prompt", "question", "instruction", "text")
_IDS = ("question_id", "id", "task_id", "prompt_id")
_REFERENCES = (
    *("reference", "references", "answer", "answers", "output", "response", "completion", "target"),
    *("canonical_solution", "solution"),
)
# Benchmarks' own names, which count only where a file has none of those above.
_OTHER_TEXT_FIELDS = ("problem", "query", "input")
_OTHER_IDS = ("unique_id", "uid", "custom_id", "key", "_id")
_OTHER_REFERENCES = ("answerkey", "answer_key", "best_answer", "correct_answer", "ground_truth", "outputs")
_KEYS_OF_CHOICES = ("correct", "correct_option", "correct_choice", "answer_index", "label", "gold", "key")
_TAKE_A_CONTEXT = ("question", *_OTHER_TEXT_FIELDS)
_UNSUPPORTED = ("image", "images", "audio", "audios", "video", "videos", "tools", "functions")
HOW_TO_NAME = "Name the field that holds the prompt by prompts.field=NAME, or join several by prompts.format."


@dataclass(frozen=True)
class Layout:
    """Each field by its folded name, or None where the file has none."""

    prompt: str | FormatString
    input: str | None
    id: str | None
    category: str | None
    reference: str | None
    system: str | None
    history: str | None
    unsupported: tuple[str, ...]
    context: str | None = None
    answer_prefix: str | None = None
    max_new_tokens: str | None = None
    more_references: str | None = None  # parted by semicolons, as in TruthfulQA
    choices: ChoiceFields | None = None
    still_meta: frozenset[str] = frozenset()  # taken by a name that an earlier release gave a column

    @property
    def taken(self) -> frozenset[str]:
        """The other fields go to the tables."""
        names = (self.prompt, self.input, self.id, self.category, self.reference, self.system, self.history)
        return frozenset(name for name in names if isinstance(name, str)) - self.still_meta

    @property
    def used(self) -> frozenset[str]:
        """The fields that have an effect."""
        added = (self.context, self.answer_prefix, self.max_new_tokens, self.more_references)
        formatted = () if isinstance(self.prompt, str) else self.prompt.names
        choices = self.choices.names if self.choices else ()
        return self.taken | self.still_meta | {*filter(None, added), *formatted, *choices}


def prompt_names(settings: PromptSettings, of_lines: bool = False) -> tuple[str, ...]:
    """Gives the fields of which a file must have one."""
    if settings.format is not None:
        return FormatString(settings.format).names
    if settings.field:
        return (folded(settings.field),)
    return (*_TEXT_FIELDS, *LIST_FIELDS, *(() if of_lines else _OTHER_TEXT_FIELDS))


def find_layout(
    fields: Sequence[str], records: Sequence[Values], settings: PromptSettings, scoring: bool, warn: Note
) -> Layout:
    spelled = {folded(name): name for name in fields}

    def named(key: str, name: str) -> str:
        if folded(name) not in spelled:
            raise InputError(f"there is no field {name}, which prompts.{key} names. {suggest(name, spelled.values())}")
        return folded(name)

    prompt: str | FormatString
    if settings.format is not None:
        prompt = FormatString(settings.format)
        # {choices} also stands for choices that have a column each.
        used = {name if name == "choices" else named("format", name) for name in prompt.names}
    else:
        prompt = named("field", settings.field) if settings.field else _prompt_field(spelled, settings.header)
        used = {prompt}
    given = {key: getattr(settings, key) for key in ("id_field", "category_field", "reference_field")}
    chosen = {key: None if name == NONE else named(key, name) for key, name in given.items() if name is not None}

    def usual(names: Sequence[str]) -> str | None:
        return next((name for name in names if name in spelled and name not in (*used, *chosen.values())), None)

    has_own_key = not settings.header and len(spelled) > 3
    other_reference = list(spelled)[-1] if has_own_key else usual(_OTHER_REFERENCES)
    reference = chosen.get("reference_field", usual(_REFERENCES) or other_reference)
    if settings.format is not None and used.intersection(LIST_FIELDS):  # its references would be for other turns too
        if chosen.get("reference_field"):
            raise InputError("prompts.format makes one turn of several, so their references no longer fit.")
        reference = None
    other_id = next((name for name in _OTHER_IDS if name in spelled and _are_ids(records, name)), None)
    is_recognised = settings.field is None and settings.format is None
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
        layout = replace(
            layout,
            context="context" if has_context and prompt != "context" else None,
            answer_prefix=usual(["answer_prefix"]),
            max_new_tokens=usual(["max_new_tokens"]) if has_context else None,
            more_references=usual(["correct_answers"]) if reference == "best_answer" else None,
        )
        key = None if reference or "reference_field" in chosen else usual(_KEYS_OF_CHOICES)
        layout = _with_choices(layout, spelled, records, settings, key, warn)
        if "choices" in used and "choices" not in spelled and layout.choices is None:
            named("format", "choices")
    released = {*_IDS, *_REFERENCES, *chosen.values()}
    return replace(layout, still_meta=frozenset(filter(None, {layout.id, layout.reference} - released)))


def _prompt_field(spelled: Mapping[str, str], has_header: bool) -> str:
    if not has_header and (len(spelled) == 1 or len(spelled) > 3):
        return "c1"
    found = [name for name in LIST_FIELDS if name in spelled] or [name for name in _TEXT_FIELDS if name in spelled]
    found = found or [name for name in _OTHER_TEXT_FIELDS if name in spelled]
    if found == ["instruction", "text"] and "input" in spelled:  # Alpaca's copy on the hub adds the rendered text
        return "instruction"
    if not found:
        raise InputError(f"no field holds a prompt. Its fields are {', '.join(spelled.values())}.\n{HOW_TO_NAME}")
    if len(found) > 1:
        raise InputError(f"{' and '.join(spelled[name] for name in found)} could each be the prompt.\n{HOW_TO_NAME}")
    return found[0]


def _are_ids(records: Sequence[Values], name: str) -> bool:
    values = [record.get(name) for record in records]
    are_valid = all(type(value) in (str, int) and not is_blank(value) for value in values)
    return are_valid and len(set(map(str, values))) == len(values) and not all(map(_is_letter, values))


def _is_letter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isalpha()


def _are_texts(records: Sequence[Values], name: str) -> bool:
    return {type(record.get(name)) for record in records} - {type(None)} == {str}


def _with_choices(
    layout: Layout,
    spelled: Mapping[str, str],
    records: Sequence[Values],
    settings: PromptSettings,
    key_field: str | None,
    warn: Note,
) -> Layout:
    """Adds the choices, if the prompt shows them with letters. `key_field` may hold the right one."""
    reference = layout.reference or key_field
    free = [name for name in spelled if name not in layout.taken and name != reference]
    if not settings.header:
        free = [name for name in free if name not in ("c1", list(spelled)[-1])]
    fields = find_choices(records, free, settings.header)
    if fields is not None and _shows_choices(layout.prompt, fields, records, settings):
        answered = [(values, values[reference]) for values in records if reference and _is_key(values.get(reference))]
        are_lettered = bool(answered) and all(_is_letter(answer) for _, answer in answered)
        may_be_operands = fields.names in (("a", "b"), ("a", "b", "c")) and not are_lettered
        settled = None if may_be_operands else with_key(fields, answered, settings.choice_key, warn)
        if settled:
            return replace(layout, choices=settled, reference=reference)
        if fields.names[0] in LISTS:
            warn(f"most of its answers in {spelled[str(reference)]} are none of the choices.")
            return replace(layout, choices=replace(fields, key=NONE))
    if not settings.header and settings.field is None and settings.format is None and len(spelled) > 1:
        raise InputError(
            f"its last column does not name one of the columns before it as the right choice.\n{HOW_TO_NAME}"
        )
    if settings.choice_key != "auto":
        raise InputError("prompts.choice_key would have no effect, since the prompts show no lettered choices.")
    # Without a header, only choices before it make the last column a reference.
    return layout if settings.header or settings.reference_field else replace(layout, reference=None)


def _is_key(value: Any) -> bool:
    return not is_blank(value) and not isinstance(value, dict | list)


def _shows_choices(
    prompt: str | FormatString, fields: ChoiceFields, records: Sequence[Values], settings: PromptSettings
) -> bool:
    if isinstance(prompt, str):
        return settings.field is None and prompt not in LIST_FIELDS
    if prompt.whole_fields & {"choices", *fields.names[:1]} & {*LISTS}:
        return True
    try:  # the user may have written the letters
        return bool(shown_choices(prompt.fill(records[0])))
    except InputError:
        return False
