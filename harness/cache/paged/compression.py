"""Compresses a cache: a method scores each layer's tokens, the allocation counts those that stay, and they move."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import LAST_ATTENTION, SAFE_SHARE, TOTAL_ATTENTION
from harness.cache.held import HeldPrompt, ModelAccess, checked_scores, describe
from harness.cache.paged.group_closing import recount_codes
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import SCRATCH_SLOT
from harness.cache.paged.view import GroupView
from harness.cache.schedule import Point
from harness.cache.strategies.base import BY_LAYER, Evicting
from harness.devices import Integers, upload
from harness.errors import InputError

# Over the layers that are scored at once. A CPU is faster with fewer, which stay in the processor's cache.
_JOINED_TOKENS = 8192
_JOINED_TOKENS_ON_CPU = 4096


@dataclass(frozen=True)
class _Ranked:
    """One layer's tokens, the best first."""

    scores: Tensor  # [heads, tokens]
    held: Integers  # [heads]
    budgets: Integers  # [heads]
    window: int  # the layer's own, beyond which it holds nothing

    @property
    def usable_places(self) -> int:
        return int(min(self.budgets.sum(), self.held.sum()))


@dataclass(frozen=True)
class _RankedGroup:
    view: GroupView
    layers: Sequence[_Ranked]
    places: Tensor  # [layers, heads, tokens], in the view, the best first
    last_attention: Tensor | None  # by place, for a scorer that goes on evicting


def compress(cache: PagedCache, point: Point, access: ModelAccess) -> None:
    """Moves the tokens that each head keeps into new pages, oldest first. The pages that it empties are freed."""
    strategy = cache.retention.compressor
    assert strategy is not None
    views = [GroupView(cache, group) for group in cache.groups]
    budget = strategy._kept_of(cache.length)
    groups = [_rank(strategy, view, view.prompts(budget, point, access)) for view in views]
    all_layers = [layer for group in groups for layer in group.layers]
    counts = _allocate(strategy, all_layers, cache.length)
    if strategy._is_pyramid() and budget < cache.length:
        cache.has_flat_pyramid |= len({int(layer.budgets.sum()) for layer in all_layers}) == 1
    for group, kept in zip(groups, _stacked_by_group(counts, views), strict=True):
        places = _keep(group, kept)
        if strategy._overrides("rewrite_states"):
            _rewrite(strategy, group.view, group.view.prompts(budget, point, access), places)
    if cache.retention.schedule == "while_decoding":
        limits = _decoding_limits(strategy, all_layers, counts)
        for view, group_limits in zip(views, _stacked_by_group(limits, views), strict=True):
            view.group.hold_to(group_limits)


def _rank(strategy: Evicting, view: GroupView, prompts: Iterable[HeldPrompt]) -> _RankedGroup:
    """Only the method's own work goes layer by layer, since on a GPU each operation costs what its call does."""
    pool = view.group.pool
    scores = torch.zeros_like(view.positions, dtype=torch.float32)
    last_attention = torch.zeros_like(scores) if LAST_ATTENTION in pool.statistics else None
    budgets = []
    for index, (prompt, of_layer) in enumerate(_scored(strategy, prompts)):
        shown = np.s_[index, :, -prompt.positions.shape[1] :]
        scores[shown] = _chosen(strategy, prompt, of_layer) if strategy._overrides("choose_tokens") else of_layer
        budgets.append(_budgets(strategy, view, prompt))
        if last_attention is not None:
            last_attention[shown] = prompt.last_attention

    scores.nan_to_num_(0.0, math.inf)  # only an empty place may have minus infinity
    scores.masked_fill_(_is_out_of_reach(view), torch.finfo(scores.dtype).min)
    scores.masked_fill_(view.positions < 0, -math.inf)
    if strategy._keeps_older_of_equals:
        scores, places = scores.sort(dim=2, descending=True, stable=True)
    else:
        scores, places = (tensor.flip(2) for tensor in scores.sort(dim=2, stable=True))
    layers = list(map(_Ranked, scores.unbind(), view.held, budgets, pool.layers.windows.tolist()))
    return _RankedGroup(view, layers, places, last_attention)


def _scored(strategy: Evicting, prompts: Iterable[HeldPrompt]) -> Iterator[tuple[HeldPrompt, Tensor]]:
    """Scores several layers in one call where that is known to give the same, and where they are short."""
    can_join = strategy._scores_heads_apart and not strategy._runs_user_code()
    for (_, width), alike in itertools.groupby(prompts, key=lambda prompt: (prompt._spec, prompt.positions.shape[1])):
        for first in alike:
            most = _JOINED_TOKENS_ON_CPU if first.positions.device.type == "cpu" else _JOINED_TOKENS
            count = most // width if can_join else 0
            others = list(itertools.islice(alike, max(0, count - 1)))  # noqa: B031
            scores = checked_scores(strategy, first.joined(others) if others else first)
            yield from zip((first, *others), scores.split(len(first.counts)), strict=True)


