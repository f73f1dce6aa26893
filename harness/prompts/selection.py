"""The prompts that a run's settings select."""

from pathlib import Path

from harness.errors import InputError, suggest
from harness.prompts.jsonl import read_jsonl
from harness.prompts.named import named_set
from harness.records import Message, Prompt
from harness.settings import PromptSettings
from harness.textfile import read_text

_JSON_LINES = (".jsonl", ".ndjson")


def select_prompts(settings: PromptSettings, scoring: bool) -> tuple[Prompt, ...]:
    prompts = _read(settings, scoring)
    if settings.categories:
        present = {prompt.category for prompt in prompts if prompt.category is not None}
        for category in settings.categories:
            if category not in present:
                hint = suggest(category, present) if present else "These prompts have no categories."
                raise InputError(f"No prompt has the category {category}. {hint}")
        prompts = [prompt for prompt in prompts if prompt.category in settings.categories]
    return tuple(prompts[: settings.limit])


def _read(settings: PromptSettings, scoring: bool) -> list[Prompt]:
    if settings.message is not None:
        if not settings.message.strip():
            raise InputError("prompts.message is empty.")
        return [Prompt("message", (Message(settings.message, settings.input),))]
    if settings.path is None:
        return read_jsonl(named_set(settings))

    path = Path(settings.path).expanduser()
    if not scoring or path.suffix.lower() in _JSON_LINES:
        return read_jsonl(path)
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} holds no text to score.")
    return [Prompt(path.stem, (Message(text),))]
