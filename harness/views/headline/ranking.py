"""The findings of runs that are ranked by a metric, or that have nothing to be ranked by."""

import pandas as pd

from harness.analysis.number_formats import (
    megabytes,
    metric_format,
    percent,
    significant,
)
from harness.analysis.ranking import Order, Ranking
from harness.analysis.results import Results
from harness.analysis.run_metrics import unanswered_note
from harness.metrics.requested import ANSWERED
from harness.views.display import (
    listed_or_counted,
    paragraph,
)
from harness.views.headline.phrases import estimate
from harness.wording import counted


def winner(results: Results, ranking: Ranking) -> str:
    return paragraph(_leader(results, ranking), ranking.reversal)


def _leader(results: Results, ranking: Ranking) -> str:
    rows = ranking.table.to_dict("records")
    show = metric_format(ranking.kind)
    first = rows[0]
    against = first["against"]
    others = [row for row in rows if row["setting"] != against]
    from_first = ranking
    if against != first["setting"]:
        from_first = results.standings.rank(Order(ranking.metric, ascending=ranking.lowest_first))
    verdict = results.standings.verdict(from_first)
    told_apart = sum(row["told_apart"] for row in others)
    if verdict.objection:
        return f"No setting is named the best by {ranking.metric}, since {verdict.objection}."
    if not told_apart:
        low = show(ranking.table["mean"].min())
        high = show(ranking.table["mean"].max())
        which = f"these {len(rows)} settings apart" if against == first["setting"] else f"{against} from the others"
        span = f"was {low} in each" if low == high else f"ran from {low} to {high}"
        return f"Over {ranking.units}, the data cannot tell {which}: {ranking.metric} {span}."
    figure = estimate(first, "mean", show)
    end = "lowest" if ranking.lowest_first else "highest"
    sentence = f"Over {ranking.units}, {first['setting']} had the {end} {ranking.metric}, {figure}"
    if against != first["setting"]:
        return f"{sentence}. The data tell {told_apart} of {len(others)} settings from {against}."
    if verdict.winner:
        return f"{sentence}, clear of every other setting."
    return f"{sentence}, though the data cannot tell it from {listed_or_counted(verdict.alike, 'other setting')}."


def one_run(results: Results) -> str:
    (row,) = results.summary.to_dict("records")
    memory = "" if pd.isna(row["cache_bytes"]) else f"in a cache of up to {megabytes(row['cache_bytes'])} MB"
    if row["scored_tokens"]:
        quality = "no finite perplexity"
        if pd.notna(row["perplexity"]):
            quality = f"a perplexity of {significant(row['perplexity'], 4)}"
        return f"{row['model']} had {quality} over {row['scored_tokens']:,} tokens, {memory}."
    speed = row["decode_tokens_per_s"]
    pace = "" if pd.isna(speed) else f", at {significant(speed)} tokens a second for each conversation"
    answers = counted(row["turns"], "answer")
    tokens = "" if pd.isna(row["response_tokens"]) else f" of {row['response_tokens']:,} tokens in all"
    sentence = f"{row['model']} gave {answers}{tokens}{pace}"
    sentence += f", {memory}." if memory else "."
    name = results.main_metric
    if name is None:
        return sentence
    show = metric_format(results.metric_kinds[name])
    sentence += f" Its {name} was {estimate(row, name, show)}"
    has_unanswered = unanswered_note(name, results.run_metrics)
    return f"{sentence}, with {percent(row[ANSWERED])} of its turns answered." if has_unanswered else f"{sentence}."


def spread(results: Results) -> str:
    scored = results.summary.dropna(subset="perplexity")
    rows = (scored if len(scored) > 1 else results.summary).dropna(subset="mean_nll").sort_values("mean_nll")
    if len(rows) < 2 and not all(run.capabilities.has_logits for run in results.runs):
        return f"These {len(results.summary)} runs have no metric to rank them by. Add references, a metric or a judge."
    if len(rows) < 2:
        return f"Fewer than two of the {len(results.summary)} runs have a finite loss, so there is nothing to compare."
    ends = rows.iloc[[0, -1]].to_dict("records")
    if len(scored) > 1:
        low, high = (f"{significant(row['perplexity'], 4)} ({results.labels[row['run_id']]})" for row in ends)
        unlike = rows["scored_tokens"].nunique() > 1 or rows["model"].nunique() > 1
        sentence = f"Perplexity ran from {low} to {high}."
        return f"{sentence} They did not all score the same tokens." if unlike else sentence
    low, high = (f"{significant(row['mean_nll'])} nats ({results.labels[row['run_id']]})" for row in ends)
    return (
        f"Over {len(rows)} runs, the mean loss of an answer's own tokens ran from {low} to {high}. "
        "That tells how predictable the answers were, not how good."
    )