def _is_out_of_reach(view: GroupView) -> Tensor:
    """Marks the tokens that no later query sees, since they have left a layer's own chunk or window."""
    retention = view.cache.retention
    layers = view.group.pool.layers
    length = view.cache.length
    horizons = length - layers.reaches(np.array([length]))  # [layers, 1]
    # For a window under the other schedules, and for an observation window, this rule would change saved tokens.
    if not retention.interval:
        applies = [spec.is_chunked and not retention.reads.observation_window for spec in layers.specs]
        horizons = np.where(np.array(applies)[:, None], horizons, -1)
    return (view.positions <= upload(horizons[..., None], view.positions.device)) & (view.positions >= retention.sinks)


def _chosen(strategy: Evicting, prompt: HeldPrompt, scores: Tensor) -> Tensor:
    """A method's own choice, as scores of 1 and 0. Its scores are minus infinity in an empty place."""
    is_kept = strategy.choose_tokens(prompt, scores.masked_fill(prompt.positions < 0, -math.inf))
    shape = prompt.positions.shape
    if not isinstance(is_kept, Tensor) or is_kept.dtype != torch.bool or is_kept.shape not in (shape, shape[1:]):
        dtype = f" of {is_kept.dtype}" if isinstance(is_kept, Tensor) else ""
        raise InputError(
            f"{strategy.target()}.choose_tokens gave {describe(is_kept)}{dtype}. It must give booleans of "
            f"[heads, tokens] or [tokens], here {list(shape)}."
        )
    return is_kept.to(scores)


def _budgets(strategy: Evicting, view: GroupView, prompt: HeldPrompt) -> Integers:
    if view.cache.retention.head_budgets is not None:
        stated: Integers = view.group.budgets[view.group.pool.layers.numbers.index(prompt.layer)]
        return stated
    given = strategy._layer_budget(prompt)
    budgets = np.array(given.tolist() if isinstance(given, Tensor) else given)
    heads = len(prompt.counts)
    if budgets.dtype.kind != "i" or budgets.shape not in ((), (heads,)) or budgets.min() < 1:
        raise InputError(
            f"{strategy.target()}.layer_budget gave {given!r:.60} for layer {prompt.layer}. "
            f"It must give a whole number above 0, or {heads} of them."
        )
    return np.broadcast_to(budgets, heads)


def _allocate(strategy: Evicting, layers: Sequence[_Ranked], tokens: int) -> list[Integers]:
    """Counts the tokens that each head of each layer keeps, of a stream of so many."""
    threshold = 1 if strategy._overrides("choose_tokens") else strategy._setting("threshold")
    if threshold is not None:
        return _on_host([(layer.scores >= threshold).sum(dim=1) for layer in layers])
    allocation = strategy._setting("allocation")
    if allocation == "heads":
        return _on_host([_kept_by_head(layer) for layer in layers])
    if allocation == "global":
        return _on_host(_kept_over_all(layers, _global_places(strategy, layers, tokens)))
    return [np.minimum(layer.held, layer.budgets) for layer in layers]


def _kept_by_head(layer: _Ranked) -> Tensor:
    """A layer's places go to its best scores over all its heads (Ada-KV, arXiv 2407.11550)."""
    safe = np.maximum(1, (SAFE_SHARE * layer.budgets).astype(int))
    return _counts_of_best([_protected(layer.scores, np.minimum(safe, layer.held))], layer.usable_places)[0]


def _kept_over_all(layers: Sequence[_Ranked], places: int) -> list[Tensor]:
    """The places go to the best scores over all layers and heads. Each head keeps at least one token."""
    held = np.concatenate([layer.held for layer in layers])
    protected = [_protected(layer.scores, np.ones(len(layer.held), int)) for layer in layers]
    return _counts_of_best(protected, min(max(places, len(held)), int(held.sum())))


def _global_places(strategy: Evicting, layers: Sequence[_Ranked], tokens: int) -> int:
    """Counts the tokens that all heads keep together. What a layer's own window leaves unused goes to no other."""
    budgets = np.concatenate([layer.budgets for layer in layers])
    usable = sum(layer.usable_places for layer in layers)
    if usable < budgets.sum() and any(layer.window < tokens for layer in layers):
        return usable
    ratio = strategy._setting("ratio")
    if ratio is None or (budgets != strategy._kept_of(tokens)).any():
        return int(budgets.sum())
    everything = len(budgets) * tokens  # rounded once, and not for each head
    return everything - int(everything * ratio)


