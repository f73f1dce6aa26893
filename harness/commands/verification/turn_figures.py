"""Holds all that a saved turn records besides its tokens to the rerun's turn: references, cache sizes and so on."""

import json
import math
from collections.abc import Iterable, Iterator
from operator import attrgetter
from statistics import fmean

from harness.commands.verification.differences import TurnPairs
from harness.commands.verification.verdicts import SHARE_FOR_MEANS, Finding, Flaw, Rounding, Unchecked
from harness.records import first_difference
from harness.store.saved_run import SavedRun
from harness.store.scores import read_scores

# Fields of `TurnRecord`, by what decides them. A test holds these lists to the record.
BY_PROMPT = ("category", "meta", "references", "numeric_id", "answer_prefix")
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
# The journals of earlier releases lack these.
_ADDED_LATER = frozenset(
    {
        "span",
        "held",
        "temperature",
        "measures.allocated_cache_bytes",
        "measures.compressed_cache_bytes",
        "measures.removed_share",
    }
)
_SIZING_KEYS = ("model.dtype", "model.sha256", "model.revision")
_METRIC_TOLERANCE = 1e-4  # a metric may read the losses


def turn_findings(stored: SavedRun, fresh: SavedRun, common: TurnPairs, alike: TurnPairs) -> Iterator[Finding]:
    """Checks the `common` turns. `alike` are those of them up to which both conversations have the same tokens."""
    yield from _field_flaws(common, BY_PROMPT)
    if _agree(stored, fresh, "sampling.") and stored.manifest.prompts_sha256 == fresh.manifest.prompts_sha256:
        yield from _field_flaws(common, ("conversation", "temperature"))
    # Marks go by the final response. Earlier releases, whose turns have no span, parted it by another rule.
    parted = [(old, new) for old, new in alike if old.span or old.served]
    if _harness_of(stored) != _harness_of(fresh):  # another release may have missed a tag, or dropped a first space
        parted = [(old, new) for old, new in parted if old.parts.final_response != old.response]
    yield from _field_flaws(parted, ["parts.final_response"])
    if len(alike) < len(common):
        yield Unchecked("losses, cache sizes and your metrics after a near tie, where the rerun has other tokens")
    yield from _score_findings(stored, fresh, alike)
    if not (stored.capabilities.has_tokenizer and fresh.capabilities.has_tokenizer):
        yield Unchecked("token counts and all else that a server reports beside its texts")
        return

    yield from _field_flaws(alike, BY_TOKENS)
    if stored.manifest.backend != fresh.manifest.backend:
        yield Unchecked("cache sizes, since the saved run used another back end")
    elif not (has_same_cache(stored, fresh) and _agree(stored, fresh, *_SIZING_KEYS)):
        yield Unchecked("cache sizes, since the rerun has another cache, model or dtype")
    elif _has_padded_scales(stored, alike):
        yield from _field_flaws(alike, [name for name in BY_CACHE if not name.endswith("_bytes")])
        yield Unchecked("a quantised cache's bytes, since an earlier release stored equally many scales for each head")
    else:
        yield from _field_flaws(alike, BY_CACHE)
        if _has_same_arithmetic(stored, fresh, alike):
            yield from _field_flaws(alike, BY_ARITHMETIC)
        else:
            yield Unchecked("which tokens a cache held and its allocated bytes, since batches or rounding differ")


def loss_finding(alike: TurnPairs, tolerance: float, unnoticed: float) -> Flaw | Rounding | None:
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
                    return Flaw(widest.where)
    # The shifts of a few tokens need not cancel.
    if shifts and abs(fmean(shifts)) > tolerance * max(SHARE_FOR_MEANS, len(shifts) ** -0.5):
        return Flaw(f"The mean loss has moved by {fmean(shifts):+.2g}, which is more than rounding does to a mean.")
    return widest


def _shift(old: float | None, new: float | None) -> float:
    if old is None or new is None:
        return 0.0 if old is new else math.inf
    return new - old


def size_flaws(alike: TurnPairs) -> Iterator[Flaw]:
    """Compares the counts of a cache's tokens, which no rounding and no batch can change."""
    return _field_flaws(alike, ("measures.cache_tokens", "measures.evicted_tokens"))


def has_same_cache(stored: SavedRun, fresh: SavedRun) -> bool:
    keys = {key for key in stored.spec.by_key.keys() & fresh.spec.by_key.keys() if key.startswith("cache.")}
    return all(stored.spec.by_key[key] == fresh.spec.by_key[key] for key in keys - {"cache.name"})


def _harness_of(run: SavedRun) -> str | None:
    return run.manifest.sources.harness if run.manifest.sources else None


def _agree(stored: SavedRun, fresh: SavedRun, *prefixes: str) -> bool:
    return all(
        fresh.spec.by_key.get(key) == value for key, value in stored.spec.by_key.items() if key.startswith(prefixes)
    )


def _has_padded_scales(stored: SavedRun, alike: TurnPairs) -> bool:
    """Tells whether an earlier release, which recorded no allocated bytes, took more room for a quantised cache."""
    if not stored.spec.bits or any(old.measures.allocated_cache_bytes for old, _ in alike):
        return False
    return any(old.tokens.cache_bytes != new.tokens.cache_bytes for old, new in alike)


def _has_same_arithmetic(stored: SavedRun, fresh: SavedRun, alike: TurnPairs) -> bool:
    traces = attrgetter("measures.batch_size", "measures.shared_prefill_tokens", "shared_batch")
    is_unbroken = len(stored.manifest.processes) == len(fresh.manifest.processes) == 1
    if not (is_unbroken and stored.task.evaluated_turns(stored.turns)):  # random tokens have no losses to tell by
        return False
    return all(traces(old) == traces(new) and old.tokens.losses() == new.tokens.losses() for old, new in alike)


def _field_flaws(turns: TurnPairs, names: Iterable[str]) -> Iterator[Flaw]:
    for name in names:
        read = attrgetter(name)
        for stored, fresh in turns:
            old = read(stored)
            new = read(fresh)
            if old == new or (name in _ADDED_LATER and old in (None, ())):
                continue
            if name == "meta" and json.dumps(old) == json.dumps(new):  # NaN does not equal itself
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
