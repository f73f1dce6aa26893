"""The finding of a comparison with a metric: whether a setting leads, and what the best cache saved and scored."""

from collections import defaultdict

import pandas as pd

from harness.analysis.number_formats import (
    metric_format,
    percent,
)
from harness.analysis.ranking import Order, Ranking
from harness.analysis.results import Results
from harness.analysis.run_state import measured_ratios
from harness.views.display import (
    paragraph,
)
from harness.views.headline.closeness import closeness
from harness.views.headline.phrases import Finding, estimate
from harness.views.headline.ranking import winner
from harness.views.headline.trade_off import trade_off
from harness.wording import listed


def quality(results: Results, ranking: Ranking, compared: pd.DataFrame) -> Finding:
    """`compared` are the rows of the comparison whose caches were put to the test."""
    ranked = {run_id for run_ids in ranking.table["run_ids"] for run_id in run_ids.split()}
    hardest = _at_highest_ratio(results, ranked) if not ranking.unfit else None
    if hardest is None:
        verdict, details = winner(results, ranking)
        rivals = ranked
    else:
        opening, rivals = hardest
        verdict, details = winner(results, results.standings.rank(Order(ranking.metric), among=rivals))
        verdict = f"{opening} {verdict}"
    candidates = rivals.intersection(compared["run_id"])
    best_cache = _best_cache(results, ranking, candidates)
    closest = closeness(results, compared)
    if best_cache:
        return Finding(paragraph(verdict, best_cache), paragraph(details, *closest))
    return Finding(paragraph(verdict, closest.verdict), paragraph(details, closest.details))


def _at_highest_ratio(results: Results, ranked: set[str]) -> tuple[str, set[str]] | None:
    """Picks the runs that removed the most. Over all ratios, the winner would only be the one that removes least."""
    measured = measured_ratios(results.runs)
    by_ratio = defaultdict(list)
    for run in results.runs:
        if run.run_id in ranked:
            by_ratio[measured.get(run.run_id, run.spec.ratio)].append(run)
    contested = [share for share, runs in by_ratio.items() if share and len({run.manifest.method for run in runs}) > 1]
    if not contested:
        return None
    highest = max(contested)
    which = "ratio" if highest == max(filter(None, by_ratio)) else "ratio that several methods reached"
    return f"The highest {which} removed {percent(highest)} of the cache.", {run.run_id for run in by_ratio[highest]}


def _best_cache(results: Results, ranking: Ranking, candidates: set[str]) -> str:
    """Sets the first of the candidates in the ranking against its baseline."""
    rows = ranking.table.to_dict("records")
    rivals = [row for row in rows if candidates.intersection(row["run_ids"].split())]
    if ranking.unfit or not rivals:
        return ""
    best = rivals[0]
    run_ids = [run_id for run_id in best["run_ids"].split() if run_id in candidates]
    if len(rivals) > 1:
        among_rivals = results.standings.rank(Order(ranking.metric), among=candidates)
        if results.standings.verdict(among_rivals).objection:
            return ""
    cache = trade_off(results, run_ids)
    show = metric_format(ranking.kind)
    of_baseline = (f" against {show(row['mean'])}" for row in rows if row["setting"] == cache.baseline)
    loss = f"scored {estimate(best, 'mean', show)}{next(of_baseline, '')}"
    subject = f"{cache.name}, which no other cache outscored," if len(rivals) > 1 else cache.name
    return paragraph(f"Against {cache.baseline}, {subject} {listed([*cache.savings, loss])}.", cache.provisos(results))