def _protected(scores: Tensor, safe: Integers) -> Tensor:
    """Raises each head's first `safe` scores above all others, also above those that a method made infinite."""
    is_safe = torch.arange(scores.shape[1], device=scores.device) < upload(safe[:, None], scores.device)
    return scores.clamp(max=torch.finfo(scores.dtype).max).masked_fill_(is_safe, math.inf)


def _counts_of_best(scores: Sequence[Tensor], places: int) -> list[Tensor]:
    joined = torch.cat([tensor.flatten().to(scores[0].device) for tensor in scores])
    best = joined.argsort(descending=True, stable=True)[:places]
    is_best = torch.zeros_like(joined, dtype=torch.bool).index_fill_(0, best, True)
    parts = is_best.split([tensor.numel() for tensor in scores])
    return [part.view_as(tensor).sum(dim=1) for part, tensor in zip(parts, scores, strict=True)]


def _on_host(counts: Sequence[Tensor]) -> list[Integers]:
    """Reads all the layers' counts with one wait for the device."""
    joined = torch.cat([tensor.to(counts[0].device) for tensor in counts]).cpu().numpy()
    return np.split(joined, np.cumsum([len(tensor) for tensor in counts])[:-1])


def _decoding_limits(strategy: Evicting, layers: Sequence[_Ranked], kept: Sequence[Integers]) -> list[Integers]:
    """What each head of each layer may hold while it decodes.

    Places that a short prompt left free are shared evenly, until the heads hold what a uniform allocation would.
    """
    budgets = [layer.budgets for layer in layers]
    if strategy._setting("allocation") in BY_LAYER:
        return budgets

    def tokens_held(limits: Sequence[Integers]) -> int:
        return sum(int(np.minimum(limit, layer.window).sum()) for limit, layer in zip(limits, layers, strict=True))

    def raised_by(extra: int) -> list[Integers]:
        return [counts + extra for counts in kept]

    extras = range(1, int(np.concatenate(budgets).max()))
    return raised_by(bisect.bisect_right(extras, tokens_held(budgets), key=lambda extra: tokens_held(raised_by(extra))))


def _keep(ranked: _RankedGroup, kept: Integers) -> Tensor:
    """Returns the places [layers, heads, most] in the order of their new slots, with the surplus ones last."""
    view = ranked.view
    device = view.slots.device
    most = max(1, int(kept.max()))
    is_surplus = torch.arange(most, device=device) >= upload(kept[..., None], device)
    places = ranked.places[:, :, :most].masked_fill(is_surplus, view.slots.shape[2] - 1).sort(dim=2).values
    statistics: dict[str, Tensor | int] = {}
    if ranked.last_attention is not None:
        statistics[LAST_ATTENTION] = ranked.last_attention.gather(2, places).flatten(1)
    if view.cache.retention.reads.observation_window:
        statistics[TOTAL_ATTENTION] = 0  # each prompt has a vote of its own
    view.group.take_slots(view.group, view.slots.gather(2, places), kept, statistics)
    if view.group.pool.bits:
        recount_codes(view.group, view.cache.open_from)
    return places


def _rewrite(strategy: Evicting, view: GroupView, prompts: Iterable[HeldPrompt], places: Tensor) -> None:
    """Stores a method's own keys and values in the new pages, which no fork shares yet."""
    group = view.group
    slots = group.slots_in_order(places.shape[2])
    is_real = (slots != SCRATCH_SLOT).int()
    is_kept = torch.zeros_like(view.slots, dtype=torch.int32).scatter_add_(2, places, is_real).bool()
    for index, prompt in enumerate(prompts):
        skipped = view.slots.shape[2] - prompt.positions.shape[1]
        given = strategy.rewrite_states(prompt, is_kept[index, :, skipped:])
        expected = [list(prompt.keys.shape), list(prompt.values.shape)]
        found = list(map(describe, given)) if isinstance(given, tuple | list) else describe(given)
        if found != expected:
            raise InputError(
                f"{strategy.target()}.rewrite_states gave {found}. It must give keys and values, here of {expected}."
            )
        taken = (places[index] - skipped)[..., None]
        keys, values = (states.take_along_dim(taken, dim=1).to(group.pool.layers.states.dtype) for states in given)
        if not (keys.isfinite().all() and values.isfinite().all()):
            raise InputError(f"{strategy.target()}.rewrite_states gave NaN or infinity, in layer {prompt.layer}.")
        group.pool.write(index, slots[index].flatten(), keys, values)


def _stacked_by_group(by_layer: Sequence[Integers], views: Sequence[GroupView]) -> list[Integers]:
    """Turns each layer's [heads] into each group's [layers, heads]."""
    bounds = itertools.accumulate((len(view.held) for view in views), initial=0)
    return [np.stack(by_layer[start:stop]) for start, stop in itertools.pairwise(bounds)]
