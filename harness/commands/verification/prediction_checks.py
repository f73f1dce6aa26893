"""Checks a saved run's teacher forcing, from which its KL, top-token agreement and change in loss are computed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from harness.analysis.baselines import find_pairs, unforced
from harness.analysis.intervals import Floats
from harness.commands.verification.turn_figures import has_same_cache
from harness.commands.verification.verdicts import SHARE_FOR_MEANS, UNNOTICED, Finding, Flaw, Rounding, Unchecked
from harness.config.config_files import read_keys
from harness.errors import InputError
from harness.records import Predictions
from harness.runner.observer import Silence
from harness.runner.plan import Plan, PlannedRun
from harness.runner.provider import Providers
from harness.settings.spec import RunSpec
from harness.store.comparisons import PredictedConversation, conversations_of, read_predictions
from harness.store.layout import TEACHER_FORCED
from harness.store.saved_run import SavedRun

_FIGURES = "KL and the other figures of teacher forcing"
_NAMES = {"kl": "the square root of KL", "nll": "the loss", "baseline_nll": "the baseline's loss"}
_MOST_FLIPPED = 0.1


def prediction_findings(
    run: PlannedRun,
    stored: SavedRun,
    fresh: SavedRun,
    neighbours: Sequence[SavedRun],
    plan: Plan,
    providers: Providers,
    tolerance: float,
) -> Iterator[Finding]:
    """Repeats the saved teacher forcing. Its baselines are sought among `neighbours`, the saved folder's runs."""
    saved = read_predictions(stored.path)
    if not saved:
        return
    if not (fresh.capabilities.has_logits and has_same_cache(stored, fresh)):
        yield Unchecked(f"{_FIGURES}, since the rerun has another cache")
        return
    if not run.spec.runner.compare and read_keys(stored.config_file).get("runner.compare"):
        yield Unchecked(f"{_FIGURES}, since the rerun has runner.compare=false")
        return

    missing = saved.keys() - read_predictions(fresh.path).keys()
    for baseline in neighbours:
        if missing and not missing.isdisjoint(conversations_of(baseline)):
            with suppress(InputError):  # its model is gone, or its code is not trusted
                _force(fresh, _on_model_of_rerun(baseline, stored, fresh), plan, providers)
    again = read_predictions(fresh.path)
    if saved.keys() - again.keys():
        yield Unchecked(f"{_FIGURES}, where the baseline is in another folder, cannot be run, or has other prompts")
    both = [(saved[sha256], again[sha256]) for sha256 in saved if sha256 in again]
    if both:
        yield from _compare(both, tolerance)


def _on_model_of_rerun(baseline: SavedRun, stored: SavedRun, fresh: SavedRun) -> SavedRun:
    """Gives the baseline the rerun's overrides of what it shared with the saved run, such as a model that was moved."""
    moved = {
        key: value
        for key, value in fresh.spec.by_key.items()
        if key.startswith("model.") and baseline.spec.by_key.get(key) == stored.spec.by_key.get(key)
    }
    spec = RunSpec.from_keys(baseline.spec.by_key | moved)
    return SavedRun(baseline.path, baseline.manifest.model_copy(update={"spec": spec}))


def _force(fresh: SavedRun, baseline: SavedRun, plan: Plan, providers: Providers) -> None:
    """Feeds the saved baseline's tokens, which the rerun's own baseline may have left at a near tie."""
    # These need torch.
    from harness.providers.local.provider import model_slot
    from harness.providers.local.teacher_forcing import SavedSides, TeacherForcingPass

    pairs = [pair for pair in find_pairs([fresh, baseline], {"run_id": baseline.run_id}) if unforced(pair)]
    TeacherForcingPass(model_slot(providers, fresh.spec.model), Silence(), SavedSides(plan.runs)).run(
        pairs, sweep_s=None
    )


def _compare(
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
