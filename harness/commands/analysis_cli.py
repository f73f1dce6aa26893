"""The commands that work on saved runs, on the command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from harness.analysis.decision import read_bounds
from harness.analysis.kept import AskedTurn
from harness.analysis.results import Results
from harness.commands import analysis
from harness.commands.dry_run import print_prompt
from harness.commands.judging import command as judging
from harness.commands.judging.settings import read_command
from harness.commands.kept import show_kept
from harness.commands.listing import default_folder, list_sweeps
from harness.config.compose import Arguments, typed_values
from harness.config.single_config import read_baseline
from harness.errors import InputError
from harness.schema import nested
from harness.views.charts.plot_options import PlotOptions
from harness.views.tables import decision_display, ranking_display, speed_display
from harness.views.terminal.answers import print_prompt_turns
from harness.views.terminal.comparison import print_verdict
from harness.views.terminal.diff import print_diff
from harness.views.terminal.progress import printable
from harness.views.terminal.summary import (
    print_headline,
    print_judged,
    print_metrics,
    print_places,
    print_results,
)
from harness.views.terminal.sweep_list import print_sweeps
from harness.views.terminal.tables import print_display
from harness.wording import counted

_KEYS = {
    "report": ("out", "metrics"),
    "compare": ("out", *analysis.MODEL_KEYS),
    "export": (),
    "plot": (),
    "kept": analysis.MODEL_KEYS,
}
_HINTS = {"compare": " To pick the baseline, type --baseline {}=...", "export": " Its folder is named by --to DIR."}


def analyse(flags: argparse.Namespace, arguments: Arguments) -> None:
    paths = [Path(folder).expanduser() for folder in flags.names]
    values = typed_values(arguments)
    _require_allowed(flags, [*(text.partition("=")[0].lstrip("+") for text in arguments.overrides), *values])
    out = values.pop("out", None)
    if flags.command == "kept":
        asked = AskedTurn(flags.id, *(None if number is None else int(number) for number in (flags.turn, flags.sample)))
        show_kept(paths, flags.run_id, asked, arguments.trust_code, values, flags.all)
        return
    if flags.command in ("export", "plot"):
        for written in _write(flags, paths):
            print(printable(str(written)))
        return
    if flags.command == "report":
        results = _report(flags, paths, out, nested(values).get("metrics"))
    else:
        results = _compare(flags, paths, out, arguments, values)
    if flags.command == "report" or out is not None:
        print_places(results)


def _require_allowed(flags: argparse.Namespace, keys: Sequence[str]) -> None:
    command = flags.command
    allowed = _KEYS[command]
    for key in keys:
        if key not in allowed and key.partition(".")[0] not in allowed:
            hint = " report adds a metric to saved runs." if key.startswith("metrics") else _HINTS.get(command, "")
            raise InputError(f"{command} works on the runs as they were saved, and takes no {key}.{hint.format(key)}")


def _report(flags: argparse.Namespace, paths: list[Path], out: str | None, metrics: object) -> Results:
    scores = [Path(file).expanduser() for file in flags.scores]
    results = analysis.report(paths, out, metrics, scores, flags.metric, flags.ascending)
    if metrics or scores:
        print_metrics(results)
    if scores:
        print_judged(results)
    print_display(speed_display(results))
    print_headline(results)
    return results


def _compare(
    flags: argparse.Namespace, paths: list[Path], out: str | None, arguments: Arguments, model_keys: dict[str, Any]
) -> Results:
    baseline = read_baseline(Arguments(flags.baseline, catalogue=arguments.catalogue))
    trust_code = arguments.trust_code
    bounds = read_bounds(flags.within)
    if flags.metric:
        results = analysis.rank(paths, flags.metric, flags.ascending, baseline, out, trust_code, model_keys)
        print_display(ranking_display(results))
    else:
        results = analysis.compare(paths, baseline, out, trust_code, model_keys, bounds, is_verbose=flags.verbose)
        if flags.verbose:
            print_display(decision_display(results))
            print_results(results, with_answers=True)
            return results
        if not bounds:
            print_verdict(results)
            return results
        print_display(decision_display(results))
    print_headline(results)
    return results


def _write(flags: argparse.Namespace, paths: list[Path]) -> list[Path] | list[str]:
    to = Path(flags.to).expanduser()
    if flags.command == "plot":
        options = PlotOptions(flags.xlabel, flags.ylabel, flags.title, flags.log)
        return analysis.plot(paths, flags.x, flags.y, flags.hue, flags.facet, to, options)
    if flags.rows:
        return analysis.export_pivot(paths, flags.format, to, flags.rows, flags.columns, flags.metric, flags.ascending)
    return analysis.export(paths, flags.format, flags.to, flags.metric, flags.ascending)


def look_up(flags: argparse.Namespace) -> None:
    paths = [Path(name).expanduser() for name in flags.names]
    if flags.command == "list":
        folder = paths[0] if paths else default_folder()
        print_sweeps(list_sweeps(folder), folder)
    elif flags.command == "diff":
        print_diff(analysis.diff(*paths))
    else:
        analysis.require_sources(paths, None, "show")
        print_prompt_turns(Results(*paths), flags.id, None if flags.turn is None else int(flags.turn))


def judge(flags: argparse.Namespace, arguments: Arguments) -> None:
    paths = [Path(folder).expanduser() for folder in flags.names]
    command = read_command(arguments)
    baseline = read_baseline(Arguments(flags.baseline, catalogue=arguments.catalogue))
    if flags.dry_run:
        _print_plan(judging.preview(paths, command, baseline), command.settings.is_pairwise)
        return
    results = judging.judge(paths, command, baseline)
    metric = judging.metric_of(command.settings)
    print_judged(results, metric)
    if len(results.runs) > 1 and results.main_metric == metric:
        print_headline(results)
    print_places(results)


def _print_plan(plan: judging.JudgePlan, is_pairwise: bool) -> None:
    console = Console(highlight=False, soft_wrap=True)
    if plan.first_prompt is not None:
        for heading, text in (("System prompt", plan.first_prompt.system), ("First prompt", plan.first_prompt.user)):
            if text:
                print_prompt(console, heading, text)
    judged = f"{counted(plan.judgments, 'pair')} in both orders" if is_pairwise else counted(plan.judgments, "answer")
    sentences = [f"{plan.metric} would judge {judged}."]
    if plan.saved:
        condition = ", which count if a few requests show that the judge is the same" if plan.is_presumed else ""
        sentences.append(f"It has {counted(plan.saved, 'saved verdict')}{condition}.")
    sentences.append(f"{counted(plan.requests, 'request')} to send, with {counted(plan.characters, 'character')}.")
    sentences.append("Nothing was sent or written.")
    console.print(Text("\n".join(sentences)))
