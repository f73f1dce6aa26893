"""The headline: what a folder's numbers say, in a few sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.decision import paired_values
from harness.analysis.labels import with_cache_settings
from harness.analysis.number_formats import (
    Show,
    interval,
    megabytes,
    metric_format,
    milliseconds,
    nats,
    percent,
    perplexity,
    rate,
    ratio,
    seconds,
    significant,
)
from harness.analysis.ranking import Order, Ranking
from harness.analysis.results import Results, unfinished_note
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import WITHIN_ROUNDING, completed_share, completed_turns, measured_ratios
from harness.analysis.standings import Contender
from harness.errors import InputError
from harness.metrics.requested import ACCURACY, ANSWERED
from harness.tasks.speed import MEASURED
from harness.views.display import (
    Row,
    fastest_first,
    fills_memory,
    listed_bounds,
    listed_or_counted,
    paragraph,
    run_by_id,
)
from harness.wording import counted, in_bytes, listed, with_brackets

_MOST_NAMED = 4
_MOST_OBSTACLES = 3


class Finding(NamedTuple):
    verdict: str  # a sentence or two, which may be quoted alone
    details: str = ""


def finding(results: Results) -> Finding:
    return Finding(headline(results))


def headline(results: Results) -> str:
    """Goes by the finished runs alone, since the others have answered only some of the prompts."""
    if len(results.decision):  # it passes over unfinished runs itself
        return _decision(results)
    if not results.summary["turns"].any():
        return "No run has finished a turn."
    finished = results.finished
    if not finished.runs:
        return "No run has finished, so there is no finding yet."
    try:
        finding = _finding(finished)
    except InputError as error:  # the runs that an order was asked for did not finish
        finding = str(error)
    beside = _speed(finished) if fills_memory(finished.speed) and not finished.has_only_speed_runs else ""
    return paragraph(finding, beside, unfinished_note(results))


def _decision(results: Results) -> str:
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
    if not _speed_ratio(row):
        return (
            f"saves no time that could be measured, with a speed ratio of {_estimate(row, 'decode_speed_ratio', ratio)}"
        )
    if row["decode_speed_ratio_low"] > 1:
        return f"saves {percent(1 - 1 / speed)} of the time per token, decoding {_speed_ratio(row)}"
    return f"takes {percent(1 / speed - 1)} longer for each token, decoding {_speed_ratio(row)}"


def _speed_ratio(row: Row) -> str | None:
    """None where the interval does not show a difference in speed."""
    differs = row["decode_speed_ratio_low"] > 1 or row["decode_speed_ratio_high"] < 1
    return _estimate(row, "decode_speed_ratio", ratio, "times as fast") if differs else None


def _estimate(row: Row, name: str, show: Show, unit: str = "") -> str:
    return with_brackets(paragraph(show(row[name]), unit), interval(row, name, show))


def _costs(results: Results, run_ids: Sequence[str]) -> Iterator[str]:
    """Says what a bound on KL or memory does not show of the chosen setting."""
    seeds = [aligned for aligned in results.aligned_pairs if aligned.pair.run.run_id in run_ids]
    runs = [aligned.pair.run for aligned in seeds]
    rows = results.comparison[results.comparison["run_id"].isin(run_ids)]
    if rows["within_rounding"].any():
        yield f"Its KL is {WITHIN_ROUNDING}."
    mean_s = rows["compression_s"].mean()
    if pd.notna(mean_s):
        yield _compression_cost(mean_s)
    for name in results.guarded_metrics:
        values = paired_values(seeds, name)
        if len(values):
            of_run, of_baseline = map(metric_format(results.metric_kinds[name]), values[["run", "baseline"]].mean())
            yield f"Its {name} was {of_run}, against the baseline's {of_baseline}."
    if completed_share(runs) < 1:
        yield f"It completed only {completed_turns(runs)}, and its baseline no more."


def _compression_cost(mean_s: float) -> str:
    return f"Compressing a prompt took {seconds(mean_s)} s, which the speed ratio leaves out."


def _obstacles(settings: pd.DataFrame) -> Iterator[str]:
    """Says what ruled out the settings that are smaller than the chosen one, from the largest of them down."""
    smaller = settings[settings["is_chosen"].cumsum() == 0]
    for row in smaller[::-1].head(_MOST_OBSTACLES).to_dict("records"):
        reason = "another setting completed more of the turns" if row["is_within"] else row["reason"]
        yield f"{row['setting']} is not chosen, since {reason}."


def _finding(results: Results) -> str:
    if results.has_only_speed_runs and len(results.speed):
        return _speed(results)
    if results.main_ranking is None:
        return _without_ranking(results)
    if results.pairs and results.order is None:
        at_highest_ratio = _at_highest_ratio(results, results.main_ranking)
        return at_highest_ratio or f"{_winner(results, results.main_ranking)} {_without_ranking(results)}"
    return _winner(results, results.main_ranking)


def _speed(results: Results) -> str:
    measured = results.speed[results.speed["status"] == MEASURED]
    if measured.empty:
        return "No context length fitted."
    rows = fastest_first(measured)
    sentence = _throughputs(results, rows) if fills_memory(rows) else _step_times(results, rows.to_dict("records"))
    misfits = len(results.speed) - len(measured)
    return f"{sentence} {misfits} of the {len(results.speed)} cases did not fit." if misfits else sentence


def _step_times(results: Results, rows: Sequence[Row]) -> str:
    named = rows if len(rows) <= _MOST_NAMED else [rows[0], rows[-1]]
    times = [f"{milliseconds(row['token_s'])} ms with {results.labels[row['run_id']]}" for row in named]
    sizes = [megabytes(row["cache_bytes"]) for row in named]
    span = listed(times) if len(named) == len(rows) else f"from {times[0]} to {times[1]}"
    caches = "The cache took" if len(named) == 1 else "Their caches took"
    if len(rows) > 1 and not rows[0]["token_s_high"] < rows[-1]["token_s_low"]:
        span += ", and the intervals do not tell these apart"
    return f"After {rows[0]['context_tokens']:,} tokens, a decode step took {span}. {caches} {listed(sizes)} MB a row."


def _throughputs(results: Results, table: pd.DataFrame) -> str:
    """Sets side by side only the runs that had the most memory. The others had another question to answer."""
    memory = table["cache_memory_bytes"].max()
    rows = table[table["cache_memory_bytes"].isin([memory])].to_dict("records")
    named = rows if len(rows) <= _MOST_NAMED else [rows[0], rows[-1]]
    name = "throughput_tokens_per_s"
    units = [" tokens a second", *[""] * len(named)]
    rates = [
        f"{rate(row[name])}{unit} with {results.labels[row['run_id']]} ({counted(row['batch_size'], 'row')})"
        for row, unit in zip(named, units, strict=False)
    ]
    span = listed(rates) if len(named) == len(rows) else f"from {rates[0]} down to {rates[1]}"
    if len(rows) > 1 and not rows[0][f"{name}_low"] > rows[-1][f"{name}_high"]:
        span += ", and the intervals do not tell these apart"
    best = rows[0]
    case = f"With {in_bytes(memory)} for caches and prompts of {best['context_tokens']:,} tokens"
    sentence = f"{case}, throughput was {span}."
    if pd.isna(best["throughput_ratio"]):
        return sentence
    return f"{sentence} The first is {_estimate(best, 'throughput_ratio', ratio, 'times')} the full cache's throughput."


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
    parts = [f"{listed_or_counted(names, 'run', _MOST_NAMED)} recalled {words}" for words, names in by_outcome.items()]
    more = " The table has the other runs." if len(parts) > _MOST_NAMED else ""
    return f"Of the planted codes, {'; '.join(parts[:_MOST_NAMED])}.{more}"


def _recalled(rows: pd.DataFrame) -> str:
    return percent(np.average(rows["accuracy"], weights=rows["trials"]))


def _against(rows: pd.DataFrame, baseline: str, results: Results) -> str:
    labels = results.labels
    sentences = []
    contenders = results.standings.contenders("kl", among=list(rows["run_id"]))
    if contenders:
        is_within_rounding = results.standings.is_within_rounding
        blurred = [one for one in contenders if is_within_rounding("kl", one.run_ids, one.estimate.value)]
        clear = [one for one in contenders if one not in blurred]
        if blurred:
            sentences.append(_within_rounding(blurred, baseline, results))
        if clear:
            sentences.append(_closest(clear, baseline, results, are_the_rest=bool(blurred)))
        if rows["past_context_tokens"].any():
            sentences.append("These figures cover only the trained context.")
    # Runs are set side by side only over the same tokens.
    past = rows[rows["past_context_tokens"] == rows["past_context_tokens"].max()].dropna(subset="past_context_nll")
    if len(past) and run_by_id(results, past["run_id"].iloc[0]).task.has_column("past_context_nll"):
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


def _within_rounding(contenders: Sequence[Contender], baseline: str, results: Results) -> str:
    names = listed_or_counted([_in_full(results, one) for one in contenders], "setting")
    floor = nats(max(_figures(results, one)["kl_floor"] for one in contenders))
    verb = "is" if len(contenders) == 1 else "are"
    return f"Against {baseline}, {names} {verb} {WITHIN_ROUNDING} and not ranked: rounding alone gives a KL of {floor}."


def _closest(contenders: Sequence[Contender], baseline: str, results: Results, are_the_rest: bool) -> str:
    """Describes the setting with the lowest KL, and the one with the highest."""
    standings = results.standings
    verdict = standings.verdict_by_intervals("kl", contenders, lowest_first=True)
    objection = verdict.objection if verdict else standings.why_undecided("kl")
    if objection:
        return f"No cache is named the closest to {baseline}, since {objection}."
    ranked = sorted(contenders, key=lambda contender: contender.estimate.value)
    best = _figures(results, ranked[0])
    name = _in_full(results, ranked[0])
    opening = f"That leaves {name}." if are_the_rest else f"This compares {name} with {baseline}."
    if verdict:
        claim = f"stayed closest to {baseline}" if verdict.winner else f"had the lowest KL from {baseline}"
        noun = "settings" if len(ranked[0].run_ids) > 1 else "runs"
        opening = f"Of the {len(ranked)} {'other' if are_the_rest else 'compared'} {noun}, {name} {claim}."
    sentences = [
        opening,
        f"Its KL divergence was {_estimate(best, 'kl', nats, 'nats')}, where 0 would mean the same predictions.",
        f"It had the same top token {percent(best['top1_agreement'])} of the time, with {_memory(best)}.",
    ]
    if _speed_ratio(best):
        sentences.append(f"It decoded {_speed_ratio(best)}.")
        if pd.notna(best["compression_s"]):
            sentences.append(_compression_cost(best["compression_s"]))
    if standings.leaves_out_turns:
        sentences.append("These figures cover only the turns and tokens that all the compared runs have.")
    if verdict is None:
        partial = standings.why_not_whole(ranked[0].run_ids)
        return paragraph(*sentences, partial and f"It {partial}.")
    if pd.isna(best["kl_high"]):
        sentences.append("There are too few prompts or tokens to tell the runs apart.")
    elif verdict.alike:
        sentences.append(f"The intervals do not tell it from {listed_or_counted(verdict.alike, 'other run')}.")
    if ranked[-1].label not in verdict.alike:
        worst = _figures(results, ranked[-1])
        furthest = f"The furthest was {_in_full(results, ranked[-1])}, at {_estimate(worst, 'kl', nats, 'nats')}"
        sentences.append(f"{furthest}." if _memory(worst) == _memory(best) else f"{furthest}, with {_memory(worst)}.")
    return " ".join(sentences)


def _figures(results: Results, contender: Contender) -> Row:
    """A setting's row of the comparison, with the means of its seeds and its size over the tokens of its KL."""
    standings = results.standings
    rows = standings.comparison[standings.comparison["run_id"].isin(contender.run_ids)]
    seeds = [aligned for aligned in standings.aligned_pairs if aligned.pair.run.run_id in contender.run_ids]
    size, baseline_size = np.max([aligned.decoding_caches_within() for aligned in seeds], axis=0)
    return rows.select_dtypes("float64").mean().to_dict() | {"cache_bytes_ratio": size / baseline_size}


