"""Refuses metrics and objectives that the runs could not give, before a model loads. It needs no torch."""

from collections.abc import Collection, Sequence

from harness.analysis.columns import ENGINE_COLUMNS, SUMMARY_COLUMNS, Column
from harness.analysis.turn_metrics import WHY_ONLY_HINTS, is_of_mt_bench, require_free_names
from harness.config.compose import Sweep
from harness.errors import InputError
from harness.files.user_code import copy_behind, target_for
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
from harness.runner.cells import Cell
from harness.settings import Settings
from harness.store.manifest import read_code
from harness.store.scores import read_scores
from harness.tasks import TASKS
from harness.wording import Note, suggest

_NUMERIC_COLUMNS = {column.name: column for column in SUMMARY_COLUMNS if column.is_number}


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
