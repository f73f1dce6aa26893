"""Builds the tables of turns and of tokens, the summary, and the tables that tasks add."""

import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis import number_formats as formats
from harness.analysis.baselines import speed_baselines
from harness.analysis.columns import SUMMARY_COLUMNS, TURN_COLUMNS, TURN_KEY_COLUMNS, Column, Row, estimate_columns
from harness.analysis.intervals import Estimate, median_interval, wilson
from harness.analysis.labels import varying_keys
from harness.analysis.long_columns import as_cells, has_long_value, meta_values
from harness.analysis.run_state import removed_shares
from harness.metrics.requested import ACCURACY
from harness.records import LABEL_COLUMNS, TokenColumns
from harness.store.derived import ScoredTurns
from harness.store.saved_run import SavedRun
from harness.tasks.speed import MEASURED

SPEED_COLUMNS = (
    Column("context_tokens", "int64", heading="context", show=formats.count),
    Column("batch_size", "int64", heading="rows", show=formats.count),
    Column("cache_memory_bytes", "Int64"),
    Column("status", "str"),
    Column("repeats", "int64"),
    *estimate_columns("ttft_s", "first token, s", formats.seconds),
    *estimate_columns("token_s", "token, ms", formats.milliseconds),
    *estimate_columns("throughput_tokens_per_s", "throughput, tok/s", formats.rate),
    *estimate_columns("throughput_ratio", "throughput ratio", formats.ratio),
    Column("cache_bytes", "Int64", heading="cache, MB", show=formats.megabytes),
    Column("peak_memory_bytes", "Int64", heading="peak, MB", show=formats.megabytes),
)
# The types and headings of these tables are fixed, so that an empty one has its columns too.
_TASK_COLUMNS = {"speed": SPEED_COLUMNS}
_TOKEN_FIELDS = [field.name for field in dataclasses.fields(TokenColumns)]


def labelled_table(
    runs: Sequence[SavedRun], rows_by_run: Sequence[Sequence[Any]], columns: Sequence[Column]
) -> pd.DataFrame:
    """Puts each run's rows behind the columns that tell the runs apart."""
    labels = _run_columns(runs)
    labels = labels.loc[labels.index.repeat(list(map(len, rows_by_run)))].reset_index(drop=True)
    values: dict[str, list[Any]] = {column.name: [] for column in columns}
    for rows in rows_by_run:  # a run at a time, so that its turns stay in the CPU's cache for all the columns
        for column in columns:
            values[column.name] += column.values(rows)
    series = {column.name: _series(values.pop(column.name), column.dtype) for column in columns}
    return pd.concat([labels, pd.DataFrame(series)], axis=1)


def turns_table(runs: Sequence[SavedRun], scored: Sequence[ScoredTurns]) -> pd.DataFrame:
    """It has only the ends of a long text."""
    table = labelled_table(runs, [run.turns for run in runs], TURN_COLUMNS)
    table["removed_share"] = pd.Series([share for run in runs for share in removed_shares(run)], dtype="float64")
    table["extracted_answer"] = pd.Series([text for scores in scored for text in scores.extracted], dtype="str")
    marks = [scores.values.get(ACCURACY, np.full(len(scores.extracted), np.nan)) for scores in scored]
    table["correct"] = pd.Series(np.concatenate(marks)).astype("boolean")
    return table.assign(**{name: _user_column(values) for name, values in meta_values(runs).items()})


def summary_table(runs: Sequence[SavedRun]) -> pd.DataFrame:
    return labelled_table(runs, [[run] for run in runs], SUMMARY_COLUMNS)


def tokens_table(runs: Sequence[SavedRun]) -> pd.DataFrame:
    return next(tokens_in_parts(runs, sys.maxsize))


