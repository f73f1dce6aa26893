"""The finding of `task=speed`."""

from collections.abc import Sequence

import pandas as pd

from harness.analysis.number_formats import (
    megabytes,
    milliseconds,
    rate,
    ratio,
)
from harness.analysis.results import Results
from harness.tasks.speed import MEASURED
from harness.views.display import (
    Row,
    fastest_first,
    fills_memory,
)
from harness.views.headline.phrases import MOST_NAMED, estimate
from harness.wording import counted, in_bytes, listed


def speed_finding(results: Results) -> str:
    measured = results.speed[results.speed["status"] == MEASURED]
    if measured.empty:
        return "No context length fitted."
    rows = fastest_first(measured)
    sentence = _throughputs(results, rows) if fills_memory(rows) else _step_times(results, rows.to_dict("records"))
    misfits = len(results.speed) - len(measured)
    return f"{sentence} {misfits} of the {len(results.speed)} cases did not fit." if misfits else sentence


def _step_times(results: Results, rows: Sequence[Row]) -> str:
    named = rows if len(rows) <= MOST_NAMED else [rows[0], rows[-1]]
    times = [f"{milliseconds(row['token_s'])} ms with {results.labels[row['run_id']]}" for row in named]
    sizes = [megabytes(row["cache_bytes"]) for row in named]
    span = listed(times) if len(named) == len(rows) else f"from {times[0]} to {times[1]}"
    caches = "The cache took" if len(named) == 1 else "Their caches took"
    if len(rows) > 1 and not rows[0]["token_s_high"] < rows[-1]["token_s_low"]:
        span += ", and the intervals do not tell these apart"
    return f"After {rows[0]['context_tokens']:,} tokens, a decode step took {span}. {caches} {listed(sizes)} MB a row."


def _throughputs(results: Results, table: pd.DataFrame) -> str:
    """Sets side by side only the runs that had the most memory. The others had another question to answer."""
    memory = table["cache_memory_bytes"].max()
    rows = table[table["cache_memory_bytes"].isin([memory])].to_dict("records")
    named = rows if len(rows) <= MOST_NAMED else [rows[0], rows[-1]]
    name = "throughput_tokens_per_s"
    units = [" tokens a second", *[""] * len(named)]
    rates = [
        f"{rate(row[name])}{unit} with {results.labels[row['run_id']]} ({counted(row['batch_size'], 'row')})"
        for row, unit in zip(named, units, strict=False)
    ]
    span = listed(rates) if len(named) == len(rows) else f"from {rates[0]} down to {rates[1]}"
    if len(rows) > 1 and not rows[0][f"{name}_low"] > rows[-1][f"{name}_high"]:
        span += ", and the intervals do not tell these apart"
    best = rows[0]
    case = f"With {in_bytes(memory)} for caches and prompts of {best['context_tokens']:,} tokens"
    sentence = f"{case}, throughput was {span}."
    if pd.isna(best["throughput_ratio"]):
        return sentence
    return f"{sentence} The first is {estimate(best, 'throughput_ratio', ratio, 'times')} the full cache's throughput."
