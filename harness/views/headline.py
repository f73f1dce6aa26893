"""The headline: what a folder's numbers say, in a few sentences."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.labels import with_cache_settings
from harness.analysis.number_formats import (
    interval,
    megabytes,
    metric_format,
    nats,
    percent,
    perplexity,
    ratio,
    significant,
)
from harness.analysis.ranking import Order, Ranking
from harness.analysis.results import Results, unfinished_note
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import measured_ratios
from harness.analysis.standings import Contender
from harness.errors import InputError
from harness.metrics.requested import ANSWERED
from harness.views.decision import compression_cost, decision_headline
from harness.views.display import run_by_id
from harness.views.speed import speed_headline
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
    if results.has_only_speed_runs and len(results.speed):
        return speed_headline(results)
    if results.main_ranking is None:
        return _without_ranking(results)
    if results.pairs and results.order is None:
        at_highest_ratio = _at_highest_ratio(results, results.main_ranking)
        return at_highest_ratio or f"{_winner(results, results.main_ranking)} {_without_ranking(results)}"
    return _winner(results, results.main_ranking)


def _at_highest_ratio(results: Results, ranking: Ranking) -> str | None:
    """Ranks methods where the most is removed. Over all ratios, the winner would only be the one that removes least."""
    ranked = {run_id for run_ids in ranking.table["run_ids"] for run_id in run_ids.split()}
    measured = measured_ratios(results.runs)
    by_ratio = defaultdict(list)
    for run in results.runs:
        if run.run_id in ranked:
            by_ratio[measured.get(run.run_id, run.spec.ratio)].append(run)
    contested = [share for share, runs in by_ratio.items() if share and len({run.manifest.cache for run in runs}) > 1]
    if not contested or ranking.unfit:
        return None
    highest = max(contested)
    hardest = results.standings.rank(Order(ranking.metric), among=[run.run_id for run in by_ratio[highest]])
    which = "ratio" if highest == max(filter(None, by_ratio)) else "ratio that several methods reached"
    sentence = f"The highest {which} removed {percent(highest)} of the cache. {_winner(results, hardest)}"
    baselines = {pair.baseline.run_id for pair in results.pairs}
    rows = [row for row in ranking.table.to_dict("records") if baselines <= set(row["run_ids"].split())]
    if not rows:
        return sentence
    show = metric_format(ranking.kind)
    figure = with_brackets(show(rows[0]["mean"]), interval(rows[0], "mean", show))
    return f"{sentence} The baseline, {rows[0]['setting']}, had {figure}."


def _winner(results: Results, ranking: Ranking) -> str:
    return f"{_leader(results, ranking)} {ranking.reversal}".rstrip()


def _leader(results: Results, ranking: Ranking) -> str:
    rows = ranking.table.to_dict("records")
    show = metric_format(ranking.kind)
    first = rows[0]
    against = first["against"]
    others = [row for row in rows if row["setting"] != against]
    from_first = ranking if against == first["setting"] else results.standings.rank(_from_first(ranking))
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
    figure = with_brackets(show(first["mean"]), interval(first, "mean", show))
    end = "lowest" if ranking.lowest_first else "highest"
    sentence = f"Over {ranking.units}, {first['setting']} had the {end} {ranking.metric}, {figure}"
    if against != first["setting"]:
        return f"{sentence}. The data tell {told_apart} of {len(others)} settings from {against}."
    if verdict.winner:
        return f"{sentence}, clear of every other setting."
    return f"{sentence}, though the data cannot tell it from {_named_or_counted(verdict.alike, 'other settings')}."


def _from_first(ranking: Ranking) -> Order:
    return Order(ranking.metric, ascending=ranking.lowest_first)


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
        baselines = informative["baseline_run_id"].map(results.standings.settings)
        most_used = baselines.value_counts().index[0]
        sentence = _against(informative[baselines == most_used], most_used, results)
        count = baselines.nunique()
        if sentence:
            return f"{sentence} This is one of {count} baselines." if count > 1 else sentence
    return _one_run(results) if len(results.summary) == 1 else _spread(results)


def _against(rows: pd.DataFrame, baseline: str, results: Results) -> str:
    labels = results.labels
    pairs = {paired.pair.run.run_id: paired for paired in results.aligned_pairs}
    sentences = []
    contenders = results.standings.contenders("kl", among=list(rows["run_id"]))
    if contenders:
        sentences.append(_closest(contenders, baseline, results))
        if rows["past_context_tokens"].any():
            sentences.append("These figures cover only the trained context.")
    # Runs are set side by side only over the same tokens.
    past = rows[rows["past_context_tokens"] == rows["past_context_tokens"].max()].dropna(subset="past_context_nll")
    if len(past) and pairs[past["run_id"].iloc[0]].pair.run.task.has_column("past_context_nll"):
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


def _closest(contenders: Sequence[Contender], baseline: str, results: Results) -> str:
    """Describes the setting with the lowest KL, and the one with the highest."""
    standings = results.standings
    verdict = standings.verdict_by_intervals("kl", contenders, lowest_first=True)
    objection = verdict.objection if verdict else standings.why_undecided("kl")
    if objection:
        return f"No cache is named the closest to {baseline}, since {objection}."
    ranked = sorted(contenders, key=lambda contender: contender.estimate.value)
    best = _figures(results, ranked[0])
    name = _in_full(results, ranked[0])
    opening = f"This compares {name} with {baseline}."
    if verdict:
        claim = f"stayed closest to {baseline}" if verdict.winner else f"had the lowest KL from {baseline}"
        noun = "settings" if len(ranked[0].run_ids) > 1 else "runs"
        opening = f"Of the {len(ranked)} compared {noun}, {name} {claim}."
    sentences = [
        opening,
        f"Its KL divergence was {_divergence(best)}, where 0 would mean the same predictions.",
        f"It had the same top token {percent(best['top1_agreement'])} of the time, with {_memory(best)}.",
    ]
    if best["decode_speed_ratio_low"] > 1 or best["decode_speed_ratio_high"] < 1:
        speed = f"{ratio(best['decode_speed_ratio'])} times as fast"
        sentences.append(f"It decoded {with_brackets(speed, interval(best, 'decode_speed_ratio', ratio))}.")
        if pd.notna(best["compression_s"]):
            sentences.append(compression_cost(best["compression_s"]))
    if standings.leaves_out_turns:
        sentences.append("These figures cover only the turns and tokens that all the compared runs have.")
    if verdict is None:
        partial = standings.why_not_whole(ranked[0].run_ids)
        return " ".join([*sentences, f"It {partial}."] if partial else sentences)
    if pd.isna(best["kl_high"]):
        sentences.append("There are too few prompts or tokens to tell the runs apart.")
    elif verdict.alike:
        sentences.append(f"The intervals do not tell it from {_named_or_counted(verdict.alike, 'other runs')}.")
    if ranked[-1].label not in verdict.alike:
        worst = _figures(results, ranked[-1])
        furthest = f"The furthest was {_in_full(results, ranked[-1])}, at {_divergence(worst)}"
        sentences.append(f"{furthest}." if _memory(worst) == _memory(best) else f"{furthest}, with {_memory(worst)}.")
    return " ".join(sentences)


def _figures(results: Results, contender: Contender) -> Row:
    """Gives a setting's row of the comparison, with the means of its seeds and its size over the tokens of its KL."""
    standings = results.standings
    rows = standings.comparison[standings.comparison["run_id"].isin(contender.run_ids)]
    seeds = [aligned for aligned in standings.aligned_pairs if aligned.pair.run.run_id in contender.run_ids]
    size, baseline_size = np.max([aligned.decoding_caches_within() for aligned in seeds], axis=0)
    return rows.select_dtypes("float64").mean().to_dict() | {"cache_bytes_ratio": size / baseline_size}