def _in_full(results: Results, contender: Contender) -> str:
    """The label with the settings of its cache that the label leaves out, so that a reader can copy them."""
    run_id, *other_seeds = contender.run_ids
    label = contender.label if other_seeds else results.labels[run_id]
    return with_cache_settings(label, run_by_id(results, run_id).manifest)


def _memory(row: Row) -> str:
    if row["cache_bytes_ratio"] == 1:
        return "the same cache memory"
    when: str = " after compression" if pd.notna(row["compressed_bytes_ratio"]) else ""
    return f"{percent(row['cache_bytes_ratio'])} of the cache memory{when}"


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
    sentence += f" Its {name} was {_estimate(row, name, show)}"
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


def _at_highest_ratio(results: Results, ranking: Ranking) -> str | None:
    """Ranks methods where the most is removed. Over all ratios, the winner would only be the one that removes least."""
    ranked = {run_id for run_ids in ranking.table["run_ids"] for run_id in run_ids.split()}
    measured = measured_ratios(results.runs)
    by_ratio = defaultdict(list)
    for run in results.runs:
        if run.run_id in ranked:
            by_ratio[measured.get(run.run_id, run.spec.ratio)].append(run)
    contested = [share for share, runs in by_ratio.items() if share and len({run.manifest.method for run in runs}) > 1]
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
    figure = _estimate(rows[0], "mean", metric_format(ranking.kind))
    return f"{sentence} The baseline, {rows[0]['setting']}, had {figure}."


def _winner(results: Results, ranking: Ranking) -> str:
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
    figure = _estimate(first, "mean", show)
    end = "lowest" if ranking.lowest_first else "highest"
    sentence = f"Over {ranking.units}, {first['setting']} had the {end} {ranking.metric}, {figure}"
    if against != first["setting"]:
        return f"{sentence}. The data tell {told_apart} of {len(others)} settings from {against}."
    if verdict.winner:
        return f"{sentence}, clear of every other setting."
    return f"{sentence}, though the data cannot tell it from {listed_or_counted(verdict.alike, 'other setting')}."
