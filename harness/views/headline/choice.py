"""The finding of `compare --within`: the smallest cache that stays within the bounds."""

from collections.abc import Iterator, Sequence

import pandas as pd

from harness.analysis.decision import paired_values
from harness.analysis.labels import with_cache_settings
from harness.analysis.number_formats import (
    megabytes,
    metric_format,
    percent,
    ratio,
)
from harness.analysis.results import Results
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import WITHIN_ROUNDING, completed_share, completed_turns
from harness.metrics.requested import ACCURACY
from harness.views.display import (
    Row,
    listed_bounds,
    paragraph,
    run_by_id,
)
from harness.views.headline.phrases import compression_cost, estimate, times_as_fast
from harness.wording import with_brackets

_MOST_OBSTACLES = 3


def choice(results: Results) -> str:
    sentences = []
    for baseline, settings in results.decision.groupby("baseline", sort=False):
        chosen = settings[settings["is_chosen"]].to_dict("records")
        if chosen:
            run = run_by_id(results, chosen[0]["run_ids"].split()[0])
            name = with_cache_settings(chosen[0]["setting"], run.manifest)
            sentences.append(f"Against {baseline}, the smallest cache within {listed_bounds(results)} is {name}.")
            sentences.append(f"It {_memory_saved(chosen[0])}, and {_time_saved(chosen[0])}.")
            sentences += _costs(results, chosen[0]["run_ids"].split())
        else:
            sentences.append(f"Against {baseline}, no cache is shown to stay within {listed_bounds(results)}.")
        sentences += _obstacles(settings)
    if results.comparison["past_context_tokens"].any():
        sentences.append("KL, top token and change in loss cover only the trained context.")
    return paragraph(*sentences, unanswered_note(ACCURACY, results.run_metrics))


def _memory_saved(row: Row) -> str:
    saved = 1 - row["cache_bytes"] / row["baseline_cache_bytes"]
    sizes = f"{megabytes(row['cache_bytes'])} MB against {megabytes(row['baseline_cache_bytes'])}"
    return with_brackets(f"saves {percent(saved)} of the cache memory" if saved > 0 else "saves no memory", sizes)


def _time_saved(row: Row) -> str:
    speed = row["decode_speed_ratio"]
    if pd.isna(speed):
        return "has no speed ratio"
    if not times_as_fast(row):
        return (
            f"saves no time that could be measured, with a speed ratio of {estimate(row, 'decode_speed_ratio', ratio)}"
        )
    if row["decode_speed_ratio_low"] > 1:
        return f"saves {percent(1 - 1 / speed)} of the time per token, decoding {times_as_fast(row)}"
    return f"takes {percent(1 / speed - 1)} longer for each token, decoding {times_as_fast(row)}"


def _costs(results: Results, run_ids: Sequence[str]) -> Iterator[str]:
    """Says what a bound on KL or memory does not show of the chosen setting."""
    seeds = [aligned for aligned in results.aligned_pairs if aligned.pair.run.run_id in run_ids]
    runs = [aligned.pair.run for aligned in seeds]
    rows = results.comparison[results.comparison["run_id"].isin(run_ids)]
    if rows["within_rounding"].any():
        yield f"Its KL is {WITHIN_ROUNDING}."
    mean_s = rows["compression_s"].mean()
    if pd.notna(mean_s):
        yield compression_cost(mean_s)
    for name in results.guarded_metrics:
        values = paired_values(seeds, name)
        if len(values):
            of_run, of_baseline = map(metric_format(results.metric_kinds[name]), values[["run", "baseline"]].mean())
            yield f"Its {name} was {of_run}, against the baseline's {of_baseline}."
    if completed_share(runs) < 1:
        yield f"It completed only {completed_turns(runs)}, and its baseline no more."


def _obstacles(settings: pd.DataFrame) -> Iterator[str]:
    """Says what ruled out the settings that are smaller than the chosen one, from the largest of them down."""
    smaller = settings[settings["is_chosen"].cumsum() == 0]
    for row in smaller[::-1].head(_MOST_OBSTACLES).to_dict("records"):
        reason = "another setting completed more of the turns" if row["is_within"] else row["reason"]
        yield f"{row['setting']} is not chosen, since {reason}."
