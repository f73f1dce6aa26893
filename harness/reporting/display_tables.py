"""The tables as people read them. The page, the terminal and a paper's exports all show these."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.metrics import BUILT_IN
from harness.metrics.requested import ACCURACY
from harness.results import number_formats as formats
from harness.results.collection import Results
from harness.results.columns import ENDS, SUMMARY_COLUMNS, Column
from harness.results.compare.estimates import COMPARISON_COLUMNS
from harness.results.compare.fairness import why_untimed
from harness.results.metrics.run_metrics import truncation_note

Rows = Sequence[Mapping[Any, Any]]


@dataclass(frozen=True)
class Entry:
    text: str
    value: float | None = None  # what it sorts by, if not its text
    below: str = ""  # a number's interval, or a remark


@dataclass(frozen=True)
class DisplayTable:
    name: str
    title: str
    names: Sequence[str]  # the headings of its columns of text, which come first
    headings: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    caption: str


def display_tables(results: Results) -> list[DisplayTable]:
    """Gives the tables that have something to show."""
    tables = (
        ranking_display(results),
        _summary_display(results),
        metrics_display(results),
        _comparison_display(results),
        recall_display(results),
    )
    return [table for table in tables if table is not None and table.rows and table.headings]


def shown_columns(rows: Rows, columns: Iterable[Column]) -> list[Column]:
    """Keeps the columns that have a heading and hold something."""

    def holds_something(column: Column) -> bool:
        present = [row[column.name] for row in rows if pd.notna(row[column.name])]
        return any(present) if column.hides_zeros else bool(present)

    return [column for column in columns if column.heading and holds_something(column)]


def entries(rows: Rows, columns: Sequence[Column]) -> list[list[Entry]]:
    def entry(row: Mapping[Any, Any], column: Column) -> Entry:
        value = row[column.name]
        if pd.isna(value):
            return Entry("")
        return Entry(column.show(value), value, formats.interval(row, column.name, column.show))

    return [[entry(row, column) for column in columns] for row in rows]


def shown_summary(results: Results) -> tuple[Rows, list[Column]]:
    """Gives the summary without the figures that would mislead, and its columns to show."""
    summary = results.summary.copy()
    for column in SUMMARY_COLUMNS:
        if column.is_per_batch:
            summary[column.name] = summary[column.name].mask(summary["shared_batch"])
    summary["mean_nll"] = summary["mean_nll"].mask(summary["perplexity"].notna() | summary["accuracy"].notna())
    rows = summary.to_dict("records")
    return rows, shown_columns(rows, [*SUMMARY_COLUMNS, _number(ACCURACY, ACCURACY, formats.percent)])


def _number(name: str, heading: str, show: formats.Show) -> Column:
    return Column(name, "float64", heading=heading, show=show)


def _headings(columns: Sequence[Column]) -> list[str]:
    return [str(column.heading) for column in columns]


def _side_by_side(*parts: Sequence[Sequence[Entry]]) -> list[list[Entry]]:
    return [list(itertools.chain(*row)) for row in zip(*parts, strict=True)]


def _summary_display(results: Results) -> DisplayTable:
    summary, columns = shown_summary(results)
    names = {column.name for column in columns}
    labels = [
        [Entry(results.labels[run_id], below=run_id if status == "done" else f"{run_id} · {status}")]
        for run_id, status in zip(results.summary["run_id"], results.summary["status"], strict=True)
    ]
    sentences = ["MB are peaks, and the cache is that of one conversation."]
    if "latency_s_p50" in names:
        sentences = ["Seconds are medians and MB are peaks. Speed and cache are those of one conversation."]
    if ACCURACY in names:
        sentences.append(truncation_note(results.measured) or "")
    if "mean_nll" in names:
        sentences.append(
            "Mean NLL is the loss of a run's own answers, in nats. An answer that repeats itself has a low loss, "
            "so it is no mark of quality."
        )
    rows = _side_by_side(labels, entries(summary, columns))
    return DisplayTable("summary", "Runs", ["run"], _headings(columns), rows, " ".join(filter(None, sentences)))


def metrics_display(results: Results, most: int | None = None) -> DisplayTable | None:
    if not any(run.task.answers_prompts for run in results.runs):
        return None
    summary = results.summary
    kinds = results.metric_kinds
    # Accuracy repeats final_number. Where there is little room, it stands for every metric that needs references.
    repeated = set()
    if ACCURACY in kinds:
        repeated = {name for name, metric in BUILT_IN.items() if metric.needs_references} if most else {"final_number"}
    names = [name for name in kinds if name not in repeated or name == results.main_metric][:most]
    means = summary.to_dict("records")
    columns = shown_columns(means, [_number(name, name, formats.metric_format(kinds[name])) for name in names])

    caption = "These are means over turns, with 95% intervals."
    if ACCURACY in names:
        caption += " accuracy is the share of answers whose final number is right."
    counts = results.metrics.merge(summary[["run_id", "turns"]], on="run_id", suffixes=("", "_run"))
    partial_metrics = defaultdict(list)
    for name in names:
        runs = counts[counts["metric"] == name]
        if (runs["turns"] < runs["turns_run"]).any():
            partial_metrics[f"{runs['turns'].sum():,} of {runs['turns_run'].sum():,}"].append(name)
    for share, metrics in partial_metrics.items():
        caption += f" Only {share} turns have {', '.join(metrics)}."
    labels = [[Entry(results.labels[run_id])] for run_id in summary["run_id"]]
    rows = _side_by_side(labels, entries(means, columns))
    return DisplayTable("metrics", "Metrics", ["run"], _headings(columns), rows, caption)


def ranking_display(results: Results) -> DisplayTable | None:
    ranking = results.ranked
    if ranking is None:
        return None
    against = ranking.table["against"].iloc[0]
    is_reference = ranking.table["setting"] == against
    table = ranking.table.assign(difference=ranking.table["difference"].mask(is_reference))
    is_pooled = (table["runs"] > 1).any()

    columns = [_number("rank", "rank", formats.count)]
    if is_pooled:
        columns.append(_number("runs", "runs", formats.count))
    columns.append(_number("mean", ranking.metric, formats.metric_format(ranking.kind)))
    heading = "difference, points" if ranking.kind.is_share else "difference"
    columns.append(_number("difference", heading, formats.difference_format(ranking.kind)))

    sentences = [f"Differences are from {against}, paired over {ranking.units}.", "Intervals are 95%."]
    if len(table) > 2:
        sentences.append("Those of the differences are widened for the number of settings.")
    if is_pooled:
        sentences.append("Runs that differ only in their seed or choice of prompts are pooled.")
    sentences.append(truncation_note(results.measured) or "")

    labels = [[Entry(label)] for label in table["setting"]]
    verdicts = table["told_apart"].map({True: "yes", False: "no"}).mask(is_reference, "")
    rows = _side_by_side(labels, entries(table.to_dict("records"), columns), [[Entry(verdict)] for verdict in verdicts])
    headings = [*_headings(columns), "told apart"]
    caption = " ".join(filter(None, sentences))
    return DisplayTable("ranking", f"Settings by {ranking.metric}", ["setting"], headings, rows, caption)


def _comparison_display(results: Results) -> DisplayTable:
    comparison = results.comparison
    tasks = [pair.run.task for pair in results.pairs]
    fitting = [column for column in COMPARISON_COLUMNS if column.needs is None or all(map(column.needs, tasks))]
    pairs = comparison.to_dict("records")
    columns = shown_columns(pairs, fitting)
    names = {column.name for column in columns}
    labels = [
        [
            Entry(results.labels[row["run_id"]], below="tells nothing" if row["tells_nothing"] else ""),
            Entry(results.labels[row["baseline_run_id"]]),
        ]
        for row in pairs
    ]
    caption = (
        "KL, top token and loss come from teacher forcing: the baseline's tokens are fed through both runs, "
        "within the trained context."
    )
    units = " or ".join(comparison["resampled"].dropna().unique())
    if units:
        caption += f" Intervals are 95%, from resampling {units.replace('blocks', 'blocks of the stream')}."
    if "first_divergence_p50" in names:
        caption += " The first other token counts from 0, and is a median over only the answers that differ."
    if "decode_speed_ratio" in names:
        caption += " The speed interval does not include changes in machine load."
    untimed = why_untimed(results.pairs)
    if untimed:
        caption += f" No speed ratio is given for runs with {', or with '.join(untimed)}."
    rows = _side_by_side(labels, entries(pairs, columns))
    return DisplayTable("comparison", "Against the baseline", ["run", "baseline"], _headings(columns), rows, caption)


def recall_display(results: Results) -> DisplayTable | None:
    if results.recall.empty:
        return None
    grid = results.recall.pivot_table([ACCURACY + end for end in ENDS], "run_id", "distance", sort=False)
    grid.columns = grid.columns.map(lambda column: column[0].replace(ACCURACY, str(column[1])))
    distances = sorted(results.recall["distance"].unique())
    columns = [_number(str(distance), f"{distance:,}", formats.percent) for distance in distances]
    rows = _side_by_side(
        [[Entry(results.labels[run_id])] for run_id in grid.index], entries(grid.to_dict("records"), columns)
    )
    title = "Codes recalled, by their distance in tokens"
    return DisplayTable("recall", title, ["run"], _headings(columns), rows, "Intervals are 95%.")
