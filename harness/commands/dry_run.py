"""Prints what `--dry-run` found: the sweep, the first prompt, a row for each run, and the memory and disk."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.analysis.labels import as_typed, run_labels, varying_keys
from harness.analysis.number_formats import megabytes
from harness.config.compose import Sweep
from harness.runner.cells import Cell
from harness.runner.description import initial_manifest
from harness.runner.disk import DiskNeed
from harness.runner.plan import Plan, PlannedRun, batch_groups
from harness.settings.validation import effective_settings
from harness.views.display import listed_or_counted
from harness.views.terminal.progress import printable
from harness.views.terminal.tables import plain_table
from harness.wording import counted, in_bytes, with_brackets

if TYPE_CHECKING:
    from harness.providers.local.forecast import Forecast, RunForecast

_MOST_PROMPTS_SHOWN = 6
_MOST_VALUES = 12
_MOST_CHARACTERS = 3000


def print_prompt(console: Console, heading: str, prompt: str) -> None:
    text = Text(printable(prompt[:_MOST_CHARACTERS]), "cyan")
    if len(prompt) > _MOST_CHARACTERS:
        text.append(f"… ({len(prompt) - _MOST_CHARACTERS:,} more characters)", "dim")
    console.print(Text(printable(heading), "bold"), soft_wrap=True)
    console.print(text, end="\n\n", soft_wrap=True)


def print_plan(plan: Plan, sweep: Sweep) -> None:
    """Ends with the refusal that the sweep would meet, if it cannot fit its disk."""
    console = Console(highlight=False)
    runs = plan.runs
    left = plan.unfinished()
    _print_prompts(console, runs)
    labels = dict(zip(runs, run_labels([initial_manifest(run, 0) for run in runs]), strict=True))
    forecasts = _forecasts(plan, sweep)
    by_run = {run: estimate for of_model in forecasts for run, estimate in of_model.runs.items()}
    console.print(_table(labels, left, by_run))

    counts = {"cell": len(sweep.cells), "run": len(runs), "model load": len(forecasts), "turn": sum(left.values())}
    words = [counted(count, noun) for noun, count in counts.items()]
    lines = [f"{', '.join(words)} to do. Nothing was run or written."]
    if sweep.search is not None:
        trials = sweep.plugins.config.hydra.sweeper.n_trials
        lines.append(f"These are the corners of the space, in which Optuna would choose {trials} trials.")
    if sweep.plugins.is_remote:
        lines.append("The jobs resolve the device and dtype on their own machines, so their ids may differ.")
    disk = DiskNeed.of(plan, sweep)
    if left:
        lines += ["", *_memory_lines(forecasts, labels), *_disk_lines(disk)]
    console.print(Text(printable("\n".join(lines))))
    disk.check(lambda warning: console.print(Text(printable(warning))))


def _forecasts(plan: Plan, sweep: Sweep) -> list["Forecast"]:
    """One for each local model that has runs to do."""
    left = list(plan.unfinished())
    by_model = defaultdict(list)
    for run in left:
        if run.spec.model.capabilities.has_logits:
            by_model[run.spec.model].append(run)
    if not by_model:
        return []
    from harness.commands.workers import worker_count  # these import torch, which a server's runs do without
    from harness.providers.local.forecast import forecast

    plugins = sweep.plugins
    workers_here = 0 if plugins.is_remote else worker_count(left, plugins) if plugins.launches else 1
    return [forecast(runs, plan.saved, workers_here) for runs in by_model.values()]


def _table(
    labels: Mapping[PlannedRun, str], left: Mapping[PlannedRun, int], estimates: Mapping[PlannedRun, "RunForecast"]
) -> Table:
    group_of = {run: number for number, group in enumerate(batch_groups(list(left)), 1) for run in group}
    table = plain_table()
    table.add_column("run_id", no_wrap=True)
    table.add_column("run", overflow="fold")
    for header in ("turns\nto do", "batch\ngroup", *(("batch\nsize", "memory,\nMB") if estimates else ())):
        table.add_column(header, justify="right", no_wrap=True)
    for run, label in labels.items():
        cells = [f"{left.get(run, 0):,}", str(group_of.get(run, "-"))]
        if estimates:
            estimate = estimates.get(run)
            cells += [str(estimate.rows or "?"), megabytes(estimate.conversation_bytes)] if estimate else ["-", "-"]
        table.add_row(run.run_id, Text(printable(label)), *cells)
    return table


def _memory_lines(forecasts: Sequence["Forecast"], labels: Mapping[PlannedRun, str]) -> Iterator[str]:
    if forecasts:
        yield "Memory is for one conversation with the longest answers, beside the weights."
    if any(run.spec.runner.batch_size == "max" for one in forecasts for run in one.runs):
        yield "Under runner.batch_size=max the batch size is ?, since a run finds it by measuring a row's cache."
    for one in forecasts:
        first = next(iter(one.runs))
        model = first.spec.model
        weights = "unknown before the download" if one.weights is None else in_bytes(one.weights)
        yield f"Weights: {weights} for {model.name}"
        if one.free is not None:
            each = f" for each of {one.workers} workers" if one.workers > 1 else ""
            yield f"Free on {model.device}: {in_bytes(one.free)}{each}"
        else:
            is_left_open = model.dtype == "float32" and first.resolved_from.get("model.dtype") == "auto"
            dtype = " These sizes are for float32, and a GPU would take about half." if is_left_open else ""
            yield f"The cluster's device is unknown here, and so is the batch that auto gives.{dtype}"
        yield from _misfits(one, labels)


def _misfits(forecast: "Forecast", labels: Mapping[PlannedRun, str]) -> Iterator[str]:
    room = forecast.room
    if room is None:
        return
    if room <= 0:
        yield "Warning: these weights do not fit. Quantise, spread or offload them, or take a smaller model."
        return
    asked = max(run.spec.runner.max_cache_bytes or 0 for run in forecast.runs)
    if asked > room:
        yield (
            f"Warning: runner.max_cache_memory is {in_bytes(asked)}, and the weights leave {in_bytes(room)}, so the "
            "rows may run out of memory. Lower it, or leave it out to use what is free."
        )
    for is_one_row, what, remedy in (
        (True, "even one conversation", "Shorten the prompts or answers, or make room by quantising the weights."),
        (False, "a batch", "Lower runner.batch_size, or leave it at auto."),
    ):
        needs = {
            labels[run]: estimate.conversation_bytes if is_one_row else estimate.least_bytes
            for run, estimate in forecast.runs.items()
            if estimate.least_bytes > room and (estimate.conversation_bytes > room) == is_one_row
        }
        if needs:
            yield (
                f"Warning: {what} of {listed_or_counted(list(needs), 'run')} may not fit. It takes up to "
                f"{in_bytes(max(needs.values()))}, and the weights leave {in_bytes(room)}. {remedy}"
            )


def _disk_lines(disk: DiskNeed) -> Iterator[str]:
    yield f"Disk: up to about {in_bytes(disk.most)} for the turns to do, the tables and the page"
    yield f"Free at {disk.place}: {'unknown' if disk.free is None else in_bytes(disk.free)}"


def _print_prompts(console: Console, runs: list[PlannedRun]) -> None:
    firsts: dict[tuple[str, str, str], PlannedRun] = {}
    for run in runs:
        inputs = f"{run.spec.template} {run.spec.task} {run.prompts_sha256}"
        firsts.setdefault((run.spec.model.name, run.driver.template.name, inputs), run)
    for (model, template, _), run in list(firsts.items())[:_MOST_PROMPTS_SHOWN]:
        text, tokens = run.driver.first_prompt()
        heading = with_brackets(
            f"First prompt for {model}, template {template}", f"{tokens:,} tokens" if tokens else ""
        )
        print_prompt(console, heading, text)
    if len(firsts) > _MOST_PROMPTS_SHOWN:
        console.print(Text(f"{len(firsts) - _MOST_PROMPTS_SHOWN} more are not shown.\n", "dim"))


def print_outline(cells: Sequence[Cell]) -> None:
    """Prints what can be said of a sweep before torch and the tokenizer load, which takes seconds."""
    settings = [effective_settings(cell.settings) for cell in cells]
    distinct = len({json.dumps(values, sort_keys=True) for values in settings})
    prompt_counts = sorted({len(cell.prompts) for cell in cells})
    prompts = counted(prompt_counts[-1], "prompt")
    if len(prompt_counts) > 1:
        prompts = f"{prompt_counts[0]:,} to {prompts}"
    lines = [f"Plan: {counted(distinct, 'setting')} on {prompts}"]
    keys = [key for key in varying_keys(settings) if not key.endswith("sha256")]
    for key in ("cache.name", "template.kind", *keys):
        values = list(dict.fromkeys(as_typed(cell[key]) for cell in settings if key in cell))
        if len(values) > 1:
            name = key if key in keys else key.partition(".")[0]
            lines.append(f"  {name}: {', '.join(values[:_MOST_VALUES])}")
        if len(values) > _MOST_VALUES:
            lines[-1] += f" and {len(values) - _MOST_VALUES:,} more"
    Console(highlight=False).print(Text(printable("\n".join(lines) + "\n")))
