"""Refuses metrics and objectives that the runs could not give, before a model loads. It needs no torch."""

from collections.abc import Sequence

from harness.config.compose import Sweep
from harness.errors import InputError, suggest
from harness.metrics import BUILT_IN
from harness.metrics.final_answer import are_numbers, stated_number
from harness.metrics.requested import ACCURACY, OWN_NAMES, AskedMetric, load_metrics
from harness.planning.cells import Cell
from harness.results.scores.user_metrics import require_free_names
from harness.results.tables import NUMERIC_SUMMARY

# A run that shares batches has the batch's figures for these.
_MEASURED = ("ttft_s", "latency_s", "decode_tokens_per_s", "peak_memory_bytes")
_TASK_OF = {"perplexity": "score", "scored_tokens": "score", "response_tokens": "generate"}


def asked_metrics(cells: Sequence[Cell]) -> list[AskedMetric]:
    metrics = load_metrics(_asked_entries(cells))
    require_free_names(metrics)
    for metric in metrics:
        if all(_why_lacking(metric.name, cell) for cell in cells):
            raise InputError(f"The metric {metric.name} applies to no run here: {_why_lacking(metric.name, cells[0])}.")
    return metrics


def _asked_entries(cells: Sequence[Cell]) -> list[dict[str, object]]:
    """The saved runs of one folder may have asked for different ones."""
    entries: dict[object, dict[str, object]] = {}
    for entry in (entry for cell in cells for entry in cell.settings.metrics):
        if entries.setdefault(entry["name"], dict(entry)) != entry:
            raise InputError(f"The metric {entry['name']} differs between the runs. List each under a name of its own.")
    return list(entries.values())


def require_objective(sweep: Sweep, cells: Sequence[Cell], metrics: Sequence[AskedMetric]) -> None:
    names = (*OWN_NAMES, *(metric.name for metric in metrics))
    for column in sweep.cells[0].objective:
        if column not in (choices := (*NUMERIC_SUMMARY, *names)):
            raise InputError(f"objective={column} is no number in the summary. {suggest(column, set(choices))}")
        for cell in cells:
            task = cell.settings.task.kind
            if column.startswith(_MEASURED) and cell.settings.runner.batch_size == "auto":
                raise InputError(f"objective={column} needs each run measured alone. Give runner.batch_size a number.")
            if _TASK_OF.get(column, task) != task:
                raise InputError(f"objective={column} belongs to task={_TASK_OF[column]}. mean_nll serves any.")
            if column in names and (reason := _why_lacking(column, cell)):
                raise InputError(f"objective={column} would have no value: {reason}.")


def _why_lacking(name: str, cell: Cell) -> str | None:
    if cell.settings.task.kind != "generate":
        return None if (name, cell.settings.task.kind) == (ACCURACY, "recall") else "it belongs to task=generate"
    if name == "diversity" and cell.settings.sampling.samples == 1:
        return "it needs sampling.samples above 1"
    if name != ACCURACY and not (name in BUILT_IN and BUILT_IN[name].needs_references):
        return None
    references = [own for prompt in cell.prompts for own in prompt.references if own]
    if not references:
        return "the prompts have no references (see prompts.reference_field)"
    if name == ACCURACY and not are_numbers(references):
        return "it needs references that are all numbers; exact_match and contains take any"
    if name == "final_number" and all(stated_number(one) is None for own in references for one in own):
        return "no reference is a number"
    return None
