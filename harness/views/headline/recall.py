"""The finding of runs that were asked for planted facts: what a cache forgot."""

from collections import defaultdict

import numpy as np
import pandas as pd

from harness.analysis.number_formats import (
    percent,
)
from harness.analysis.results import Results
from harness.views.display import (
    listed_or_counted,
    paragraph,
    run_by_id,
)
from harness.views.headline.phrases import MOST_NAMED, Finding
from harness.views.headline.trade_off import trade_off
from harness.wording import listed


def recall_finding(results: Results, compared: pd.DataFrame) -> Finding:
    """`compared` are the rows of the comparison whose caches were put to the test."""
    of_all_runs = _of_all_runs(results)
    by_run = dict(list(results.recall.groupby("run_id", sort=False)))
    compared = compared[compared["run_id"].isin(by_run) & compared["baseline_run_id"].isin(by_run)]
    if compared.empty:
        return Finding(of_all_runs)
    hits = compared["run_id"].map(lambda run_id: _hits(by_run[run_id]))
    best_first = compared.assign(hits=hits).sort_values(["hits", "kl"], ascending=[False, True])
    run_id, baseline_id = best_first[["run_id", "baseline_run_id"]].iloc[0]
    rows = by_run[run_id]
    baseline_rows = by_run[baseline_id]
    cache = trade_off(results, [run_id])
    outcome = _by_budget(rows, run_by_id(results, run_id).spec.budget)
    baseline = cache.baseline
    partial = results.standings.why_not_whole([baseline_id])
    of_baseline = f"{baseline} {partial}, and" if partial else baseline
    recalled = f"recalled {outcome}, where {of_baseline} recalled {_count(baseline_rows)}"
    gains = f"Against {baseline}, {cache.name} {listed(cache.savings)}"
    shared = rows.merge(baseline_rows, on="distance", suffixes=("", "_baseline"))
    has_forgotten = shared["accuracy"].sum() < shared["accuracy_baseline"].sum()
    verdict = paragraph(
        f"{gains}, but it forgot: it {recalled}." if has_forgotten else f"{gains}. It {recalled}.",
        "No other compared run recalled more." if len(compared) > 1 else "",
        cache.provisos(results),
    )
    return Finding(verdict, of_all_runs if len(compared) > 1 else "")


def _by_budget(rows: pd.DataFrame, budget: int | None) -> str:
    if not _spans(rows, budget):
        return f"{_count(rows)} facts"
    within = rows["distance"] <= budget
    return f"{_count(rows[within])} facts from the last {budget:,} tokens and {_count(rows[~within])} older ones"


def _of_all_runs(results: Results) -> str:
    by_outcome = defaultdict(list)
    best_first = sorted(results.recall.groupby("run_id", sort=False), key=lambda group: -group[1]["accuracy"].mean())
    for run_id, rows in best_first:
        budget = run_by_id(results, str(run_id)).spec.budget
        words = f"{_share(rows)} at up to {rows['distance'].max():,} tokens"
        if _spans(rows, budget):
            within = rows["distance"] <= budget
            words = f"{_share(rows[within])} within the budget and {_share(rows[~within])} beyond it"
        by_outcome[words].append(results.labels[str(run_id)])
    parts = [f"{listed_or_counted(names, 'run', MOST_NAMED)} recalled {words}" for words, names in by_outcome.items()]
    more = " The table has the other runs." if len(parts) > MOST_NAMED else ""
    return f"Of the facts, {'; '.join(parts[:MOST_NAMED])}.{more}"


def _spans(rows: pd.DataFrame, budget: int | None) -> bool:
    """Whether some facts lay within the budget, and some beyond it."""
    return budget is not None and bool(rows["distance"].min() <= budget < rows["distance"].max())


def _hits(rows: pd.DataFrame) -> float:
    """It is a whole number, unless only some samples recalled a fact."""
    return round(float(rows["accuracy"] @ rows["trials"]), 1)


def _count(rows: pd.DataFrame) -> str:
    return f"{_hits(rows):,g} of {rows['trials'].sum():,}"


def _share(rows: pd.DataFrame) -> str:
    return percent(np.average(rows["accuracy"], weights=rows["trials"]))
