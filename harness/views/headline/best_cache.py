"""Picks the one cache that a verdict describes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from harness.analysis.intervals import Estimate
from harness.analysis.results import Results
from harness.analysis.standings import Contender
from harness.views.display import listed_or_counted, paragraph

_MOST_RIVALS_NAMED = 2


class BestCache(NamedTuple):
    run_ids: Sequence[str]  # of its seeds
    how_picked: str  # sentences that must stand beside its figures


def against_one_baseline(results: Results, compared: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Keeps the rows of the most used baseline, and says so if there are others."""
    baselines = compared["baseline_run_id"].map(results.standings.settings)
    counts = baselines.value_counts()
    note = f"This is one of {len(counts)} baselines." if len(counts) > 1 else ""
    return compared[baselines.isin(counts.index[:1])], note


def best_cache(
    results: Results, compared: pd.DataFrame, metric: str, score: Callable[[Sequence[str]], float]
) -> BestCache | None:
    """The setting with the best `score`, and of equals the lowest KL. It is None if that one had an advantage."""
    standings = results.standings
    of_caches = [pair.run.run_id for pair in results.pairs if pair.differs_in_cache]
    rows, of_baselines = against_one_baseline(results, compared[compared["run_id"].isin(of_caches)])
    by_setting = rows.groupby(rows["run_id"].map(standings.settings), sort=False)
    closest_first = sorted(by_setting, key=lambda group: group[1]["kl"].fillna(math.inf).mean())
    seeds = {str(setting): list(runs["run_id"]) for setting, runs in closest_first}
    contenders = [Contender(setting, run_ids, Estimate(score(run_ids))) for setting, run_ids in seeds.items()]
    contenders = [one for one in contenders if not standings.why_not_whole(one.run_ids)] or contenders
    if not contenders:
        return None
    verdict = standings.verdict_by_intervals(metric, contenders, results.metric_kinds[metric].lowest_first)
    if verdict and verdict.objection:
        return None
    best = verdict.leader if verdict else contenders[0]
    others = [one.label for one in contenders if one is not best]
    rivals = f"It did no worse than {listed_or_counted(others, 'other setting', _MOST_RIVALS_NAMED)}." if others else ""
    partial = standings.why_not_whole(best.run_ids)
    return BestCache(best.run_ids, paragraph(rivals, partial and f"It {partial}.", of_baselines))
