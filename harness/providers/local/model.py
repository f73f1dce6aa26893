"""A checkpoint that the engine is to run, as planning sees it."""

import copy
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, cast

from harness.cache import UNBOUNDED
from harness.devices import describe_hardware
from harness.engine.draws import default_draws
from harness.engine.models.checkpoint import PositionScheme, open_checkpoint, with_context
from harness.prompts.templates.template import PLAIN_TEMPLATES
from harness.providers.local.driver import Driver
from harness.providers.local.resolution import (
    check_added_tokens,
    check_lengths,
    with_model,
    with_schedule,
    with_template,
)
from harness.records import DrawKind, Prompt
from harness.runner.turns import TaskDriver
from harness.settings import ModelSettings, ResolvedSettings, Settings
from harness.store.saved_run import SavedRun
from harness.wording import Note


class LocalModel:
    def __init__(self, settings: ModelSettings, runs_here: bool) -> None:
        self.checkpoint = open_checkpoint(settings, runs_here)
        self.dtype = self.checkpoint.settings.dtype
        self.device = self.checkpoint.settings.device
        self._runs_here = runs_here
        self._by_context: dict[int, Self] = {}

    def as_in(self, saved: Sequence[SavedRun], note: Note) -> Self:
        """Holds it to the context of its saved runs, since an earlier release stopped YaRN and LongRoPE short."""
        settings = self.checkpoint.settings
        ours = self.trained_context or UNBOUNDED
        contexts = [
            run.manifest.trained_context or ours
            for run in saved
            if run.turn_count
            and (run.manifest.model_commit, run.manifest.model_sha256) == (settings.revision, settings.sha256)
        ]
        context = min(contexts, default=ours)
        if context >= ours or not (settings.revision or settings.sha256):
            return self
        if context not in self._by_context:
            note(
                f"Warning: the saved runs took {context:,} tokens as the context of {settings.name}, so these do too. "
                f"For all {ours:,}, give their command a new out."
            )
            held = self._by_context[context] = copy.copy(self)
            held.checkpoint = replace(self.checkpoint, whole_config=with_context(self.checkpoint.whole_config, context))
        return self._by_context[context]

    @property
    def trained_context(self) -> int | None:
        context = PositionScheme.of(self.checkpoint.config).context
        return context if context < UNBOUNDED else None

    @property
    def draws(self) -> DrawKind:
        return default_draws(self.device)

    def hardware(self) -> dict[str, Any]:
        return describe_hardware(self.device)

    def resolve(
        self, asked: Settings, prompts: Sequence[Prompt], template_source: str | None, note: Note
    ) -> tuple[ResolvedSettings, TaskDriver]:
        settings = with_model(asked, self.checkpoint, note, self._runs_here)
        settings = with_schedule(settings, prompts, note)
        if settings.task.answers_prompts:
            check_lengths(prompts, settings.template.system)
            check_added_tokens(self.checkpoint, prompts)
        template = PLAIN_TEMPLATES["raw"]
        if "template" not in settings.task.unused_keys:
            settings, template = with_template(settings, self.checkpoint, note, template_source, prompts)
        driver: Driver = pkgutil.resolve_name(settings.task.driver())(settings, self.checkpoint, prompts, template)
        return settings, driver

    def control_tokens(self) -> Iterator[str]:
        return (token.content for token in self.checkpoint.tokenizer.added_tokens_decoder.values() if token.special)

    def first_prompt(self, driver: TaskDriver) -> tuple[str, int | None]:
        ids = cast(Driver, driver).first_context()
        return str(self.checkpoint.tokenizer.decode(ids, clean_up_tokenization_spaces=False)), len(ids)
