"""Which of a file's fields hold the prompt, its id, its reference and so on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.errors import InputError
from harness.prompts.format_string import FormatString
from harness.readers import folded
from harness.readers.base import LIST_FIELDS
from harness.settings import PromptSettings
from harness.wording import suggest

NONE = "none"  # as id_field or reference_field
_TEXT_FIELDS = ("prompt", "question", "instruction", "text")
_IDS = ("question_id", "id", "task_id", "prompt_id")
_REFERENCES = (
    *("reference", "references", "answer", "answers", "output", "response", "completion", "target"),
    *("canonical_solution", "solution"),
)
_UNSUPPORTED = ("image", "images", "audio", "audios", "video", "videos", "tools", "functions")
# A prompt is seldom whole without these.
_CONTEXT = ("context", "passage", "input", "choices", "options", "history", "system", "system_prompt", *_UNSUPPORTED)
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

    @property
    def taken(self) -> frozenset[str]:
        """The other fields go to the tables."""
        names = (self.prompt, self.input, self.id, self.category, self.reference, self.system, self.history)
        return frozenset(name for name in names if isinstance(name, str))


def prompt_names(settings: PromptSettings) -> tuple[str, ...]:
    """Gives the fields of which a file must have one."""
    if settings.format is not None:
        return FormatString(settings.format).names
    return (folded(settings.field),) if settings.field else (*_TEXT_FIELDS, *LIST_FIELDS)


def find_layout(fields: Iterable[str], settings: PromptSettings, scoring: bool) -> Layout:
    spelled = {folded(name): name for name in fields}

    def named(key: str, name: str) -> str:
        if folded(name) not in spelled:
            raise InputError(f"there is no field {name}, which prompts.{key} names. {suggest(name, spelled.values())}")
        return folded(name)

    prompt: str | FormatString
    if settings.format is not None:
        prompt = FormatString(settings.format)
        used = {named("format", name) for name in prompt.names}
    else:
        prompt = named("field", settings.field) if settings.field else _prompt_field(spelled)
        used = {prompt}
    given = {key: getattr(settings, key) for key in ("id_field", "category_field", "reference_field")}
    chosen = {key: None if name == NONE else named(key, name) for key, name in given.items() if name is not None}

    def usual(names: Sequence[str]) -> str | None:
        return next((name for name in names if name in spelled and name not in (*used, *chosen.values())), None)

    reference = chosen.get("reference_field", usual(_REFERENCES))
    if settings.format is not None and used.intersection(LIST_FIELDS):  # its references would be for other turns too
        if chosen.get("reference_field"):
            raise InputError("prompts.format makes one turn of several, so their references no longer fit.")
        reference = None
    is_recognised = settings.field is None and settings.format is None
    return Layout(
        prompt=prompt,
        input=usual(["input"]) if prompt == "instruction" else None,
        id=chosen.get("id_field", next((name for name in _IDS if name in spelled), None)),
        category=chosen.get("category_field", "category" if "category" in spelled else None),
        reference=None if scoring else reference,
        system=None if scoring else usual(["system", "system_prompt"]),
        history=usual(["history"]) if "instruction" in used and not scoring else None,
        unsupported=tuple(name for name in _UNSUPPORTED if name in spelled and is_recognised),
    )


def _prompt_field(spelled: dict[str, str]) -> str:
    found = [name for name in LIST_FIELDS if name in spelled] or [name for name in _TEXT_FIELDS if name in spelled]
    if found == ["instruction", "text"] and "input" in spelled:  # Alpaca's copy on the hub adds the rendered text
        return "instruction"
    if not found:
        raise InputError(f"no field holds a prompt. Its fields are {', '.join(spelled.values())}.\n{HOW_TO_NAME}")
    if len(found) > 1:
        raise InputError(f"{' and '.join(spelled[name] for name in found)} could each be the prompt.\n{HOW_TO_NAME}")
    return found[0]


def unused_context(layout: Layout, fields: Iterable[str]) -> Iterator[str]:
    used = {*layout.taken, *layout.unsupported, *(() if isinstance(layout.prompt, str) else layout.prompt.names)}
    return (name for name in fields if folded(name) in _CONTEXT and folded(name) not in used)
