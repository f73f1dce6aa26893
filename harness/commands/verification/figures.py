"""Holds the figures that a run saved besides its tokens to the rerun's: losses, cache sizes, scores, KL and so on."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np

from harness.analysis.baselines import find_pairs, unforced
from harness.analysis.intervals import Floats
from harness.commands.verification.differences import Rerun, TurnPairs
from harness.commands.verification.verdicts import SHARE_FOR_MEANS, UNNOTICED, Finding, Flaw, Rounding, Unchecked
from harness.config.config_files import read_keys
from harness.content import unread
from harness.errors import InputError
from harness.records import Predictions, TurnRecord, first_difference
from harness.runner.observer import Silence
from harness.runner.plan import Plan
from harness.runner.provider import Providers
from harness.schema import group_of
from harness.settings.spec import RunSpec
from harness.store.comparisons import PredictedConversation, conversations_of, read_predictions, with_present_hashes
from harness.store.layout import TEACHER_FORCED
from harness.store.migration import has_recorded_parts, is_recorded, why_other_bytes
from harness.store.saved_run import SavedRun
from harness.store.scores import read_scores

# Fields of `TurnRecord`, by what decides them. A test holds these lists to the record.
BY_PROMPT = ("category", "meta", "references", "numeric_id", "answer_prefix", "context_end")
BY_TOKENS = ("dropped_turns", "cut_tokens", "span", "tokens.position", "measures.guarded_tokens")
BY_CACHE = (
    "past_context",
    "tokens.cache_bytes",
    "measures.prefill_tokens",
    "measures.cache_tokens",
    "measures.cache_bytes",
    "measures.evicted_tokens",
    "measures.compressed_cache_bytes",
    "measures.removed_share",
)
# Rounding can change which token a method evicts, and the batch which pages a cache holds.
BY_ARITHMETIC = ("held", "measures.allocated_cache_bytes")
_METRIC_TOLERANCE = 1e-4  # a metric may read the losses

_FIGURES = "KL and the other figures of teacher forcing"
_NAMES = {"kl": "the square root of KL", "nll": "the loss", "baseline_nll": "the baseline's loss"}
_MOST_FLIPPED = 0.1


def turn_findings(rerun: Rerun) -> Iterator[Finding]:
    stored, fresh, alike = rerun.stored, rerun.fresh, rerun.alike
    yield from _field_flaws(rerun.common, BY_PROMPT)
    if _has_same_sampling(rerun) and stored.manifest.prompts_sha256 == fresh.manifest.prompts_sha256:
        yield from _field_flaws(rerun.common, ("conversation", "temperature"))
    releases = {run.manifest.sources and run.manifest.sources.harness for run in (stored, fresh)}
    parted = [(old, new) for old, new in alike if has_recorded_parts(old, by_this_release=len(releases) == 1)]
    yield from _field_flaws(parted, ["parts.final_response"])  # which the marks go by
    if len(alike) < len(rerun.common):
        yield Unchecked("losses, cache sizes and your metrics after a near tie, where the rerun has other tokens")
    yield from _score_findings(stored, fresh, alike)
    if rerun.has_tokens:
        yield from _field_flaws(alike, BY_TOKENS)
        yield from _cache_findings(rerun)
    else:
        yield Unchecked("token counts and all else that a server reports beside its texts")


def loss_findings(alike: TurnPairs, tolerance: float, unnoticed: float) -> Iterator[Flaw | Rounding]:
    """Holds each loss to the tolerance, and their mean to a share of it. A gap up to `unnoticed` is no finding."""
    widest = None
    shifts = []
    for stored, fresh in alike:
        for position, old, new in zip(
            stored.tokens.position, stored.tokens.losses(), fresh.tokens.losses(), strict=False
        ):
            shift = _shift(old, new)
            shifts.append(shift)
            if abs(shift) > (widest.gap if widest else unnoticed):
                widest = Rounding(f"{stored.key}, position {position}: the loss was {old}, now {new}.", abs(shift))
                if widest.gap > tolerance:
                    yield Flaw(widest.where)
                    return
    # The shifts of a few tokens need not cancel.
    if shifts and abs(fmean(shifts)) > tolerance * max(SHARE_FOR_MEANS, len(shifts) ** -0.5):
        yield Flaw(f"The mean loss has moved by {fmean(shifts):+.2g}, which is more than rounding does to a mean.")
    elif widest:
        yield widest


def size_flaws(alike: TurnPairs) -> Iterator[Flaw]:
    """Compares the counts of a cache's tokens, which no rounding and no batch can change."""
    return _field_flaws(alike, ("measures.cache_tokens", "measures.evicted_tokens"))


