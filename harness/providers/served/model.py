"""A model on a server, as planning sees it. Planning sends the server nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.cache import Full
from harness.errors import InputError
from harness.prompts.templates.selection import choose_served_template
from harness.prompts.templates.template import Template
from harness.providers.served.client import require_openai
from harness.providers.served.dialogue import ServedRules
from harness.providers.served.driver import ServedDriver
from harness.providers.served.requests import differences
from harness.records import DrawKind, Prompt
from harness.runner.turns import TaskDriver
from harness.settings import ModelSettings, ResolvedModelSettings, ResolvedSettings, SamplingSettings, Settings
from harness.tasks.generate import Generate
from harness.wording import Note


class ServedModel:
    dtype = None
    device = "server"
    trained_context = None
    draws: DrawKind = "server"

    def __init__(self, settings: ModelSettings) -> None:
        require_openai()
        self._url = settings.url

    def hardware(self) -> dict[str, Any]:
        return {"server_url": self._url}

    def resolve(
        self, asked: Settings, prompts: Sequence[Prompt], template_source: str | None, note: Note
    ) -> tuple[ResolvedSettings, TaskDriver]:
        settings, template = with_server(asked, note, template_source)
        driver = ServedDriver(settings, prompts, template)
        for warning in served_warnings(driver.rules):
            note(warning)
        return settings, driver

    def control_tokens(self) -> Iterator[str]:
        return iter(())

    def first_prompt(self, driver: TaskDriver) -> tuple[str, int | None]:
        assert isinstance(driver, ServedDriver)
        return driver.first_prompt(), None


def with_server(asked: Settings, note: Note, template_source: str | None = None) -> tuple[ResolvedSettings, Template]:
    """Resolves the settings, and refuses those that need more than a server can do."""
    _require_servable(asked)
    choice = choose_served_template(asked.template, template_source)
    if choice.note:
        note(choice.note)
    # Every key counts as set, since there is no checkpoint to fill one.
    sampling = SamplingSettings.model_construct(**dict(asked.sampling))
    settings = ResolvedSettings.of(asked, ResolvedModelSettings.model_construct(**dict(asked.model)))
    return settings.model_copy(update={"template": choice.settings, "sampling": sampling}), choice.template


def served_warnings(rules: ServedRules) -> list[str]:
    return [*differences(rules.settings.sampling, rules.endpoint), *rules.notes()]


def _require_servable(settings: Settings) -> None:
    cache = settings.cache
    if type(cache) is not Full or not cache.retention().is_plain:
        asked = "cache.bits" if type(cache) is Full else f"cache={cache.name}"
        raise InputError(
            f"{asked} cannot run on a server, which keeps its own cache. Use cache=full, or a local model."
        )
    if type(settings.task) is not Generate:
        need = "the model's logits" if settings.task.scores_text else "the model's tokens and cache"
        raise InputError(
            f"task={settings.task.kind} needs {need}, and a server gives only text. "
            "Use task=generate, or a local model."
        )
    if settings.runner.on_overflow != "stop":
        raise InputError(
            f"runner.on_overflow={settings.runner.on_overflow} needs the model's tokenizer and context, which are the "
            "server's. Type runner.on_overflow=stop, or use a local model."
        )
    if settings.prompts.benchmark == "needles":
        raise InputError(
            "prompts=needles sizes its prompts by a tokenizer, and a server shows none. Use prompts=ruler."
        )