def tokens_in_parts(runs: Sequence[SavedRun], most_rows: int) -> Iterator[pd.DataFrame]:
    """Yields the tokens table in at least one part. Its text columns take several times the memory of its numbers."""
    turns = labelled_table(runs, [run.turns for run in runs], TURN_KEY_COLUMNS)
    turn_of_token = np.repeat(np.arange(len(turns)), [len(turn.tokens) for run in runs for turn in run.turns])
    fields = {name: np.concatenate([run.token_column(name) for run in runs]) for name in _TOKEN_FIELDS}
    for start in range(0, max(1, len(turn_of_token)), most_rows):
        rows = slice(start, start + most_rows)
        part = turns.take(turn_of_token[rows]).reset_index(drop=True)
        yield part.assign(**{name: values[rows] for name, values in fields.items()})


def task_table(runs: Sequence[SavedRun], name: str) -> pd.DataFrame:
    """Joins the rows of the runs whose task adds the table of this name."""
    baselines = speed_baselines(runs)
    rows = [list(_task_rows(run, baselines.get(run))) if run.task.table == name else [] for run in runs]
    if name in _TASK_COLUMNS:
        return labelled_table(runs, rows, _TASK_COLUMNS[name])
    keys = dict.fromkeys(key for of_run in rows for row in of_run for key in row)
    return labelled_table(runs, rows, [Column(key, "object") for key in keys]).infer_objects()


def _series(values: list[Any], dtype: str) -> "pd.Series[Any]":
    """A count that a server does not tell stays empty, which takes pandas' other type of integer."""
    series: pd.Series[Any] = pd.Series(values, dtype="Int64" if dtype == "int64" and None in values else dtype)
    return series


def _task_rows(run: SavedRun, speed_baseline: SavedRun | None) -> Iterator[Row]:
    of_baseline = list(_given_rows(speed_baseline)) if speed_baseline else []
    for given in _given_rows(run):
        row: Row = {}
        for name, value in (given | _throughput_ratios(given, of_baseline)).items():
            row |= _estimate(value).as_row(name) if isinstance(value, list) else {name: value}
        yield row


def _given_rows(run: SavedRun) -> Iterator[Row]:
    return run.task.table_rows(run.turns, run.manifest.batch_limit)


def _throughput_ratios(row: Row, of_baseline: Sequence[Row]) -> Row:
    """Sets each repeat against the baseline's that ran beside it, at the same length and in the same memory."""
    case = itemgetter("context_tokens", "cache_memory_bytes", "status")
    for base in of_baseline:
        if case(base) == case(row) and row["status"] == MEASURED:
            repeats = zip(row["throughput_tokens_per_s"], base["throughput_tokens_per_s"], strict=False)
            return {"throughput_ratio": [throughput / baseline for throughput, baseline in repeats]}
    return {}


def _estimate(trials: Sequence[float]) -> Estimate:
    are_marks = isinstance(trials[0], bool)
    return wilson(sum(trials) / len(trials), len(trials)) if are_marks else median_interval(trials)


def _run_columns(runs: Sequence[SavedRun]) -> pd.DataFrame:
    """A row for each run, with its labels and the keys that vary between the runs."""
    columns = {name: pd.Series([getattr(run.manifest, name) for run in runs], dtype="str") for name in LABEL_COLUMNS}
    for key in varying_keys([run.spec.by_key for run in runs]):
        columns[key] = _user_column([run.spec.by_key.get(key) for run in runs])
    return pd.DataFrame(columns)


def _user_column(values: Sequence[Any]) -> "pd.Series[Any]":
    """Keeps users' values in their own type if they share a simple one, and otherwise writes each as JSON."""
    if has_long_value(values):
        return pd.Series([None if cell is None else cell.brief for cell in as_cells(values)], dtype="str")
    present = [value for value in values if value is not None]
    types = {type(value) for value in present}
    if types <= {str}:
        return pd.Series(values, dtype="str")
    if types == {bool}:
        return pd.Series(values, dtype="boolean")
    if types <= {int, float} and all(isinstance(value, float) or abs(value) <= 2**53 for value in present):
        return pd.Series(values, dtype="Int64" if types == {int} else "float64")
    texts = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    return pd.Series(texts, dtype="str")
