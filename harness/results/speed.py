"""The table of `task=speed`: a row for each run and context length."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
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
        if measured:
            row["status"] = MEASURED
            row |= _figures(measured, run.manifest.batch_limit or 1)
        else:
            row["status"] = _STATUS_OF_MISFIT[trials[0].meta.get(MISFIT, CONTEXT)]
        yield row


def _figures(trials: Sequence[TurnRecord], rows: int) -> Row:
    ttft_s = np.array([trial.measures.ttft_s for trial in trials], float)
    token_s = np.array([_token_s(trial) for trial in trials])
    tokens = len(trials[0].tokens)
    throughput = rows * tokens / (ttft_s + (tokens - 1) * token_s)
    row: Row = {
        "cache_bytes": max(trial.measures.cache_bytes or 0 for trial in trials),
        "peak_memory_bytes": statistics.median_high(trial.measures.peak_memory_bytes or 0 for trial in trials) or None,
    }
    for name, values in (("ttft_s", ttft_s), ("token_s", token_s), ("throughput_tokens_per_s", throughput)):
        row |= median_interval(values).as_row(name)
    return row


def _token_s(trial: TurnRecord) -> float:
    """Gives the mean seconds of a trial's decode steps.

    Each trial captures its CUDA graphs anew, which a long run seldom does. So those steps are left out.
    """
    steps = list(enumerate(trial.tokens.step_s))[1:]
    replayed = [seconds for index, seconds in steps if index not in trial.measures.capturing_tokens]
    return statistics.fmean(replayed or trial.tokens.step_s[1:])


def took_turns(runs: Sequence[SavedRun]) -> bool:
    """Tells whether all the runs of `task=speed` were interleaved with one another."""
    timed = [run for run in runs if run.task.measures_speed and run.turns]
    groups = [{attempt.interleaving for attempt in run.manifest.attempts} for run in timed]
    return len(groups) < 2 or bool(set.intersection(*groups))
