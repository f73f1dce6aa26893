"""Reads the prompts that each cell of a sweep selects. A saved run supplies its own copies. It needs no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from harness.config.compose import Sweep
from harness.files.user_sources import Code
from harness.prompts import read_source, select_prompts
from harness.records import Prompt
from harness.runner.plugin_code import CodeReader
from harness.schema import dotted, replaced
from harness.settings import PromptSettings, Settings
from harness.settings.keys import FILE_KEYS, ORIGIN_KEYS
from harness.store.layout import run_of_config
from harness.store.saved_run import SavedRun, open_run

_PROMPT_SOURCE = (*ORIGIN_KEYS, *FILE_KEYS)
_TEMPLATE_FILE = ("template.kind", "template.path", "template.sha256")
_TOKENIZER = ("template.kind", "model.name", "model.revision", "model.sha256")


@dataclass(frozen=True)
class Cell:
    settings: Settings
    prompts: tuple[Prompt, ...]
    origin: SavedRun | None = None  # the saved run whose config it comes from
    template_source: str | None = None
    device_was_auto: bool = False  # so a machine that lacks the saved device may choose another
    code: Mapping[str, Code] = field(default_factory=dict)  # of its plug-ins, by their keys
    command: Sequence[str] | None = None


class CellReader:
    """Reads each prompt file once."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        # The source that wins comes first.
        self._keys_by_source = (sweep.typed_keys, sweep.written_keys, *sweep.base_keys, sweep.experiment_keys)
        self._read_source = cache(read_source)
        self._code = CodeReader()
        self._selected = cache(self._select)
        self._written = cache(lambda task, seed: task.prompts(seed))
        self._copies: dict[tuple[str, PromptSettings], tuple[Prompt, ...] | None] = {}
        self._unlimited: dict[int, tuple[Prompt, ...]] = {}  # by the id() of a selection that the caches above hold
        self.notes: dict[str, None] = {}  # on how the files were read, each once

    def cells(self) -> list[Cell]:
        return [self.cell(settings, file) for settings, file in zip(self._sweep.cells, self._sweep.files, strict=True)]

    def cell(self, settings: Settings, file: Path | None) -> Cell:
        origin = _origin(file)
        task = settings.task
        prompts = None
        if task.writes_prompts:
            if origin and origin.task == task and origin.spec.seed == settings.seed:
                prompts = origin.prompts()
            prompts = prompts or self._written(task, settings.seed)
        elif origin and origin.task.kind == task.kind:
            prompts = self._saved_prompts(settings, origin)
        if prompts is None:
            prompts, resolved = self._selected(settings.prompts, task.scores_text)
            settings = replaced(settings, prompts=resolved)
        settings, prompts = self._with_limits(settings, prompts)
        code = self._code.of(settings)
        if origin is None:
            return Cell(self._with_longbench_cut(settings), prompts, code=code, command=self._sweep.command)
        same_template = _unchanged(_TEMPLATE_FILE if settings.template.path else _TOKENIZER, settings, origin)
        was_auto = origin.asked("model.device") == "auto" and "model.device" not in self._sweep.typed_keys
        template_source = origin.template_source() if same_template else None
        return Cell(settings, prompts, origin, template_source, was_auto, code, self._sweep.command)

    def _with_longbench_cut(self, settings: Settings) -> Settings:
        """Makes cut_middle the default for LongBench, whose protocol it is."""
        is_named = any("runner.on_overflow" in keys for keys in self._keys_by_source)
        if settings.prompts.benchmark != "longbench" or settings.runner.on_overflow != "stop" or is_named:
            return settings
        return replaced(settings, runner=replaced(settings.runner, on_overflow="cut_middle"))

    def _with_limits(self, settings: Settings, prompts: tuple[Prompt, ...]) -> tuple[Settings, tuple[Prompt, ...]]:
        """Drops the prompts' own limits on their answers, where the user has set one for all."""
        limit_keys = {"sampling.max_new_tokens", "prompts.own_limits"}
        last_named = next((limit_keys & keys for keys in self._keys_by_source if limit_keys & keys), None)
        keeps_limits = settings.prompts.own_limits and last_named != {"sampling.max_new_tokens"}
        if keeps_limits or not any(prompt.max_new_tokens for prompt in prompts):
            return settings, prompts
        if id(prompts) not in self._unlimited:
            self._unlimited[id(prompts)] = tuple(replace(prompt, max_new_tokens=None) for prompt in prompts)
        return replaced(settings, prompts=replaced(settings.prompts, own_limits=False)), self._unlimited[id(prompts)]

    def _select(self, settings: PromptSettings, scoring: bool) -> tuple[tuple[Prompt, ...], PromptSettings]:
        reading = {key.removeprefix("prompts.") for key in _PROMPT_SOURCE}
        source = self._read_source(PromptSettings(**settings.model_dump(include=reading)), scoring)
        prompts = select_prompts(source.prompts, settings)
        self.notes |= dict.fromkeys(source.notes)
        if len(prompts) < min(settings.sample or 0, settings.limit or math.inf):
            self.notes[f"Warning: prompts.sample={settings.sample} takes all of the {len(prompts)} prompts."] = None
        return prompts, replaced(settings, **{"sha256": source.sha256, **source.pinned})

    def _saved_prompts(self, settings: Settings, origin: SavedRun) -> tuple[Prompt, ...] | None:
        """Selects from the saved run's copy of the prompts.

        It gives None where the settings ask for prompts that the copy may lack.
        """
        saved = origin.spec.prompts
        asked = settings.prompts
        limit = saved.limit
        categories = set(saved.categories)
        within_categories = not categories or (asked.categories and categories >= set(asked.categories))
        within_limit = limit is None or (categories == set(asked.categories) and (asked.limit or limit + 1) <= limit)
        if saved.sample is None:
            within_sample = asked.sample is None or limit is None
        else:
            same_draw = _unchanged(("prompts.sample", "prompts.sample_seed"), settings, origin)
            within_sample = same_draw and categories == set(asked.categories)
        if not (_unchanged(_PROMPT_SOURCE, settings, origin) and within_categories and within_limit and within_sample):
            return None
        key = (origin.manifest.prompts_sha256, asked)
        if key not in self._copies:
            copy = origin.prompts()
            if copy is not None and categories == set(asked.categories):
                asked = replaced(asked, categories=())  # the limit may have cut one of them whole
            self._copies[key] = copy and select_prompts(copy, asked)
        return self._copies[key]


def _origin(file: Path | None) -> SavedRun | None:
    run = run_of_config(file.expanduser()) if file else None
    return open_run(run) if run else None


def _unchanged(keys: tuple[str, ...], settings: Settings, origin: SavedRun) -> bool:
    values = dotted(settings.as_tree())
    return all(values.get(key) == origin.spec.by_key.get(key) for key in keys)
