"""What a table for people is made of, and the remarks and phrases that several views share."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from harness.analysis import number_formats as formats
from harness.analysis.breakdown import Dimension, swept_dimensions
from harness.analysis.columns import Column
from harness.analysis.results import Results
from harness.analysis.run_state import (
    EVICTED_NOTHING,
    WITHIN_ROUNDING,
    completed_turns,
    evicted_nothing,
    state_of,
    unanswered_turns,
)
from harness.analysis.timing import disturbance_of, has_own_times, unlike_batch_limit
from harness.store.saved_run import SavedRun
from harness.wording import counted, in_bytes, listed

Row = Mapping[Any, Any]
Rows = Sequence[Row]

BUSY_MACHINE = "busy machine"
TELLS_NOTHING = "tells nothing"
THROUGHPUT_NOTE = "Throughput is the new tokens of all rows, over the time of prefill and decoding."


@dataclass(frozen=True)
class Entry:
    text: str
    value: float | None = None  # what it sorts by, if not its text
    below: str = ""  # a number's interval, or a remark
    is_best: bool = False  # of its column


@dataclass(frozen=True)
class DisplayTable:
    name: str
    title: str
    names: Sequence[str]  # the headings of its columns of text, which come first
    headings: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    caption: str
    run_ids: Sequence[str] = ()  # of each row, where the rows are runs
    keys: int = 0  # the first so many headings are swept keys, which the names hold too


def shown_columns(rows: Rows, columns: Iterable[Column]) -> list[Column]:
    """Keeps the columns that have a heading and hold something."""

    def holds_something(column: Column) -> bool:
        present = [row[column.name] for row in rows if pd.notna(row[column.name])]
        return any(present) if column.hides_zeros else bool(present)

    return [column for column in columns if column.heading and holds_something(column)]


def table_of(
    name: str,
    title: str,
    labels: Mapping[str, Sequence[Entry]],
    rows: Rows,
    columns: Sequence[Column],
    caption: str,
    run_ids: Iterable[str] = (),
) -> DisplayTable:
    """`labels` are the columns of text by their headings. The figures of `rows` follow them."""
    body = [[*texts, *figures] for *texts, figures in zip(*labels.values(), entries(rows, columns), strict=True)]
    return DisplayTable(name, title, list(labels), headings_of(columns), body, caption, list(run_ids))


def entries(rows: Rows, columns: Sequence[Column]) -> list[list[Entry]]:
    return [[entry_of(row, column.name, column.show) for column in columns] for row in rows]


def entry_of(row: Row, name: str, show: formats.Show) -> Entry:
    value = row[name]
    if isinstance(value, str):
        return Entry(value)
    return Entry("") if pd.isna(value) else Entry(show(value), value, formats.interval(row, name, show))


def run_by_id(results: Results, run_id: str) -> SavedRun:
    return next(run for run in results.runs if run.run_id == run_id)


def labels_by_saved_id(results: Results) -> dict[str, str]:
    return {run.saved_id: results.labels[run.run_id] for run in results.runs}


def busy_remark(run: SavedRun) -> str:
    return BUSY_MACHINE if disturbance_of(run) and not run.shared_batches else ""


def batch_remarks(runs: Sequence[SavedRun]) -> dict[str, str]:
    """Each run's batch by its run_id, where their own times differ for that reason."""
    if not unlike_batch_limit(runs):
        return {}
    return {run.run_id: f"batch {math.ceil(run.largest_batch)}" for run in runs if run.turns and has_own_times(run)}


def run_entry(results: Results, run_id: str, *remarks: str) -> Entry:
    """Names a run, with what keeps its figures from standing for its settings."""
    flaws = flaws_of([run_by_id(results, run_id)])
    return Entry(results.labels[run_id], below=" · ".join(filter(None, (*flaws, *remarks))))


