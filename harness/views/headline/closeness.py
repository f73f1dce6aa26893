"""The finding of a comparison with no metric: which cache predicted most like its baseline, and what that saved."""

from collections.abc import Sequence

import pandas as pd

from harness.analysis.number_formats import (
    nats,
    percent,
    perplexity,
)
from harness.analysis.results import Results
from harness.analysis.run_state import WITHIN_ROUNDING
from harness.analysis.standings import Contender
from harness.views.display import (
    listed_or_counted,
    paragraph,
    run_by_id,
)
from harness.views.headline.best_cache import against_one_baseline
from harness.views.headline.phrases import MOST_NAMED, Finding, estimate
from harness.views.headline.trade_off import in_full, trade_off
from harness.wording import listed


def closeness(results: Results, compared: pd.DataFrame) -> Finding:
    """Sets against each other only the runs that share the most used baseline. It is empty if they have no figures."""
    if compared.empty:
        return Finding("")
    rows, of_baselines = against_one_baseline(results, compared)
    verdict, details = _against(rows, results.standings.settings[rows["baseline_run_id"].iloc[0]], results)
    return Finding(verdict and paragraph(verdict, of_baselines), details)


def _against(rows: pd.DataFrame, baseline: str, results: Results) -> Finding:
    labels = results.labels
    sentences = []
    details = ""
    contenders = results.standings.contenders("kl", among=list(rows["run_id"]))
    if contenders:
        is_within_rounding = results.standings.is_within_rounding
        blurred = [one for one in contenders if is_within_rounding("kl", one.run_ids, one.estimate.value)]
        clear = [one for one in contenders if one not in blurred]
        if blurred:
            sentences.append(_within_rounding(blurred, baseline, results))
        if clear:
            closest, details = _closest(clear, baseline, results, are_the_rest=bool(blurred))
            sentences.append(closest)
        if rows["past_context_tokens"].any():
            sentences.append("These figures cover only the trained context.")
    # Runs are set side by side only over the same tokens.
    past = rows[rows["past_context_tokens"] == rows["past_context_tokens"].max()].dropna(subset="past_context_nll")
    if len(past) and run_by_id(results, past["run_id"].iloc[0]).task.has_column("past_context_nll"):
        best_first = past.sort_values("past_context_nll").to_dict("records")
        named = [f"{perplexity(row['past_context_nll'])} with {labels[row['run_id']]}" for row in best_first]
        named = [*named[: MOST_NAMED - 1], f"{perplexity(best_first[0]['baseline_past_context_nll'])} with {baseline}"]
        count = best_first[0]["past_context_tokens"]
        sentences.append(f"Over the {count:,} tokens past the trained context, perplexity was {listed(named)}.")
    if not sentences and rows["same_response"].notna().any():
        low = percent(rows["same_response"].min())
        high = percent(rows["same_response"].max())
        span = low if low == high else f"{low} to {high}"
        who = labels[rows["run_id"].iloc[0]] if len(rows) == 1 else f"The other {len(rows)} runs"
        return Finding(f"{who} gave the same answer as {baseline} in {span} of the turns.")
    return Finding(" ".join(sentences), details)


def _within_rounding(contenders: Sequence[Contender], baseline: str, results: Results) -> str:
    names = listed_or_counted([in_full(results, one.run_ids) for one in contenders], "setting")
    floor = nats(max(trade_off(results, one.run_ids).figures["kl_floor"] for one in contenders))
    verb = "is" if len(contenders) == 1 else "are"
    return f"Against {baseline}, {names} {verb} {WITHIN_ROUNDING} and not ranked: rounding alone gives a KL of {floor}."


def _closest(contenders: Sequence[Contender], baseline: str, results: Results, are_the_rest: bool) -> Finding:
    """Describes the setting with the lowest KL, and in the details the one with the highest."""
    standings = results.standings
    verdict = standings.verdict_by_intervals("kl", contenders, lowest_first=True)
    objection = verdict.objection if verdict else standings.why_undecided("kl")
    if objection:
        return Finding(f"No cache is named the closest to {baseline}, since {objection}.")
    ranked = sorted(contenders, key=lambda contender: contender.estimate.value)
    best = trade_off(results, ranked[0].run_ids, beside_kl=True)
    opening = f"That leaves {best.name}, which" if are_the_rest else f"Against {baseline}, {best.name}"
    if verdict:
        claim = f"stayed closest to {baseline}" if verdict.winner else f"had the lowest KL from {baseline}"
        noun = "settings" if len(ranked[0].run_ids) > 1 else "runs"
        opening = f"Of the {len(ranked)} {'other' if are_the_rest else 'compared'} {noun}, {best.name} {claim}: it"
    agreement = f"had the same top token {percent(best.figures['top1_agreement'])} of the time"
    sentences = [f"{opening} {listed([*best.savings, agreement])}.", best.provisos(results)]
    kl = estimate(best.figures, "kl", nats, "nats")
    details = [f"The KL divergence of {best.name} was {kl}, where 0 would mean the same predictions."]
    if verdict is None:
        partial = standings.why_not_whole(ranked[0].run_ids)
        return Finding(paragraph(*sentences, partial and f"It {partial}."), *details)
    if pd.isna(best.figures["kl_high"]):
        sentences.append("There are too few prompts or tokens to tell the runs apart.")
    elif verdict.alike:
        sentences.append(f"The intervals do not tell it from {listed_or_counted(verdict.alike, 'other run')}.")
    if ranked[-1].label not in verdict.alike:
        worst = trade_off(results, ranked[-1].run_ids, beside_kl=True)
        furthest = f"The furthest was {worst.name}, at {estimate(worst.figures, 'kl', nats, 'nats')}."
        details += [furthest] if worst.memory == best.memory else [furthest, f"It {worst.memory}."]
    return Finding(paragraph(*sentences), paragraph(*details))
