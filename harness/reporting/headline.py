"""The headline: what a folder's numbers say, in a few sentences."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.errors import InputError
from harness.reporting.decision import decision_headline
from harness.reporting.display import run_by_id
from harness.reporting.speed import speed_headline
from harness.results.collection import Results, unfinished_note
from harness.results.compare.estimates import comparable
from harness.results.labels import with_cache_settings
from harness.results.metrics.ranking import Order, Ranking, rank
from harness.results.number_formats import (
    interval,
    megabytes,
    metric_format,
    nats,
    percent,
    perplexity,
    ratio,
    significant,
)
from harness.wording import counted, listed, with_brackets

Row = Mapping[Any, Any]

_MOST_NAMED = 4


def headline(results: Results) -> str:
    """Goes by the finished runs alone, since the others have answered only some of the prompts."""
    if len(results.decision):  # it passes over unfinished runs itself
        return decision_headline(results)
    if not results.summary["turns"].any():
        return "No run has finished a turn."
    finished = results.finished
    if not finished.runs:
        return "No run has finished, so there is no finding yet."
    try:
        finding = _finding(finished)
    except InputError as error:  # the runs that an order was asked for did not finish
        finding = str(error)
    return f"{finding} {unfinished_note(results)}".rstrip()


def _finding(results: Results) -> str:
    if all(run.task.measures_speed for run in results.runs) and len(results.speed):
        return speed_headline(results)
    if results.ranked is None:
        return _without_ranking(results)
    if results.pairs and results.order is None:
        return _at_highest_ratio(results, results.ranked) or f"{_winner(results.ranked)} {_without_ranking(results)}"
    return _winner(results.ranked)


def _at_highest_ratio(results: Results, ranking: Ranking) -> str | None:
    """Ranks methods where the most is removed. Over all ratios, the winner would only be the one that removes least."""
    ratios = [metrics.run.settings.get("cache.ratio") or 0 for metrics in results.measured]
    hardest = [metrics for metrics, ratio in zip(results.measured, ratios, strict=True) if ratio == max(ratios)]
    baselines = results.summary[results.summary["run_id"].isin([pair.baseline.run_id for pair in results.pairs])]
    if not max(ratios) or len({metrics.run.manifest.cache for metrics in hardest}) < 2 or ranking.unfit:
        return None
    winner = _winner(rank(hardest, results.metric_kinds, Order(ranking.metric)))
    sentence = f"The highest ratio removed {percent(max(ratios))} of the cache. {winner}"
    if len(baselines) > 1:
        return sentence
    (row,) = baselines.to_dict("records")
    show = metric_format(ranking.kind)
    figure = with_brackets(show(row[ranking.metric]), interval(row, ranking.metric, show))
    return f"{sentence} The baseline, {results.labels[row['run_id']]}, had {figure}."


def _winner(ranking: Ranking) -> str:
    rows = ranking.table.to_dict("records")
    show = metric_format(ranking.kind)
    if ranking.unfit:
        return f"No setting is named the best by {ranking.metric}, since {ranking.unfit}."
    first = rows[0]
    against = first["against"]
    others = [row for row in rows if row["setting"] != against]
    alike = [row["setting"] for row in others if not row["told_apart"]]
    if len(alike) == len(others):
        low = show(ranking.table["mean"].min())
        high = show(ranking.table["mean"].max())
        which = f"these {len(rows)} settings apart" if against == first["setting"] else f"{against} from the others"
        span = f"was {low} in each" if low == high else f"ran from {low} to {high}"
        return f"Over {ranking.units}, the data cannot tell {which}: {ranking.metric} {span}."
    figure = with_brackets(show(first["mean"]), interval(first, "mean", show))
    end = "lowest" if ranking.lowest_first else "highest"
    sentence = f"Over {ranking.units}, {first['setting']} had the {end} {ranking.metric}, {figure}"
    if against != first["setting"]:
        return f"{sentence}. The data tell {len(others) - len(alike)} of {len(others)} settings from {against}."
    if not alike:
        return f"{sentence}, clear of every other setting."
    return f"{sentence}, though the data cannot tell it from {_named_or_counted(alike, 'other settings')}."


def _named_or_counted(names: Sequence[str], noun: str) -> str:
    return listed(names) if len(names) < _MOST_NAMED else f"{len(names)} {noun}"


def _without_ranking(results: Results) -> str:
    """Sums up runs that have no metric to rank by. Only runs that share a baseline are set against each other."""
    comparison = results.comparison[results.comparison["paired_turns"] > 0]
    if len(results.recall):
        return _recall(results)
    if len(comparison) and comparison["tells_nothing"].all():
        return (
            "Nothing was evicted or quantised in the tokens compared, so these runs tell nothing about their caches. "
            "Lower cache.budget, or use longer input."
        )
    informative = comparison[~comparison["tells_nothing"]]
    if len(informative):
        most_used = informative["baseline_run_id"].value_counts().index[0]
        sentence = _against(informative[informative["baseline_run_id"] == most_used], results)
        count = informative["baseline_run_id"].nunique()
        if sentence:
            return f"{sentence} This is one of {count} baselines." if count > 1 else sentence
    return _one_run(results) if len(results.summary) == 1 else _spread(results)


def _against(rows: pd.DataFrame, results: Results) -> str:
    labels = results.labels
    pairs = {paired.pair.run.run_id: paired for paired in results.paired}
    baseline = labels[rows["baseline_run_id"].iloc[0]]
    sentences = []
    ranked = comparable(rows).sort_values("kl").to_dict("records")
    if ranked:
        for row in ranked:
            size, baseline_size = pairs[row["run_id"]].decoding_caches_within()
            row["cache_bytes_ratio"] = size / baseline_size
        sentences.append(_closest(ranked, baseline, results))
        if any(row["past_context_tokens"] for row in ranked):
            sentences.append("These figures cover only the trained context.")
    # Runs are set side by side only over the same tokens.
    past = rows[rows["past_context_tokens"] == rows["past_context_tokens"].max()].dropna(subset="past_context_nll")
    if len(past) and pairs[past["run_id"].iloc[0]].pair.run.task.scores_text:  # an answer favours its author
        best_first = past.sort_values("past_context_nll").to_dict("records")
        named = [f"{perplexity(row['past_context_nll'])} with {labels[row['run_id']]}" for row in best_first]
        named = [*named[: _MOST_NAMED - 1], f"{perplexity(best_first[0]['baseline_past_context_nll'])} with {baseline}"]
        count = best_first[0]["past_context_tokens"]
        sentences.append(f"Over the {count:,} tokens past the trained context, perplexity was {listed(named)}.")
    if not sentences and rows["same_response"].notna().any():
        low = percent(rows["same_response"].min())
        high = percent(rows["same_response"].max())
        span = low if low == high else f"{low} to {high}"
        who = labels[rows["run_id"].iloc[0]] if len(rows) == 1 else f"The other {len(rows)} runs"
        return f"{who} gave the same answer as {baseline} in {span} of the turns."
    return " ".join(sentences)


def _closest(ranked: Sequence[Row], baseline: str, results: Results) -> str:
    """Describes the run with the lowest KL, and the one with the highest."""

    def divergence(row: Row) -> str:
        return with_brackets(f"{nats(row['kl'])} nats", interval(row, "kl", nats))

    def memory(row: Row) -> str:
        if row["cache_bytes_ratio"] == 1:
            return "the same cache memory"
        when: str = " after compression" if pd.notna(row["compressed_bytes_ratio"]) else ""
        return f"{percent(row['cache_bytes_ratio'])} of the cache memory{when}"

    labels = results.labels
    best = ranked[0]
    worst = ranked[-1]
    name = _in_full(results, best["run_id"])
    opening = f"Of the {len(ranked)} compared runs, {name} stayed closest to {baseline}."
    if best is worst:
        opening = f"This compares {name} with {baseline}."
    sentences = [
        opening,
        f"Its KL divergence was {divergence(best)}, where 0 would mean the same predictions.",
        f"It had the same top token {percent(best['top1_agreement'])} of the time, with {memory(best)}.",
    ]
    if best["decode_speed_ratio_low"] > 1 or best["decode_speed_ratio_high"] < 1:
        speed = f"{ratio(best['decode_speed_ratio'])} times as fast"
        sentences.append(f"It decoded {with_brackets(speed, interval(best, 'decode_speed_ratio', ratio))}.")
    if best is worst:
        return " ".join(sentences)
    alike = [labels[row["run_id"]] for row in ranked[1:] if not row["kl_low"] > best["kl_high"]]
    if pd.isna(best["kl_high"]):
        sentences.append("There are too few prompts or tokens to tell the runs apart.")
    elif alike:
        sentences.append(f"The intervals do not tell it from {_named_or_counted(alike, 'other runs')}.")
    if labels[worst["run_id"]] not in alike:
        furthest = f"The furthest was {_in_full(results, worst['run_id'])}, at {divergence(worst)}"
        sentences.append(f"{furthest}." if memory(worst) == memory(best) else f"{furthest}, with {memory(worst)}.")
    return " ".join(sentences)


def _in_full(results: Results, run_id: str) -> str:
    """Gives a run's label with the settings of its cache that the label leaves out, so that a reader can copy them."""
    return with_cache_settings(results.labels[run_id], run_by_id(results, run_id).manifest)


