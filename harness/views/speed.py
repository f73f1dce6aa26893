"""The results of `task=speed` for people: a table, and a headline."""

import pandas as pd

from harness.analysis.number_formats import megabytes, milliseconds
from harness.analysis.results import Results
from harness.analysis.tables import SPEED_COLUMNS
from harness.analysis.timing import disturbance_of, took_turns
from harness.tasks.speed import MEASURED
from harness.views.display import BUSY, THROUGHPUT_NOTE, DisplayTable, entries, headings_of, run_entry, shown_columns
from harness.wording import listed

_MOST_NAMED = 4


def speed_display(results: Results) -> DisplayTable | None:
    if results.speed.empty:
        return None
    records = results.speed.to_dict("records")
    columns = shown_columns(records, SPEED_COLUMNS)
    busy = {run.run_id for run in results.runs if disturbance_of(run)}
    rows = []
    for record, figures in zip(records, entries(records, columns), strict=True):
        remark = BUSY if record["run_id"] in busy else ""
        if record["status"] != MEASURED:
            remark = record["status"]
        rows.append([run_entry(results, record["run_id"], remark), *figures])

    repeats = results.speed["repeats"].max()
    sentences = [f"Times are medians of {repeats} repeats, with 95% intervals."]
    if repeats < 2:
        sentences = ["Times are from one trial each."]
    if results.speed["run_id"].nunique() > 1:
        sentences.append("The runs took turns." if took_turns(results.runs) else "The runs were not timed together.")
    sentences += [THROUGHPUT_NOTE, "The cache is that of one row, and the peak is the whole process's."]
    if any(run.spec.model.random_weights for run in results.runs):
        sentences.append("The weights are random.")
    title = "Speed by context length"
    run_ids = list(results.speed["run_id"])
    return DisplayTable("speed", title, ["run"], headings_of(columns), rows, " ".join(sentences), run_ids)


def common_length(measured: pd.DataFrame) -> int:
    """Gives the longest of the context lengths that the most runs reached."""
    return int(measured["context_tokens"].mode().max())


def speed_headline(results: Results) -> str:
    measured = results.speed[results.speed["status"] == MEASURED]
    if measured.empty:
        return "No context length fitted."
    length = common_length(measured)
    rows = measured[measured["context_tokens"] == length].sort_values("token_s").to_dict("records")
    named = rows if len(rows) <= _MOST_NAMED else [rows[0], rows[-1]]
    times = [f"{milliseconds(row['token_s'])} ms with {results.labels[row['run_id']]}" for row in named]
    sizes = [megabytes(row["cache_bytes"]) for row in named]
    span = listed(times) if len(named) == len(rows) else f"from {times[0]} to {times[1]}"
    caches = "The cache took" if len(named) == 1 else "Their caches took"
    if len(rows) > 1 and not rows[0]["token_s_high"] < rows[-1]["token_s_low"]:
        span += ", and the intervals do not tell these apart"
    sentence = f"After {length:,} tokens, a decode step took {span}. {caches} {listed(sizes)} MB a row."
    misfits = len(results.speed) - len(measured)
    return f"{sentence} {misfits} of the {len(results.speed)} cases did not fit." if misfits else sentence
