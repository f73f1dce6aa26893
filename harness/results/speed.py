"""The table of `task=speed`: a row for each run and context length."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from harness.records import TurnRecord
from harness.results import number_formats as formats
from harness.results.columns import Column, Row, estimate_columns
from harness.results.intervals import median_interval
from harness.results.tables import labelled_table
from harness.store.saved_run import SavedRun
from harness.tasks.speed import CONTEXT, LENGTH, MEMORY, MISFIT

MEASURED = "measured"
_STATUS_OF_MISFIT = {CONTEXT: "past the context", MEMORY: "out of memory"}

SPEED_COLUMNS = (
    Column("context_tokens", "int64", heading="context", show=formats.count),
    Column("batch_size", "int64"),
    Column("status", "str"),
    Column("repeats", "int64"),
    *estimate_columns("ttft_s", "first token, s", formats.seconds),
    *estimate_columns("token_s", "token, ms", formats.milliseconds),
    *estimate_columns("throughput_tokens_per_s", "throughput, tok/s", formats.rate),
    Column("cache_bytes", "Int64", heading="cache, MB", show=formats.megabytes),
    Column("peak_memory_bytes", "Int64", heading="peak, MB", show=formats.megabytes),
)


def speed_table(runs: Sequence[SavedRun]) -> pd.DataFrame:
    return labelled_table(runs, [list(_rows(run)) for run in runs], SPEED_COLUMNS)


def _rows(run: SavedRun) -> Iterator[Row]:
    if not run.task.measures_speed:
        return
    by_length = defaultdict(list)
    for turn in run.turns:
        by_length[turn.meta[LENGTH]].append(turn)
    for length, trials in sorted(by_length.items()):
        measured = [trial for trial in trials if trial.is_answered]
        row: Row = dict.fromkeys(column.name for column in SPEED_COLUMNS)
        row |= {"context_tokens": length, "batch_size": run.manifest.batch_limit, "repeats": len(measured)}
        row["status"] = MEASURED if measured else _STATUS_OF_MISFIT[trials[0].meta.get(MISFIT, CONTEXT)]
        yield row | _figures(measured) if measured else row


def _figures(trials: Sequence[TurnRecord]) -> Row:
    values = {
        "ttft_s": [trial.measures.ttft_s or math.nan for trial in trials],
        "token_s": [statistics.fmean(trial.tokens.step_s[1:]) for trial in trials],
        "throughput_tokens_per_s": [len(trial.tokens) / (trial.measures.step_share_s or math.nan) for trial in trials],
    }
    row: Row = {
        "cache_bytes": max(trial.measures.cache_bytes for trial in trials),
        "peak_memory_bytes": statistics.median_high(trial.measures.peak_memory_bytes or 0 for trial in trials) or None,
    }
    for name, of_trials in values.items():
        row |= median_interval(of_trials).as_row(name)
    return row