def prediction_findings(
    rerun: Rerun, neighbours: Sequence[SavedRun], plan: Plan, providers: Providers
) -> Iterator[Finding]:
    """Repeats the saved teacher forcing. Its baselines are sought among `neighbours`, the saved folder's runs."""
    stored, fresh = rerun.stored, rerun.fresh
    saved = with_present_hashes(read_predictions(stored.path), neighbours)
    if not saved:
        return
    if not (fresh.capabilities.has_logits and _has_same_cache(rerun)):
        yield Unchecked(f"{_FIGURES}, since the rerun has another cache")
        return
    if not rerun.planned.spec.runner.compare and read_keys(stored.config_file).get("runner.compare"):
        yield Unchecked(f"{_FIGURES}, since the rerun has runner.compare=false")
        return

    missing = saved.keys() - read_predictions(fresh.path).keys()
    for baseline in neighbours:
        if missing and not missing.isdisjoint(conversations_of(baseline)):
            with suppress(InputError):  # its model is gone, or its code is not trusted
                _force(fresh, _on_model_of_rerun(baseline, rerun), plan, providers)
    again = read_predictions(fresh.path)
    if saved.keys() - again.keys():
        yield Unchecked(f"{_FIGURES}, where the baseline is in another folder, cannot be run, or has other prompts")
    both = [(saved[sha256], again[sha256]) for sha256 in saved if sha256 in again]
    if both:
        yield from _compare_predictions(both, rerun.tolerance)


def _cache_findings(rerun: Rerun) -> Iterator[Finding]:
    stored, fresh, alike = rerun.stored, rerun.fresh, rerun.alike
    weights = attrgetter("dtype", "sha256", "revision")
    outdated_bytes = why_other_bytes(stored.spec.bits, [old for old, _ in alike])
    if stored.manifest.backend != fresh.manifest.backend:
        yield Unchecked("cache sizes, since the saved run used another back end")
    elif not (_has_same_cache(rerun) and weights(stored.spec.model) == weights(fresh.spec.model)):
        yield Unchecked("cache sizes, since the rerun has another cache, model or dtype")
    elif outdated_bytes and any(old.tokens.cache_bytes != new.tokens.cache_bytes for old, new in alike):
        yield from _field_flaws(alike, [name for name in BY_CACHE if not name.endswith("_bytes")])
        yield Unchecked(outdated_bytes)
    else:
        yield from _field_flaws(alike, BY_CACHE)
        if _has_same_arithmetic(rerun):
            yield from _field_flaws(alike, BY_ARITHMETIC)
        else:
            yield Unchecked("which tokens a cache held and its allocated bytes, since batches or rounding differ")


def _has_same_sampling(rerun: Rerun) -> bool:
    return (
        group_of(rerun.stored.spec.by_key, "sampling").items() <= group_of(rerun.fresh.spec.by_key, "sampling").items()
    )


def _has_same_cache(rerun: Rerun) -> bool:
    before, now = (group_of(run.spec.by_key, "cache") for run in (rerun.stored, rerun.fresh))
    return all(before[key] == now[key] for key in before.keys() & now.keys() if key != "name")


def _has_same_arithmetic(rerun: Rerun) -> bool:
    stored = rerun.stored
    traces = attrgetter("measures.batch_size", "measures.shared_prefill_tokens", "shared_batch")
    is_unbroken = len(stored.manifest.processes) == len(rerun.fresh.manifest.processes) == 1
    if not (is_unbroken and stored.task.evaluated_turns(stored.turns)):  # random tokens have no losses to tell by
        return False
    return all(traces(old) == traces(new) and old.tokens.losses() == new.tokens.losses() for old, new in rerun.alike)


def _shift(old: float | None, new: float | None) -> float:
    if old is None or new is None:
        return 0.0 if old is new else math.inf
    return new - old


def _field_flaws(turns: TurnPairs, names: Iterable[str]) -> Iterator[Flaw]:
    for name in names:
        read: Callable[[TurnRecord], Any] = (lambda turn: unread(turn.meta)) if name == "meta" else attrgetter(name)
        for stored, fresh in turns:
            old = read(stored)
            new = read(fresh)
            if old == new or not is_recorded(name, old):
                continue
            # As JSON, since NaN does not equal itself.
            if name == "meta" and json.dumps(old, default=repr) == json.dumps(new, default=repr):
                continue
            place = str(stored.key)
            if name.startswith("tokens."):
                index = first_difference(old, new) or 0
                place += f", token {index}"
                old, new = (values[index] if index < len(values) else None for values in (old, new))
            yield Flaw(f"{place}: {name.rpartition('.')[2]} was {old!r}, now {new!r}.")


def _score_findings(stored: SavedRun, fresh: SavedRun, alike: TurnPairs) -> Iterator[Finding]:
    """Checks the values of the user's own metrics, where the rerun has computed them in the same way."""
    computed = read_scores(fresh.path)
    # A metric may read a turn's other samples.
    alike_keys = {old.key for old, _ in alike}
    other_keys = {turn.key for turn in (*stored.turns, *fresh.turns)} - alike_keys
    unsettled = {(key.prompt_id, key.turn) for key in other_keys}
    for name, scores in read_scores(stored.path).items():
        if not scores.values:
            continue
        again = computed.get(name)
        if again is None or again.source != scores.source or scores.code_sha256 not in (None, again.code_sha256):
            yield Unchecked(f"the scores of {name}, which came from a judge, a file or code that the rerun did not run")
            continue
        for key, old in scores.values.items():
            if key not in alike_keys or (key.prompt_id, key.turn) in unsettled:
                continue
            new = again.values.get(key)
            if new is None or not math.isclose(old, new, rel_tol=_METRIC_TOLERANCE, abs_tol=_METRIC_TOLERANCE):
                yield Flaw(f"{key}: the metric {name} was {old!r}, now {new!r}.")


