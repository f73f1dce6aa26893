"""The answer to `compare --within`, as a table and in sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from harness.analysis.decision import paired_values
from harness.analysis.labels import with_cache_settings
from harness.analysis.number_formats import interval, megabytes, metric_format, percent, ratio, seconds
from harness.analysis.results import Results
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import completed_share, completed_turns
from harness.metrics.requested import ACCURACY
from harness.views.display import DisplayTable, Entry, entries, headings_of, number_column, run_by_id, shown_columns
from harness.wording import listed, with_brackets

_MOST_OBSTACLES = 3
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
    if any(aligned.compresses for aligned in results.aligned_pairs):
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
            sentences += _costs(results, chosen[0]["run_ids"].split())
        else:
            sentences.append(f"Against {baseline}, no cache is shown to stay within {_bounds(results)}.")
        sentences += _obstacles(settings)
    if results.comparison["past_context_tokens"].any():
        sentences.append("KL, top token and change in loss cover only the trained context.")
    return " ".join([*sentences, unanswered_note(ACCURACY, results.run_metrics)]).rstrip()


def _costs(results: Results, run_ids: Sequence[str]) -> Iterator[str]:
    """Says what a bound on KL or memory does not show of the chosen setting."""
    seeds = [aligned for aligned in results.aligned_pairs if aligned.pair.run.run_id in run_ids]
    runs = [aligned.pair.run for aligned in seeds]
    mean_s = results.comparison.loc[results.comparison["run_id"].isin(run_ids), "compression_s"].mean()
    if pd.notna(mean_s):
        yield compression_cost(mean_s)
    for name in results.guarded_metrics:
        values = paired_values(seeds, name)
        if len(values):
            of_run, of_baseline = map(metric_format(results.metric_kinds[name]), values[["run", "baseline"]].mean())
            yield f"Its {name} was {of_run}, against the baseline's {of_baseline}."
    if completed_share(runs) < 1:
        yield f"It completed only {completed_turns(runs)}, and its baseline no more."


def compression_cost(mean_s: float) -> str:
    return f"Compressing a prompt took {seconds(mean_s)} s, which the speed ratio leaves out."


def _obstacles(settings: pd.DataFrame) -> Iterator[str]:
    """Says what ruled out the settings that are smaller than the chosen one, from the largest of them down."""
    smaller = settings[settings["is_chosen"].cumsum() == 0]
    for row in smaller[::-1].head(_MOST_OBSTACLES).to_dict("records"):
        yield f"{row['setting']} is not chosen, since {_reason(row)}."


def _reason(row: Mapping[Any, Any]) -> str:
    return "another setting completed more of the turns" if row["is_within"] else str(row["reason"])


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
    bounds = interval(row, "decode_speed_ratio", ratio)
    figure = with_brackets(f"{ratio(speed)} times as fast", bounds)
    if row["decode_speed_ratio_low"] > 1:
        return f"saves {percent(1 - 1 / speed)} of the time per token, decoding {figure}"
    if row["decode_speed_ratio_high"] < 1:
        return f"takes {percent(1 / speed - 1)} longer for each token, decoding {figure}"
    return f"saves no time that could be measured, with a speed ratio of {with_brackets(ratio(speed), bounds)}"
