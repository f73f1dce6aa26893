"""Prints a sweep's results to fit 80 columns: some answers side by side, then a row for each run."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from harness.results.collection import Results
from harness.results.number_formats import megabytes, seconds
from harness.results.tables import TIMED
from harness.terminal.comparison import plain_table, print_comparison, print_finding, print_places
from harness.terminal.escaping import printable
from harness.terminal.tables import print_metrics

_MOST_RUNS_SIDE_BY_SIDE = 4
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 150, 200
_TURN_KEY = ["conversation", "prompt_id", "turn"]
_count, _tenths = "{:,.0f}".format, "{:,.1f}".format
# Each is shown where some run has a value for it.
_COLUMNS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("response_tokens", "new\ntokens", _count),
    ("scored_tokens", "scored\ntokens", _count),
    ("perplexity", "perplexity", "{:,.3f}".format),
    ("accuracy", "recalled", "{:.0%}".format),
    ("mean_nll", "mean\nnll", "{:.3f}".format),
    ("ttft_s_p50", "first\ntoken s", seconds),
    ("latency_s_p50", "turn\ns", seconds),
    ("decode_tokens_per_s", "decode\ntok/s", _tenths),
    ("cache_bytes", "cache\nMB", megabytes),
    ("peak_memory_bytes", "peak\nMB", megabytes),
    ("evicted_tokens", "evicted\ntokens", _count),
)


def print_results(results: Results, with_answers: bool) -> None:
    console = Console(highlight=False)
    for part in _answers(results) if with_answers else ():
        console.print(part)
    summary = results.summary
    shared = [
        summary[name].iloc[0] for name in ("model", "template", "dtype", "device") if summary[name].nunique() == 1
    ]
    if pd.notna(batch := results.turns["batch_size"].max()):
        shared.append("batch 1" if batch == 1 else f"batches of up to {math.ceil(batch)}")
    console.print(Text(printable("\n" + " · ".join(shared)), "bold"))
    console.print(_summary(results))
    if summary["shared_batch"].all():
        console.print(Text("nll is the mean loss over all answer tokens; cache MB is a conversation's peak.", "dim"))
    else:
        console.print(Text("Seconds are medians, MB are peaks; speed and cache MB are per conversation.", "dim"))
    if len(summary) > 1 and not summary["shared_batch"].all():
        console.print(Text("Runs are timed in turn: repeat the sweep before trusting a small gap in speed.", "dim"))
    if results.main_metric is not None or (len(summary) > 1 and not results.pairs):
        print_metrics(results)
    print_comparison(results)
    if len(summary) > 1:
        print_finding(results)
    print_places(results)


def print_best(trials: Sequence[str]) -> None:
    for trial in trials:
        Console(highlight=False).print(Text(printable(f"Best: {trial}"), "bold"), soft_wrap=True)


def _summary(results: Results) -> Table:
    summary = results.summary
    # A run that shared batches has no times of its own to compare.
    summary = summary.assign(**{name: summary[name].mask(summary["shared_batch"]) for name in TIMED})
    shown = {name for name, _, _ in _COLUMNS if summary[name].fillna(0).any()}
    if shown.intersection(TIMED):
        shown.discard("mean_nll")  # for want of room
    shown = shown - {"response_tokens"} | {"accuracy"} if len(results.recall) else shown - {"accuracy"}
    if (summary["cache"] != "full").any():
        shown.add("evicted_tokens")
    columns = [column for column in _COLUMNS if column[0] in shown]
    table = plain_table()
    for _, header, _ in columns:
        table.add_column(header, justify="right", no_wrap=True)
    for row in summary.to_dict("records"):
        label = Text(printable(results.labels[row["run_id"]]))
        if row["status"] != "done" or row["overflow_turns"]:
            label.append(f" ({'overflow' if row['status'] == 'done' else row['status']})", "red")
        table.add_row(label, *("-" if pd.isna(row[name]) else show(row[name]) for name, _, show in columns))
    return table


def _answers(results: Results) -> Iterator[RenderableType]:
    """The first, middle and last of the turns that every run has."""
    run_ids = list(results.labels)
    if len(run_ids) > _MOST_RUNS_SIDE_BY_SIDE or not results.summary["response_tokens"].any() or len(results.recall):
        return
    by_turn = results.turns.groupby([*_TURN_KEY, "prompt"], sort=False)
    turns = [rows.to_dict("records") for _, rows in by_turn if len(rows) == len(run_ids)]
    for index in sorted({0, len(turns) // 2, len(turns) - 1}) if turns else ():
        heading = Text(f"\nTurn {index + 1} of {len(turns)}: ", "bold")
        yield heading.append(_shortened(turns[index][0]["prompt"], _PROMPT_CHARACTERS), "cyan")
        if len(turns) == len(run_ids) == 1:
            yield Text(printable(turns[index][0]["response"]))
        else:
            yield _side_by_side(turns[index], results.labels)


def _side_by_side(rows: list[dict[Any, Any]], labels: dict[str, str]) -> Table:
    table = Table(box=box.ROUNDED, expand=True, show_footer=True, footer_style="dim")
    for row in rows:
        cache = f"cache {megabytes(row['cache_bytes'])} MB"
        footer = f"context {row['context_tokens']:,} tokens\n{cache}"
        if pd.notna(row["latency_s"]):
            footer += f", {seconds(row['latency_s'])} s"
        table.add_column(Text(printable(labels[row["run_id"]])), footer, ratio=1, overflow="fold")
    table.add_row(
        *(Text(_shortened(row["response"], _ANSWER_CHARACTERS) or f"({row['finish_reason']})") for row in rows)
    )
    return table


def _shortened(text: str, characters: int) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= characters else line[:characters].rstrip() + "…"
