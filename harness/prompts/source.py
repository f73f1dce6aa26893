"""The prompts that a run's settings select."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.files.text import pinned_sha256, read_bytes, text_sha256
from harness.prompts.field_mapping import prompt_names
from harness.prompts.named import named_set
from harness.prompts.prompt_file import read_prompts
from harness.readers import DataFile, Reading, file_type_of
from harness.readers.data_file import FILE_TYPES
from harness.readers.lines import other_type
from harness.records import MESSAGE_ID, Message, Prompt
from harness.settings import PromptSettings
from harness.settings.keys import DEFAULTS, FIELD_KEYS
from harness.wording import listed, suggest


@dataclass(frozen=True)
class Source:
    """All the prompts of a file or set."""

    prompts: tuple[Prompt, ...]
    sha256: str | None
    notes: tuple[str, ...] = ()


def read_source(settings: PromptSettings, scoring: bool) -> Source:
    if settings.message is not None:
        if not settings.message.strip():
            raise InputError("prompts.message is empty.")
        return Source((Prompt(MESSAGE_ID, (Message(settings.message, settings.input),)),), None)

    path = named_set(settings) if settings.path is None else Path(settings.path).expanduser()
    file_type = _file_type(path, settings, scoring)
    notes = list[str]()
    file = DataFile(path, file_type, notes.append, settings.encoding)
    downloaded = settings.path is None and settings.url is not None  # and so checked already, byte for byte
    sha256 = settings.sha256 if downloaded else pinned_sha256(file.sha256, settings.sha256, "prompts.sha256", path)
    reading = Reading(path, prompt_names(settings), notes.append, settings.sheet)
    if file_type == "text":
        text = str(file.content)
        if scoring:
            if not text.strip():
                raise InputError(f"{path} holds no text to score.")
            name = settings.name if downloaded and settings.name else Path(path.name.removesuffix(".gz")).stem
            return Source((Prompt(name, (Message(text),)),), sha256, tuple(notes))
        if downloaded and settings.file_type == "auto":
            raise InputError(f"{settings.name} is a text, and holds no prompts. Use task=score.")
        other = other_type(text, reading) if settings.file_type == "auto" else None
        if other:
            raise InputError(
                f"{path}, line 1 looks like {other.upper()}. Add prompts.file_type={other}, "
                "or prompts.file_type=text for a prompt on each line."
            )
    return Source(read_prompts(file, reading, settings, scoring), sha256, tuple(notes))


def _file_type(path: Path, settings: PromptSettings, scoring: bool) -> str:
    """Refuses the settings that a file of this type would leave without effect."""
    file_type = file_type_of(path) if settings.file_type == "auto" else settings.file_type
    if file_type is None and not scoring:
        read_bytes(path)  # a missing file is the likelier cause
        types = listed(list(FILE_TYPES), "or")
        raise InputError(f"The name of {path} does not tell its format. Save it as {types}, or set prompts.file_type.")
    file_type = file_type or "text"
    unused = []
    if file_type != "xlsx":
        unused.append("prompts.sheet")
    if FILE_TYPES[file_type].is_binary:
        unused.append("prompts.encoding")
    if file_type == "text":
        unused += [key for key in FIELD_KEYS if scoring or key != "prompts.format"]
    for key in unused:
        if getattr(settings, key.removeprefix("prompts.")) != DEFAULTS[key]:
            raise InputError(f"{key} does not apply to {path}, which is read as {file_type}.")
    return file_type


def select_prompts(prompts: Sequence[Prompt], settings: PromptSettings) -> tuple[Prompt, ...]:
    if settings.categories:
        present = {prompt.category for prompt in prompts if prompt.category is not None}
        for category in settings.categories:
            if category not in present:
                hint = suggest(category, present) if present else "These prompts have no categories."
                raise InputError(f"No prompt has the category {category}. {hint}")
        prompts = [prompt for prompt in prompts if prompt.category in settings.categories]
    if settings.sample is not None:
        # By a hash, so that a larger sample holds a smaller one, on any version of Python.
        ids = (prompt.id for prompt in prompts)
        drawn = set(heapq.nsmallest(settings.sample, ids, lambda name: text_sha256(f"{settings.sample_seed} {name}")))
        prompts = [prompt for prompt in prompts if prompt.id in drawn]
    return tuple(prompts[: settings.limit])
