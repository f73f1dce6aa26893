"""Prints what `--dry-run` found: the sweep, a row for each run, and the first prompt."""

import json
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from harness.analysis.labels import as_typed, run_labels, varying_keys
from harness.config.compose import Sweep
from harness.runner.cells import Cell
from harness.runner.plan import Plan, PlannedRun, batch_groups
from harness.runner.recorder import initial_manifest
from harness.settings.validation import effective_settings
from harness.views.terminal.progress import printable
from harness.views.terminal.tables import plain_table
from harness.wording import counted, with_brackets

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
    console = Console(highlight=False)
    runs = plan.runs
    left = plan.unfinished()
    group_of = {run: number for number, group in enumerate(batch_groups(list(left)), 1) for run in group}
    table = plain_table()
    table.add_column("run_id", no_wrap=True)
    table.add_column("run", overflow="fold")
    for header in ("batch\ngroup", "turns\nto do"):
        table.add_column(header, justify="right", no_wrap=True)
    for run, label in zip(runs, run_labels([initial_manifest(run, 0) for run in runs]), strict=True):
        table.add_row(run.run_id, Text(printable(label)), str(group_of.get(run, "-")), str(left.get(run, 0)))

    _print_prompts(console, runs)
    console.print(table)
    loads = len({run.spec.model for run in left if run.spec.model.capabilities.has_logits})
    counts = {"cell": len(sweep.cells), "run": len(runs), "model load": loads, "turn": sum(left.values())}
    words = [counted(count, noun) for noun, count in counts.items()]
    console.print(Text(f"{', '.join(words)} to do. Nothing was run or written."))
    if sweep.search is not None:
        trials = sweep.plugins.config.hydra.sweeper.n_trials
        console.print(Text(f"These are the corners of the space, in which Optuna would choose {trials} trials."))
    if sweep.plugins.is_remote:
        console.print(Text("The jobs resolve the device and dtype on their own machines, so their ids may differ."))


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