def _on_model_of_rerun(baseline: SavedRun, rerun: Rerun) -> SavedRun:
    """The baseline with the rerun's overrides of what it shared with the saved run, such as a model that was moved."""
    own, stored = baseline.spec.by_key, rerun.stored.spec.by_key
    now = {key: value for key, value in rerun.fresh.spec.by_key.items() if key.startswith("model.")}
    # A saved spec is changed through its keys, since only they name a user's strategy.
    spec = RunSpec.from_keys(own | {key: value for key, value in now.items() if own.get(key) == stored.get(key)})
    return SavedRun(baseline.path, baseline.manifest.model_copy(update={"spec": spec}))


def _force(fresh: SavedRun, baseline: SavedRun, plan: Plan, providers: Providers) -> None:
    """Feeds the saved baseline's tokens, which the rerun's own baseline may have left at a near tie."""
    # These need torch.
    from harness.providers.local.provider import model_slot
    from harness.providers.local.sides import SavedSides
    from harness.providers.local.teacher_forcing import TeacherForcingPass

    pairs = [pair for pair in find_pairs([fresh, baseline], {"run_id": baseline.run_id}) if unforced(pair)]
    forcing = TeacherForcingPass(model_slot(providers, fresh.spec.model), Silence(), SavedSides(plan.runs))
    forcing.run(pairs, allowance=None)


def _compare_predictions(
    both: Sequence[tuple[PredictedConversation, PredictedConversation]], tolerance: float
) -> Iterator[Finding]:
    for old, new in both:
        if old.evicted != new.evicted:
            yield Flaw(f"{TEACHER_FORCED} has evicted={old.evicted} for a conversation, now {new.evicted}.")
            return
        if list(map(_lengths, old.turns)) != list(map(_lengths, new.turns)):
            yield Flaw(f"{TEACHER_FORCED} has figures for other tokens than teacher forcing gives now.")
            return
    saved, again = zip(*both, strict=True)
    is_exact = True
    for field, name in _NAMES.items():
        before = _column(saved, field)
        now = _column(again, field)
        is_exact &= np.array_equal(before, now, equal_nan=True)
        yield from _gap_findings(name, before, now, tolerance, is_squared=field == "kl")
    before, now = np.reshape([(old.floor.kl, new.floor.kl) for old, new in both if old.floor and new.floor], (-1, 2)).T
    yield from _gap_findings("the square root of kl_floor", before, now, tolerance, is_squared=True)

    flipped = _column(saved, "agrees") != _column(again, "agrees")
    if flipped.any():
        where = f"{TEACHER_FORCED}: top-token agreement differs at {flipped.sum():,} of {len(flipped):,} tokens."
        most = 0 if is_exact else math.ceil(min(tolerance, _MOST_FLIPPED) * len(flipped))
        yield Flaw(where) if flipped.sum() > most else Rounding(where, 0.0)


def _gap_findings(name: str, before: Floats, now: Floats, tolerance: float, is_squared: bool) -> Iterator[Finding]:
    """Compares one figure. KL grows with the square of a shift in the logits, so the tolerance applies to its root."""
    is_finite = np.isfinite(before) & np.isfinite(now)
    if not np.array_equal(before[~is_finite], now[~is_finite], equal_nan=True):
        yield Flaw(f"{TEACHER_FORCED}: {name} is finite at other tokens now.")
    if not is_finite.any():
        return
    tokens = np.stack([before[is_finite], now[is_finite]])  # [2, tokens]
    means = tokens.mean(axis=1, keepdims=True)
    for what, values, most in (("in the mean", means, SHARE_FOR_MEANS * tolerance), ("at a token", tokens, tolerance)):
        if is_squared:
            values = np.sign(values) * np.sqrt(np.abs(values))
        old, new = values[:, np.abs(values[0] - values[1]).argmax()]
        gap = float(abs(old - new))
        where = f"{TEACHER_FORCED}: {what}, {name} was {old:.6g}, now {new:.6g}."
        if gap > most:
            yield Flaw(where)
        elif gap > UNNOTICED:
            yield Rounding(where, gap)


def _lengths(turn: Predictions) -> list[int]:
    return [len(values) for values in vars(turn).values()]


def _column(conversations: Sequence[PredictedConversation], field: str) -> Floats:
    turns = [turn for conversation in conversations for turn in conversation.turns]
    return np.array([value for turn in turns for value in getattr(turn, field)], float)
