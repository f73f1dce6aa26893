"""Picks, for each baseline, the setting with the least cache memory whose intervals stay within the bounds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.results.columns import Row
from harness.results.compare.alignment import AlignedPair
from harness.results.compare.bounds import Bound
from harness.results.completeness import is_finished
from harness.results.labels import pooled_labels
from harness.results.number_formats import significant
from harness.settings.keys import SEED_KEYS

_COLUMNS = (
    "setting",
    "baseline",
    "is_within",
    "is_chosen",
    "reason",
    "cache_bytes",
    "baseline_cache_bytes",
    "decode_speed_ratio",
    "decode_speed_ratio_low",
    "decode_speed_ratio_high",
    "run_ids",
)

Figures = Mapping[str, Mapping[Any, Any]]  # a table's rows, by run_id


def decision_table(
    pairs: Sequence[AlignedPair], comparison: pd.DataFrame, summary: pd.DataFrame, bounds: Sequence[Bound]
) -> pd.DataFrame:
    """Gives a row for each setting, the smallest cache first. A setting is within only if each of its seeds is."""
    if not (bounds and pairs):
        return pd.DataFrame(columns=_COLUMNS)
    compared = {row["run_id"]: row for row in comparison.to_dict("records")}
    summed = {row["run_id"]: row for row in summary.to_dict("records")}
    runs = [run for aligned in pairs for run in (aligned.pair.run, aligned.pair.baseline)]
    labels = dict(zip(runs, pooled_labels((run.manifest, SEED_KEYS) for run in runs), strict=True))
    by_setting = defaultdict(list)
    for aligned in pairs:
        by_setting[labels[aligned.pair.run], labels[aligned.pair.baseline]].append(aligned)

    rows: list[Row] = []
    for (setting, baseline), seeds in by_setting.items():
        reasons = (reason for aligned in seeds for reason in _objections(aligned, compared, summed, bounds))
        reason = next(reasons, None)
        row = {"setting": setting, "baseline": baseline, "is_within": reason is None, "reason": reason}
        rows.append(row | _savings(seeds, compared))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    # Of two caches of one size, one that is clearly faster comes first, and else the one closer to its baseline.
    fastest = table["decode_speed_ratio_low"].where(table["is_within"]).groupby(table["cache_bytes"]).transform("max")
    is_slower = table["decode_speed_ratio_high"] < fastest
    divergences = [max(compared[run_id]["kl"] for run_id in row["run_ids"].split()) for row in rows]
    table = table.iloc[np.lexsort((divergences, is_slower, table["cache_bytes"]))]
    table["is_chosen"] = table["is_within"] & (table.groupby("baseline")["is_within"].cumsum() == 1)
    return table.reset_index(drop=True)


def _objections(aligned: AlignedPair, compared: Figures, summed: Figures, bounds: Sequence[Bound]) -> Iterator[str]:
    """Yields each reason for which a run is not shown to be within the bounds."""
    run = aligned.pair.run
    baseline = aligned.pair.baseline
    if not (is_finished(run) and is_finished(baseline)):
        yield "it or its baseline did not finish"
    if len(aligned.turns) < sum(turn.has_output for turn in baseline.turns):
        yield "it lacks some of its baseline's turns"
    if compared[run.run_id]["tells_nothing"]:
        yield "it evicted and quantised nothing, so it was not put to the test"
    for bound in bounds:
        row = (compared if bound.is_of_comparison else summed)[run.run_id]
        end = bound.name + ("_high" if bound.sign == "<=" else "_low")
        worst = row.get(end, row.get(bound.name))  # a count has no interval
        if pd.isna(row.get(bound.name)):
            yield f"it has no {bound.name}"
        elif pd.isna(worst):
            yield f"there is too little data for an interval of {bound.name}"
        elif bound.sign == "<=" and worst > bound.limit:
            yield f"{bound.name} may be as high as {significant(worst)}"
        elif bound.sign == ">=" and worst < bound.limit:
            yield f"{bound.name} may be as low as {significant(worst)}"


def _savings(seeds: Sequence[AlignedPair], compared: Figures) -> Row:
    sizes = [aligned.decoding_caches() for aligned in seeds if aligned.turns]
    speeds = pd.DataFrame([compared[aligned.pair.run.run_id] for aligned in seeds])
    return {
        "cache_bytes": max((size for size, _ in sizes), default=math.nan),
        "baseline_cache_bytes": max((size for _, size in sizes), default=math.nan),
        "decode_speed_ratio": speeds["decode_speed_ratio"].median(),
        "decode_speed_ratio_low": speeds["decode_speed_ratio_low"].min(),
        "decode_speed_ratio_high": speeds["decode_speed_ratio_high"].max(),
        "run_ids": " ".join(speeds["run_id"]),
    }
