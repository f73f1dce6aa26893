"""Prints a plan for `--dry-run`: a row for each run, then the first prompt as each model would see it."""

from rich.console import Console
from rich.text import Text

from harness.config.compose import Sweep
from harness.planning.initial_manifest import initial_manifest
from harness.planning.planner import Plan, PlannedRun
from harness.results.labels import run_labels
from harness.runner.batch_groups import batch_groups
from harness.terminal.escaping import printable
from harness.terminal.prompt_preview import print_prompt
from harness.terminal.tables import plain_table
from harness.wording import counted, with_brackets

_MOST_PROMPTS_SHOWN = 6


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
    loads = len({run.settings.model for run in left if run.settings.model.server is None})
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
        inputs = f"{run.settings.template} {run.settings.task} {run.prompts_sha256}"
        firsts.setdefault((run.settings.model.name, run.driver.template.name, inputs), run)
    for (model, template, _), run in list(firsts.items())[:_MOST_PROMPTS_SHOWN]:
        text, tokens = run.model.first_prompt(run.driver)
        heading = with_brackets(
            f"First prompt for {model}, template {template}", f"{tokens:,} tokens" if tokens else ""
        )
        print_prompt(console, heading, text)
    if len(firsts) > _MOST_PROMPTS_SHOWN:
        console.print(Text(f"{len(firsts) - _MOST_PROMPTS_SHOWN} more are not shown.\n", "dim"))