def _recall(results: Results) -> str:
    by_outcome = defaultdict(list)
    best_first = sorted(results.recall.groupby("run_id", sort=False), key=lambda group: -group[1]["accuracy"].mean())
    for run_id, rows in best_first:
        budget = run_by_id(results, str(run_id)).settings.get("cache.budget")
        words = f"{_recalled(rows)} at up to {rows['distance'].max():,} tokens"
        if budget and rows["distance"].min() <= budget < rows["distance"].max():
            within = rows["distance"] <= budget
            words = f"{_recalled(rows[within])} within the budget and {_recalled(rows[~within])} beyond it"
        by_outcome[words].append(results.labels[str(run_id)])
    parts = []
    for words, names in by_outcome.items():
        who = listed(names) if len(names) <= _MOST_NAMED else f"{len(names)} runs"
        parts.append(f"{who} recalled {words}")
    more = " The table has the other runs." if len(parts) > _MOST_NAMED else ""
    return f"Of the planted codes, {'; '.join(parts[:_MOST_NAMED])}.{more}"


def _recalled(rows: pd.DataFrame) -> str:
    return percent(np.average(rows["accuracy"], weights=rows["trials"]))


def _one_run(results: Results) -> str:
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
    return f"{sentence} Its {name} was {with_brackets(show(row[name]), interval(row, name, show))}."


def _spread(results: Results) -> str:
    scored = results.summary.dropna(subset="perplexity")
    rows = (scored if len(scored) > 1 else results.summary).dropna(subset="mean_nll").sort_values("mean_nll")
    if len(rows) < 2 and not all(run.abilities.has_logits for run in results.runs):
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
