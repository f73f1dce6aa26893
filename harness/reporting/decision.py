"""The answer to `compare --within`, as a table and in sentences."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from harness.reporting.display import DisplayTable, Entry, entries, headings_of, number_column, run_by_id, shown_columns
from harness.results.collection import Results
from harness.results.labels import with_cache_settings
from harness.results.number_formats import interval, megabytes, percent, ratio
from harness.wording import listed, with_brackets

_COLUMNS = (
    number_column("cache_bytes", "cache, MB", megabytes),
    number_column("decode_speed_ratio", "speed ratio", ratio),
)


def decision_display(results: Results) -> DisplayTable | None:
    if results.decision.empty:
        return None
    records = results.decision.to_dict("records")
    columns = shown_columns(records, _COLUMNS)
    has_several_baselines = results.decision["baseline"].nunique() > 1
    rows = []
    for record, figures in zip(records, entries(records, columns), strict=True):
        verdict = "yes, and the smallest" if record["is_chosen"] else "yes"
        if not record["is_within"]:
            verdict = f"no: {record['reason']}"
        label = f"{record['setting']} against {record['baseline']}" if has_several_baselines else record["setting"]
        rows.append([Entry(label), Entry(verdict), *figures])
    caption = "A setting is within a bound if its whole 95% interval is, under each of its seeds."
    if any(aligned.compresses for aligned in results.paired):
        caption += " A cache that compresses its prompt is counted at its size after that, and not at its peak."
    title = f"Settings within {_bounds(results)}"
    return DisplayTable("decision", title, ["setting", "within"], headings_of(columns), rows, caption)


def decision_headline(results: Results) -> str:
    sentences = []
    for baseline, settings in results.decision.groupby("baseline", sort=False):
        chosen = settings[settings["is_chosen"]].to_dict("records")
        if chosen:
            run = run_by_id(results, chosen[0]["run_ids"].split()[0])
            name = with_cache_settings(chosen[0]["setting"], run.manifest)
            sentences.append(f"Against {baseline}, the smallest cache within {_bounds(results)} is {name}.")
            sentences.append(f"It {_memory(chosen[0])}, and {_speed(chosen[0])}.")
        else:
            sentences.append(f"Against {baseline}, no cache is shown to stay within {_bounds(results)}.")
    if results.comparison["past_context_tokens"].any():
        sentences.append("KL, top token and change in loss cover only the trained context.")
    return " ".join(sentences)


def _bounds(results: Results) -> str:
    signs = {"<=": "≤", ">=": "≥"}
    return listed([f"{bound.name} {signs[bound.sign]} {bound.limit:g}" for bound in results.bounds])


def _memory(row: Mapping[Any, Any]) -> str:
    saved = 1 - row["cache_bytes"] / row["baseline_cache_bytes"]
    sizes = f"{megabytes(row['cache_bytes'])} MB against {megabytes(row['baseline_cache_bytes'])}"
    return with_brackets(f"saves {percent(saved)} of the cache memory" if saved > 0 else "saves no memory", sizes)


def _speed(row: Mapping[Any, Any]) -> str:
    speed = row["decode_speed_ratio"]
    if pd.isna(speed):
        return "has no speed ratio"
    figure = with_brackets(f"{ratio(speed)} times as fast", interval(row, "decode_speed_ratio", ratio))
    if row["decode_speed_ratio_low"] > 1:
        return f"saves {percent(1 - 1 / speed)} of the time per token, decoding {figure}"
    if row["decode_speed_ratio_high"] < 1:
        return f"takes {percent(1 / speed - 1)} longer for each token, decoding {figure}"
    return f"saves no time that could be measured, decoding {figure}"
