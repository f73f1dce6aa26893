"""The finding of runs that were asked for planted facts: what a cache forgot."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from harness.analysis.decision import is_clearly_worse
from harness.analysis.number_formats import (
    percent,
)
from harness.analysis.results import Results
from harness.metrics.requested import ACCURACY
from harness.store.saved_run import SavedRun
from harness.views.display import (
    listed_or_counted,
    paragraph,
    run_by_id,
)
from harness.views.headline.best_cache import best_cache
from harness.views.headline.phrases import MOST_NAMED, Finding
from harness.views.headline.trade_off import trade_off
from harness.wording import listed


def recall_finding(results: Results, compared: pd.DataFrame) -> Finding:
    """`compared` are the rows of the comparison whose caches were put to the test."""
    of_all_runs = _of_all_runs(results)
    asked = list(results.recall["run_id"])
    compared = compared[compared["run_id"].isin(asked) & compared["baseline_run_id"].isin(asked)]
    # A cache that had room for every fact would always come first, and tell nothing of forgetting.
    roomy = compared["run_id"].isin([run.run_id for run in results.runs if _has_room_for_all(results, run)])
    compared = compared if roomy.all() else compared[~roomy]
    best = best_cache(results, compared, ACCURACY, lambda run_ids: _accuracy(_of_seeds(results, run_ids)))
    if best is None:
        return Finding(of_all_runs)
    cache = trade_off(results, best.run_ids)
    baseline_ids = [aligned.pair.baseline.run_id for aligned in cache.seeds]
    partial = results.standings.why_not_whole(baseline_ids)
    baseline = f"{cache.baseline} {partial}, and" if partial else cache.baseline
    outcome = _by_budget(_of_seeds(results, best.run_ids), cache.seeds[0].pair.run.spec.budget)
    of_baseline = _of_seeds(results, baseline_ids)
    recalled = f"recalled {outcome}, where {baseline} recalled {_count(of_baseline)}"
    gains = f"Against {cache.baseline}, {cache.name} {listed(cache.savings)}"
    has_forgotten = is_clearly_worse(cache.seeds, ACCURACY, results.metric_kinds[ACCURACY])
    verdict = paragraph(
        f"{gains}, but it forgot: it {recalled}." if has_forgotten else f"{gains}. It {recalled}.",
        f"These are means over {len(best.run_ids)} runs." if len(best.run_ids) > 1 else "",
        "No fact lay beyond its budget." if roomy.all() else "",
        "" if _accuracy(of_baseline) else f"Since {cache.baseline} recalled none, this tells nothing of forgetting.",
        best.how_picked,
        cache.provisos(results),
    )
    return Finding(verdict, of_all_runs if len(set(asked)) > 2 else "")


def _has_room_for_all(results: Results, run: SavedRun) -> bool:
    distances = results.recall.loc[results.recall["run_id"] == run.run_id, "distance"]
    return run.spec.budget is not None and bool((distances <= run.spec.budget).all())


def _of_seeds(results: Results, run_ids: Sequence[str]) -> pd.DataFrame:
    """A row for each distance, with the mean accuracy of the runs."""
    rows = results.recall[results.recall["run_id"].isin(run_ids)]
    return rows.groupby("distance", as_index=False).agg({"accuracy": "mean", "trials": "max"})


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
        words = f"{percent(_accuracy(rows))} at up to {rows['distance'].max():,} tokens"
        if _spans(rows, budget):
            within = rows["distance"] <= budget
            near, far = (percent(_accuracy(rows[chosen])) for chosen in (within, ~within))
            words = f"{near} within the budget and {far} beyond it"
        by_outcome[words].append(results.labels[str(run_id)])
    parts = [f"{listed_or_counted(names, 'run', MOST_NAMED)} recalled {words}" for words, names in by_outcome.items()]
    more = " The table has the other runs." if len(parts) > MOST_NAMED else ""
    return f"Of the facts, {'; '.join(parts[:MOST_NAMED])}.{more}"


def _spans(rows: pd.DataFrame, budget: int | None) -> bool:
    """Whether some facts lay within the budget, and some beyond it."""
    return budget is not None and bool(rows["distance"].min() <= budget < rows["distance"].max())


def _count(rows: pd.DataFrame) -> str:
    """It is a whole number, unless only some samples or seeds recalled a fact."""
    facts = int(rows["trials"].sum())
    return f"{round(_accuracy(rows) * facts, 1):,g} of {facts:,}"


def _accuracy(rows: pd.DataFrame) -> float:
    return float(np.average(rows["accuracy"], weights=rows["trials"]))
