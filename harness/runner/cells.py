"""Reads the prompts of each cell of a sweep, and refuses the metrics that they could not give. It needs no torch."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from harness.analysis.columns import ENGINE_COLUMNS, SUMMARY_COLUMNS, Column
from harness.analysis.turn_metrics import WHY_ONLY_HINTS, is_of_mt_bench, require_free_names
from harness.config.compose import Sweep
from harness.errors import InputError
from harness.files.user_code import copy_behind, target_for
from harness.files.user_sources import Code
from harness.metrics import BUILT_IN
from harness.metrics.builtin import stated_number
from harness.metrics.marks import is_markable
from harness.metrics.requested import (
    ACCURACY,
    ANSWERED,
    BUILT_IN_NAMES,
    RequestedMetric,
    is_sample_metric,
    load_metrics,
    sample_metric_names,
)
from harness.prompts import read_source, select_prompts
from harness.records import Prompt
from harness.runner.plugin_code import CodeReader
from harness.schema import dotted, replaced
from harness.settings import PromptSettings, Settings
from harness.settings.keys import FILE_KEYS, ORIGIN_KEYS
from harness.store.layout import run_of_config
from harness.store.manifest import read_code
from harness.store.saved_run import SavedRun, open_run
from harness.store.scores import read_scores
from harness.tasks import TASKS
from harness.wording import Note, suggest

_NUMERIC_COLUMNS = {column.name: column for column in SUMMARY_COLUMNS if column.is_number}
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
    command: tuple[str, ...] | None = None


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


def requested_metrics(cells: Sequence[Cell], sweep: Sweep, note: Note) -> list[RequestedMetric]:
    entries = {entry["name"]: entry for entry in _entries_of(cells)}
    if sweep.trusts_code:
        entries |= _from_saved_copies(cells, sweep.typed_keys, note)
    metrics = load_metrics(list(entries.values()))
    require_free_names(metrics)
    for metric in metrics:
        reasons = [_why_lacking(metric.name, cell, is_user_metric=metric.measure is not None) for cell in cells]
        if all(reasons):
            raise InputError(f"The metric {metric.name} applies to no run here: {reasons[0]}.")
    return metrics


def _entries_of(cells: Sequence[Cell]) -> list[dict[str, object]]:
    """Merges the cells' metrics. The saved runs of one folder may have asked for different ones."""
    entries: dict[object, dict[str, object]] = {}
    for entry in (entry for cell in cells for entry in cell.settings.metrics):
        if entries.setdefault(entry["name"], dict(entry)) != entry:
            raise InputError(f"The metric {entry['name']} differs between the runs. List each under a name of its own.")
    return list(entries.values())


def _from_saved_copies(
    cells: Sequence[Cell], typed_keys: Collection[str], note: Note
) -> dict[object, dict[str, object]]:
    """The metrics whose source the saved runs hold, unless the user has typed others in their place."""
    entries: dict[object, dict[str, object]] = {}
    if "metrics" in typed_keys:
        return entries
    for run in (cell.origin for cell in reversed(cells) if cell.origin and cell.settings.task.answers_prompts):
        for name, scores in read_scores(run.path).items():
            key = f"metrics.{name}"
            is_typed = any(f"{typed}.".startswith(f"{key}.") for typed in typed_keys)
            if scores.saved_code is None or name in entries or is_typed or not name.isidentifier():
                continue
            typed_as = scores.source["_target_"]
            target = target_for(typed_as, read_code(run.path, key, scores.saved_code))
            entries[name] = {"name": name, **scores.source, "_target_": target}
            if copy_behind(target):
                note(
                    f"The metric {name} runs from its saved copy. To run a module of your own, type metrics={typed_as}"
                )
    return entries


def require_objective(sweep: Sweep, cells: Sequence[Cell], metrics: Sequence[RequestedMetric]) -> None:
    metric_names = {*BUILT_IN_NAMES, *(metric.name for metric in metrics)}
    user_metrics = {metric.name for metric in metrics if metric.measure is not None}
    for name in sweep.cells[0].objective:
        if name not in metric_names and name not in _NUMERIC_COLUMNS and not is_sample_metric(name):
            hint = suggest(name, {*_NUMERIC_COLUMNS, *metric_names})
            raise InputError(f"objective={name} is no number in the summary. {hint}")
        for cell in cells:
            if name in _NUMERIC_COLUMNS:
                _require_column(_NUMERIC_COLUMNS[name], cell.settings)
                continue
            reason = _why_lacking(name, cell, is_user_metric=name in user_metrics)
            if reason:
                raise InputError(f"objective={name} would have no value: {reason}.")


def _require_column(column: Column, settings: Settings) -> None:
    if not settings.model.capabilities.has_logits and column.name in ENGINE_COLUMNS:
        raise InputError(f"objective={column.name} would have no value: a server does not tell it.")
    if column.is_per_batch and settings.runner.batch_size == "auto" and settings.model.capabilities.has_cache:
        raise InputError(f"objective={column.name} needs each run measured alone. Give runner.batch_size a number.")
    if not settings.task.has_column(column.name):
        tasks = [kind for kind, task in TASKS.items() if task.model_construct().has_column(column.name)]
        raise InputError(f"objective={column.name} belongs to task={' or '.join(tasks)}. mean_nll serves any.")


def _why_lacking(name: str, cell: Cell, is_user_metric: bool) -> str | None:
    task = cell.settings.task
    if name == ANSWERED and not is_user_metric:
        name = ACCURACY
    if name == ACCURACY and task.marks_answers:
        return None
    if not task.answers_prompts:
        return "it belongs to task=generate"
    if is_user_metric:
        return None
    if is_sample_metric(name):
        if name not in sample_metric_names(cell.settings.sampling.samples):
            return "it needs sampling.samples above 1, and k must be that number or a power of two below it"
        name = ACCURACY
    metric = BUILT_IN.get(name)
    if metric and metric.needs_token_ids and not cell.settings.model.capabilities.has_tokenizer:
        return "it needs the answers' tokens, and a server gives only their text"
    if metric and metric.needs_samples and cell.settings.sampling.samples == 1:
        return "it needs sampling.samples above 1"
    if name != ACCURACY and not (metric and metric.needs_references):
        return None
    by_turn = [references for prompt in cell.prompts for references in prompt.references if references]
    if not by_turn:
        return "the prompts have no references (see prompts.reference_field)"
    referenced = (prompt for prompt in cell.prompts if any(prompt.references))
    if name == ACCURACY and all(is_of_mt_bench(prompt.id, prompt.category) for prompt in referenced):
        return WHY_ONLY_HINTS
    if name == ACCURACY and not any(map(is_markable, by_turn)):
        return "no reference is short enough to mark; chrf, f1 and rouge_l take any"
    if name == "final_number" and all(stated_number(text) is None for references in by_turn for text in references):
        return "no reference is a number"
    return None