def _divergence(row: Row) -> str:
    return with_brackets(f"{nats(row['kl'])} nats", interval(row, "kl", nats))


def _memory(row: Row) -> str:
    if row["cache_bytes_ratio"] == 1:
        return "the same cache memory"
    when: str = " after compression" if pd.notna(row["compressed_bytes_ratio"]) else ""
    return f"{percent(row['cache_bytes_ratio'])} of the cache memory{when}"


def _in_full(results: Results, contender: Contender) -> str:
    """Gives a label with the settings of its cache that the label leaves out, so that a reader can copy them."""
    run_id, *other_seeds = contender.run_ids
    label = contender.label if other_seeds else results.labels[run_id]
    return with_cache_settings(label, run_by_id(results, run_id).manifest)


def _recall(results: Results) -> str:
    by_outcome = defaultdict(list)
    best_first = sorted(results.recall.groupby("run_id", sort=False), key=lambda group: -group[1]["accuracy"].mean())
    for run_id, rows in best_first:
        budget = run_by_id(results, str(run_id)).spec.budget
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
    sentence += f" Its {name} was {with_brackets(show(row[name]), interval(row, name, show))}"
    has_unanswered = unanswered_note(name, results.run_metrics)
    return f"{sentence}, with {percent(row[ANSWERED])} of its turns answered." if has_unanswered else f"{sentence}."


def _spread(results: Results) -> str:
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