def comparison_remark(pair: Row) -> str:
    """Says why a row of the comparison is no evidence of how close its cache stays."""
    if pair["tells_nothing"]:
        return TELLS_NOTHING if pair["paired_turns"] else ""
    return WITHIN_ROUNDING if pair["within_rounding"] else ""


def flaws_of(seeds: Sequence[SavedRun]) -> list[str]:
    flaws = list(dict.fromkeys(filter(None, map(state_of, seeds))))
    if not flaws and any(map(unanswered_turns, seeds)):
        flaws.append(seeds[0].task.describe_overflow(completed_turns(seeds)))
    if all(map(evicted_nothing, seeds)):
        flaws.append(EVICTED_NOTHING)
    return flaws


def own_turns_note(results: Results, metrics: Collection[str]) -> str:
    """Explains why a run's own mean of the main metric is not its setting's in the ranking, where it is not."""
    ranking = results.main_ranking
    if ranking is None or ranking.metric not in metrics or ranking.metric not in results.metric_kinds:
        return ""
    mean_by_run = dict(zip(results.summary["run_id"], results.summary[ranking.metric], strict=True))
    settings = zip(ranking.table["mean"], ranking.table["run_ids"], strict=True)
    if all(math.isclose(mean, mean_by_run[run_id]) for mean, run_ids in settings for run_id in run_ids.split()):
        return ""
    pooled = ", and pool a setting's runs" if (ranking.table["runs"] > 1).any() else ""
    return (
        f"Here {ranking.metric} is each run's own mean, over all the turns in which it has a score. To compare "
        f"settings, go by the ranking's means, which cover only the turns that every setting has{pooled}."
    )


def with_swept_keys(table: DisplayTable, results: Results) -> DisplayTable:
    """Adds a column for each swept key after the names, so that the rows can be sorted by it."""
    if not table.run_ids:
        return table
    keys = [one for one in swept_dimensions(results, with_seeds=True) if one.name != "cache"]
    rows = []
    for run_id, row in zip(table.run_ids, table.rows, strict=True):
        values = [value_entry(one, one.of_run(run_id)) for one in keys]
        rows.append([*row[: len(table.names)], *values, *row[len(table.names) :]])
    return replace(table, headings=[*(one.heading for one in keys), *table.headings], rows=rows, keys=len(keys))


def value_entry(dimension: Dimension, value: object) -> Entry:
    if value is None:
        return Entry("")
    return Entry(dimension.show(value), value if isinstance(value, int | float) else None)


def number_column(name: str, heading: str, show: formats.Show) -> Column:
    return Column(name, "float64", heading=heading, show=show)


def headings_of(columns: Sequence[Column]) -> list[str]:
    return [str(column.heading) for column in columns]


def listed_bounds(results: Results) -> str:
    signs = {"<=": "≤", ">=": "≥"}
    return listed([f"{bound.name} {signs[bound.sign]} {bound.limit:g}" for bound in results.bounds])


def fills_memory(speed: pd.DataFrame) -> bool:
    """Whether any of the speed table's rows is of `runner.batch_size=max`, whose steps do not compare."""
    return bool(speed["cache_memory_bytes"].notna().any())


def rows_note(speed: pd.DataFrame) -> str:
    if not fills_memory(speed):
        return ""
    sizes = listed([in_bytes(size) for size in speed["cache_memory_bytes"].dropna().unique()], "or")
    return f"The rows are the most whose caches fit in {sizes} at their peak, so compare the runs by throughput."


def fastest_first(measured: pd.DataFrame) -> pd.DataFrame:
    """The speed table's rows at the longest of the context lengths that the most runs reached."""
    length = int(measured["context_tokens"].mode().max())
    rows = measured[measured["context_tokens"] == length]
    return (
        rows.sort_values("throughput_tokens_per_s", ascending=False)
        if fills_memory(rows)
        else rows.sort_values("token_s")
    )


def paragraph(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def listed_or_counted(names: Sequence[str], noun: str, most: int = 3) -> str:
    return listed(names) if len(names) <= most else counted(len(names), noun)


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
