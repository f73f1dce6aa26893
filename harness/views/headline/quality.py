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
from harness.views.headline.best_cache import best_cache
from harness.views.headline.closeness import closeness
from harness.views.headline.phrases import Finding, estimate
from harness.views.headline.ranking import winner
from harness.views.headline.trade_off import trade_off
from harness.wording import listed


def quality(results: Results, ranking: Ranking, compared: pd.DataFrame) -> Finding:
    """`compared` are the rows of the comparison whose caches were put to the test."""
    ranked = {run_id for run_ids in ranking.table["run_ids"] for run_id in run_ids.split()}
    hardest = _at_highest_ratio(results, ranked) if not ranking.unfit else None
    opening, competing = hardest or ("", ranked)
    of_competing = results.standings.rank(Order(ranking.metric), among=competing) if hardest else ranking
    lead = paragraph(opening, winner(results, of_competing))
    against_baseline = _against_baseline(results, ranking, compared[compared["run_id"].isin(competing)])
    closest = closeness(results, compared)
    if against_baseline:
        return Finding(paragraph(lead, against_baseline), paragraph(*closest))
    return Finding(paragraph(lead, closest.verdict), closest.details)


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


def _against_baseline(results: Results, ranking: Ranking, compared: pd.DataFrame) -> str:
    """Sets the cache that ranks highest against its baseline. It is empty where none can be named."""
    by_setting = {row["setting"]: row for row in ranking.table.to_dict("records")}
    by_run = {run_id: row for row in by_setting.values() for run_id in row["run_ids"].split()}
    best = best_cache(results, compared, ranking.metric, lambda run_ids: by_run[run_ids[0]]["mean"])
    if best is None or ranking.unfit:
        return ""
    cache = trade_off(results, best.run_ids)
    show = metric_format(ranking.kind)
    score = f"scored {estimate(by_run[best.run_ids[0]], 'mean', show)}"
    if cache.baseline in by_setting:
        score += f" against {show(by_setting[cache.baseline]['mean'])}"
    sentence = f"Against {cache.baseline}, {cache.name} {listed([*cache.savings, score])}."
    return paragraph(sentence, best.how_picked, cache.provisos(results))
