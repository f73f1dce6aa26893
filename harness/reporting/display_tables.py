"""The tables as people read them, for the page, the terminal and a paper alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from harness.metrics import BUILT_IN
from harness.metrics.requested import ACCURACY
from harness.results import number_formats as numbers
from harness.results.collection import Results
from harness.results.compare.estimates import why_untimed
from harness.results.scores.run_metrics import cut_answers
from harness.results.tables import TIMED

Column = tuple[str, str, numbers.Show]  # its name, heading and format

_count = "{:,.0f}".format
_SUMMARY: tuple[Column, ...] = (
    ("turns", "turns", _count),
    ("overflow_turns", "overflows", _count),
    ("response_tokens", "new tokens", _count),
    ("scored_tokens", "scored tokens", _count),
    ("perplexity", "perplexity", "{:,.2f}".format),
    ("accuracy", "accuracy", numbers.percent),
    ("mean_nll", "own loss", "{:.3f}".format),
    ("ttft_s_p50", "first token, s", numbers.seconds),
    ("latency_s_p50", "turn, s", numbers.seconds),
    ("decode_tokens_per_s", "decode, tok/s", "{:,.1f}".format),
    ("cache_bytes", "cache, MB", numbers.megabytes),
    ("peak_memory_bytes", "peak, MB", numbers.megabytes),
    ("evicted_tokens", "evicted tokens", _count),
)
_COMPARISON: tuple[Column, ...] = (
    ("paired_tokens", "paired tokens", _count),
    *numbers.ESTIMATES,
    ("first_divergence_p50", "first other token", "{:,g}".format),
    ("past_context_nll", "loss past context", "{:.2f}".format),
    ("baseline_past_context_nll", "baseline's there", "{:.2f}".format),
)
_COUNTS = ("overflow_turns", "response_tokens", "scored_tokens", "evicted_tokens")  # left out where all are 0


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None  # what it sorts by, if not its text
    below: str = ""  # a number's interval, or a remark


@dataclass(frozen=True)
class Sheet:
    name: str
    title: str
    names: Sequence[str]  # the headings of its columns of text, which come first
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str


def sheets(results: Results) -> list[Sheet]:
    """Those that have something to show."""
    every = (ranking_sheet(results), _summary(results), metrics_sheet(results), _comparison(results), _recall(results))
    return [sheet for sheet in every if sheet is not None and sheet.rows and sheet.headings]


def _numbers(table: pd.DataFrame, columns: Sequence[Column]) -> tuple[list[str], list[list[Cell]]]:
    """The headings and cells of the columns that hold something."""
    shown = [one for one in columns if (table[one[0]].any() if one[0] in _COUNTS else table[one[0]].notna().any())]
    rows = [
        [
            Cell("") if pd.isna(row[name]) else Cell(show(row[name]), row[name], numbers.interval(row, name, show))
            for name, _, show in shown
        ]
        for row in table.to_dict("records")
    ]
    return [heading for _, heading, _ in shown], rows


def _behind(leading: Sequence[Sequence[Cell]], rows: Sequence[Sequence[Cell]]) -> list[list[Cell]]:
    return [[*first, *rest] for first, rest in zip(leading, rows, strict=True)]


def _summary(results: Results) -> Sheet:
    summary = results.summary
    summary = summary.assign(**{name: summary[name].mask(summary["shared_batch"]) for name in TIMED})
    summary["mean_nll"] = summary["mean_nll"].mask(summary["perplexity"].notna() | summary["accuracy"].notna())
    leading = [
        [Cell(results.labels[run_id], below=run_id + f" · {status}" * (status != "done"))]
        for run_id, status in zip(summary["run_id"], summary["status"], strict=True)
    ]
    headings, rows = _numbers(summary, _SUMMARY)
    caption = "MB are peaks, and the cache is that of one conversation."
    if "turn, s" in headings:
        caption = "Seconds are medians and MB are peaks. Speed and cache are those of one conversation."
    if "accuracy" in headings and (cut := cut_answers(results.measured)):
        caption += f" {cut}"
    if "own loss" in headings:
        caption += (
            " A run's own loss, in nats, is low for an answer that only repeats itself, so it is no mark of quality."
        )
    return Sheet("summary", "Runs", ["run"], headings, _behind(leading, rows), caption)


def metrics_sheet(results: Results, most: int | None = None) -> Sheet | None:
    summary, kinds = results.summary, results.metric_kinds
    # Accuracy is then the final number. Where there is little room, it stands for all that go by references.
    told = [name for name, metric in BUILT_IN.items() if metric.needs_references] if most else ["final_number"]
    names = [name for name in kinds if not (name in told and ACCURACY in kinds) or name == results.main_metric][:most]
    if not any(run.task == "generate" for run in results.runs):
        return None
    headings, rows = _numbers(summary, [(name, name, numbers.metric_format(name, kinds[name])) for name in names])
    leading = [[Cell(results.labels[run_id])] for run_id in summary["run_id"]]
    caption = "Means over turns, with 95% intervals."
    caption += " accuracy is the share of answers whose final number is right." * (ACCURACY in names)
    counts = results.metrics.merge(summary[["run_id", "turns"]], on="run_id", suffixes=("", "_run"))
    partly: dict[str, list[str]] = {}
    for name in names:
        own = counts[counts["metric"] == name]
        if (own["turns"] < own["turns_run"]).any():
            partly.setdefault(f"{own['turns'].sum():,} of {own['turns_run'].sum():,}", []).append(name)
    caption += "".join(f" Only {share} turns have {', '.join(own)}." for share, own in partly.items())
    return Sheet("metrics", "Metrics", ["run"], headings, _behind(leading, rows), caption)


def ranking_sheet(results: Results) -> Sheet | None:
    if (ranking := results.ranked) is None:
        return None
    table, name, against = ranking.table, ranking.metric, ranking.table["against"].iloc[0]
    gap = "difference" + ", points" * ranking.kind.is_share
    columns: list[Column] = [
        ("rank", "rank", _count),
        *[("runs", "runs", _count)] * bool((table["runs"] > 1).any()),
        ("mean", name, numbers.metric_format(name, ranking.kind)),
        ("difference", gap, numbers.difference_format(name, ranking.kind)),
    ]
    is_own = table["setting"] == against
    headings, rows = _numbers(table.assign(difference=table["difference"].mask(is_own)), columns)
    verdicts = [
        [Cell("" if own else "yes" if apart else "no")] for own, apart in zip(is_own, table["told_apart"], strict=True)
    ]
    caption = (
        f"Differences are from {against}, paired over {ranking.units}. Intervals are 95%"
        + ", and those of the differences allow for the number of settings" * (len(table) > 2)
        + "."
        + " Runs that differ only in their seed or choice of prompts are pooled." * ("runs" in headings)
    )
    if cut := cut_answers(results.measured):
        caption += f" {cut}"
    cells = _behind([[Cell(label)] for label in table["setting"]], _behind(rows, verdicts))
    return Sheet("ranking", f"Settings by {name}", ["setting"], [*headings, "told apart"], cells, caption)


def _comparison(results: Results) -> Sheet:
    leading = [
        [
            Cell(results.labels[row["run_id"]], below="tells nothing" * row["tells_nothing"]),
            Cell(results.labels[row["baseline_run_id"]]),
        ]
        for row in results.comparison.to_dict("records")
    ]
    scores = all(pair.run.task == "score" for pair in results.pairs)  # past the context, an answer favours its author
    headings, rows = _numbers(
        results.comparison, [one for one in _COMPARISON if scores or "past_context" not in one[0]]
    )
    caption = (
        "KL, top token and loss come from feeding the baseline's tokens through both runs, within the trained context."
    )
    if units := " or ".join(results.comparison["resampled"].dropna().unique()):
        caption += f" Intervals are 95%, from resampling {units.replace('blocks', 'blocks of the stream')}."
    if "first other token" in headings:
        caption += " The first other token counts from 0, and is a median over only the answers that differ."
    if "speed ratio" in headings:
        caption += " That of speed does not cover a machine whose load changed between the runs."
    if untimed := why_untimed(results.pairs):
        caption += f" No speed ratio is given for runs with {', or with '.join(untimed)}."
    return Sheet("comparison", "Against the baseline", ["run", "baseline"], headings, _behind(leading, rows), caption)


def _recall(results: Results) -> Sheet | None:
    if results.recall.empty:
        return None
    ends = ["accuracy", "accuracy_low", "accuracy_high"]
    grid = results.recall.pivot_table(ends, "run_id", "distance", sort=False)
    grid.columns = grid.columns.map(lambda column: column[0].replace("accuracy", str(column[1])))
    distances = sorted(results.recall["distance"].unique())
    headings, rows = _numbers(grid, [(str(distance), f"{distance:,}", numbers.percent) for distance in distances])
    cells = _behind([[Cell(results.labels[run_id])] for run_id in grid.index], rows)
    return Sheet(
        "recall", "Codes recalled, by their distance in tokens", ["run"], headings, cells, "Intervals are 95%."
    )
