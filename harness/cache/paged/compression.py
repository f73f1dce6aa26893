"""Compresses a prompt: a method scores each layer's tokens, the allocation counts those that stay, and they move."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import LAST_ATTENTION, TOTAL_ATTENTION, UNSCORED_SINKS
from harness.cache.held import HeldPrompt, Replay, check_scores
from harness.cache.paged.group_closing import recount_codes
from harness.cache.paged.page_tables import GroupCache, PagedCache
from harness.cache.paged.pool import POSITIONS, Addresses, pages_for
from harness.cache.strategies.base import BY_LAYER, Evicting, Reads, Retention
from harness.devices import Integers, upload
from harness.errors import InputError
from harness.files.user_code import is_user_code
from harness.records import PromptSpan

REPLAY_CHUNK = 2048  # tokens that one replay repeats
_QUOTED = 8  # tokens before a later chunk, which tell the model where to begin
_LATER_CHUNK = " Begin just after these words:"
_FED_AT_ONCE = 256

# Ada-KV's safeguard: the share of its budget that a head keeps, however low its scores are.
_SAFE_SHARE = 0.2


class GroupView:
    """A conversation's tokens in one group of layers, from oldest to newest. Empty places come first."""

    def __init__(self, cache: PagedCache, group: GroupCache, only: Sequence[range] = ()) -> None:
        """It shows `only` the tokens at those positions, if there are any. `held` is then an upper bound."""
        self.cache = cache
        self.group = group
        self.held = group.held
        pool = group.pool
        metadata = pool.slots.read_metadata([POSITIONS, *pool.statistics], group.slots.ids)
        if only:
            positions = metadata[POSITIONS]
            is_shown = torch.stack([(positions >= part.start) & (positions < part.stop) for part in only]).any(dim=0)
            positions.masked_fill_(~is_shown, -1)
            self.held = np.minimum(self.held, sum(map(len, only)))
        self.slots = metadata[POSITIONS].argsort(dim=2)[:, :, -self.held.max() :]  # [layers, heads, tokens]
        self._metadata = {name: tensor.gather(2, self.slots) for name, tensor in metadata.items()}

    def prompts(self, budget: int, replay: Replay | None = None) -> Iterator[HeldPrompt]:
        for index in range(len(self.held)):
            yield self._prompt(index, budget, replay)

    def _prompt(self, index: int, budget: int, replay: Replay | None) -> HeldPrompt:
        pool = self.group.pool
        layer = pool.layers.numbers[index]
        counts = self.held[index]
        places = np.s_[index, :, -counts.max() :]
        positions = self._metadata[POSITIONS][places].long()
        contents = functools.cache(lambda: pool.read(index, self._addresses))

        def in_order(states: Tensor) -> Tensor:
            heads, width, dim = states.shape
            slots = self.slots[places].clamp(max=width - 1)  # an empty place may lie beyond this layer's last page
            rows = slots + width * torch.arange(heads, device=slots.device)[:, None]
            ordered = states.flatten(0, 1).index_select(0, rows.flatten()).view(heads, -1, dim).float()
            return ordered.masked_fill_(positions[..., None] < 0, 0) if counts.min() < counts.max() else ordered

        reads = self.cache.retention.reads
        log = self.cache.query_log
        return HeldPrompt(
            layer=layer,
            layers=sum(len(group.pool.layers) for group in self.cache.groups),
            tokens=self.cache.length,
            budget=budget,
            counts=counts,
            positions=positions,
            _spec=pool.layers.specs[index],
            _read_keys=lambda: in_order(contents().keys[0]),
            _read_values=lambda: in_order(contents().values[0]),
            _read_queries=functools.partial(log.queries, layer, reads.queries) if log and reads.queries else None,
            _read_moments=functools.partial(log.moments, layer) if log and reads.query_moments else None,
            _total_attention=self._metadata[TOTAL_ATTENTION][places] if TOTAL_ATTENTION in self._metadata else None,
            _replay=replay,
        )

    @functools.cached_property
    def _addresses(self) -> Addresses:
        device = self.group.pool.device
        table = upload(self.group.slots.ids[:, None], device)
        widths = tuple(pages_for(self.group.held.max(axis=1)).tolist())
        if not self.group.pool.bits:
            return Addresses(table, widths)
        open_pages = upload(self.group.open_group.ids[:, None, :, 0], device)
        open_from = upload(np.array([[[self.cache.open_from]]], np.int32), device)
        return Addresses(table, widths, open_pages, open_from)


@dataclass(frozen=True)
class Replayer:
    """A `Replay`: the model repeats its stream on a fork of the cache, and the attention that it pays is noted."""

    cache: PagedCache
    stream: tuple[int, ...]  # all that the cache has been fed
    span: PromptSpan
    feed: Callable[[PagedCache, Sequence[int], int], None]  # feeds a cache with a stream, up to a length
    encode: Callable[[str], list[int]]

    def __call__(self, instruction: str) -> Sequence[Tensor]:
        """The forks of one prefill replay it once for them all."""
        known = self.cache.replays
        if (instruction, self.stream) not in known:
            known[instruction, self.stream] = self._replay(instruction)
        return known[instruction, self.stream]

    def _replay(self, instruction: str) -> list[Tensor]:
        stream = self.stream
        # One more place takes the attention that goes to the replay's own tokens.
        maxima = {
            number: torch.zeros(group.held.shape[1], len(stream) + 1, dtype=torch.float32, device=group.pool.device)
            for group in self.cache.groups
            for number in group.pool.layers.numbers
        }
        tail = self.span.tail_ids or self.encode("\n")
        for start in range(self.span.head_tokens, len(stream), REPLAY_CHUNK):
            chunk = range(start, min(start + REPLAY_CHUNK, len(stream)))
            if start == self.span.head_tokens:
                asked = self.encode(instruction)
            else:
                asked = [*self.encode(instruction + _LATER_CHUNK), *stream[start - _QUOTED : start]]
            self._repeat(chunk, [*stream, *asked, *tail, *stream[chunk.start : chunk.stop]], maxima)
        return [maxima[number][:, :-1] for number in sorted(maxima)]

    def _repeat(self, chunk: range, stream: Sequence[int], maxima: dict[int, Tensor]) -> None:
        original = self.cache.length
        if not self.cache.can_grow(original, len(stream)):
            raise InputError(
                f"The cache method repeats a context of {original} tokens, which takes it past the length at which "
                "the model changes its rotary frequencies. Use another method."
            )
        retention = Retention(bits=self.cache.retention.bits, read_for_others=Reads(queries=_FED_AT_ONCE))
        fork = PagedCache([group.pool for group in self.cache.groups], retention)
        fork.copy_from(self.cache)
        while fork.length < len(stream):
            fork.query_log = None
            self.feed(fork, stream, min(fork.length + _FED_AT_ONCE, len(stream)))
            # The softmax is over these alone, so the scores do not grow with the context.
            rivals = (range(UNSCORED_SINKS), chunk, range(original, fork.length))
            views = [GroupView(fork, group, only=rivals) for group in fork.groups]
            for held in itertools.chain.from_iterable(view.prompts(budget=0) for view in views):
                positions = held.positions
                is_repeated = (positions >= chunk.start) & (positions < chunk.stop)
                places = torch.where(is_repeated, positions, original)
                maxima[held.layer].scatter_reduce_(1, places, held.attention().amax(dim=(1, 2)), "amax")


@dataclass(frozen=True)
class _Ranked:
    """One layer's tokens, the best first."""

    scores: Tensor  # [heads, tokens]
    places: Tensor  # the same, as places in the group's view
    held: Integers  # [heads]
    budgets: Integers  # [heads]
    window: int  # the layer's own, beyond which it holds nothing
    last_attention: Tensor | None  # by place, for a scorer that goes on evicting

    @property
    def usable_places(self) -> int:
        return int(min(self.budgets.sum(), self.held.sum()))


def compress(cache: PagedCache, replay: Replay) -> None:
    """Moves the tokens that each head keeps into new pages, oldest first. The pages that it empties are freed."""
    strategy = cache.retention.compressor
    assert strategy is not None
    views = [GroupView(cache, group) for group in cache.groups]
    budget = strategy._kept_of(cache.length)
    by_group = [[_rank(strategy, view, prompt) for prompt in view.prompts(budget, replay)] for view in views]
    all_layers = [layer for layers in by_group for layer in layers]
    counts = _allocate(strategy, all_layers, cache.length)
    if strategy._setting("allocation") == "pyramid" and budget < cache.length:
        cache.has_flat_pyramid |= len({int(layer.budgets.sum()) for layer in all_layers}) == 1
    for view, layers, kept in zip(views, by_group, _stacked_by_group(counts, views), strict=True):
        _keep(view, layers, kept)
    if cache.retention.schedule == "while_decoding":
        limits = _decoding_limits(strategy, all_layers, counts)
        for view, group_limits in zip(views, _stacked_by_group(limits, views), strict=True):
            view.group.hold_to(group_limits)


def _rank(strategy: Evicting, view: GroupView, prompt: HeldPrompt) -> _Ranked:
    scores = strategy._score_prompt(prompt)
    if is_user_code(strategy.target()):
        scores = check_scores(scores, strategy.target(), prompt.positions, prompt.layer)
    # Only an empty place may have minus infinity.
    scores = scores.float().nan_to_num(0.0, math.inf).expand_as(prompt.positions)
    spec = prompt._spec
    retention = view.cache.retention
    # No later query sees an earlier chunk. For an observation window this rule would change saved tokens.
    if spec.is_chunked and not retention.reads.observation_window:
        chunk_start = prompt.tokens - prompt.tokens % spec.window
        is_useless = (prompt.positions < chunk_start) & (prompt.positions >= retention.sinks)
        scores = scores.masked_fill(is_useless, torch.finfo(scores.dtype).min)
    scores = scores.masked_fill(prompt.positions < 0, -math.inf)
    scores = torch.nn.functional.pad(scores, (view.slots.shape[2] - scores.shape[1], 0), value=-math.inf)
    if strategy._keeps_older_of_equals:
        scores, places = scores.sort(dim=1, descending=True, stable=True)
    else:
        scores, places = (tensor.flip(1) for tensor in scores.sort(dim=1, stable=True))
    last_attention = None
    if LAST_ATTENTION in view.group.pool.statistics:
        last_attention = torch.nn.functional.pad(prompt.last_attention, (scores.shape[1] - prompt.counts.max(), 0))
    return _Ranked(scores, places, prompt.counts, _budgets(strategy, view, prompt), spec.window, last_attention)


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
    allocation = strategy._setting("allocation")
    if allocation == "heads":
        return _on_host([_kept_by_head(layer) for layer in layers])
    if allocation == "global":
        return _on_host(_kept_over_all(layers, _global_places(strategy, layers, tokens)))
    return [np.minimum(layer.held, layer.budgets) for layer in layers]


def _kept_by_head(layer: _Ranked) -> Tensor:
    """A layer's places go to its best scores over all its heads (Ada-KV, arXiv 2407.11550)."""
    safe = np.maximum(1, (_SAFE_SHARE * layer.budgets).astype(int))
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


def _keep(view: GroupView, layers: Sequence[_Ranked], kept: Integers) -> None:
    device = view.slots.device
    most = int(kept.max())
    best = torch.stack([layer.places[:, :most] for layer in layers])
    is_surplus = torch.arange(most, device=device) >= upload(kept[..., None], device)
    places = best.masked_fill(is_surplus, view.slots.shape[2] - 1).sort(dim=2).values
    statistics: dict[str, Tensor | int] = {}
    if layers[0].last_attention is not None:
        drawn = torch.stack([layer.last_attention for layer in layers if layer.last_attention is not None])
        statistics[LAST_ATTENTION] = drawn.gather(2, places).flatten(1)
    if view.cache.retention.reads.observation_window:
        statistics[TOTAL_ATTENTION] = 0  # each prompt has a vote of its own
    view.group.take_slots(view.group, view.slots.gather(2, places), kept, statistics)
    if view.group.pool.bits:
        recount_codes(view.group, view.cache.open_from)


def _stacked_by_group(by_layer: Sequence[Integers], views: Sequence[GroupView]) -> list[Integers]:
    """Turns each layer's [heads] into each group's [layers, heads]."""
    bounds = itertools.accumulate((len(view.held) for view in views), initial=0)
    return [np.stack(by_layer[start:stop]) for start, stop in itertools.pairwise(bounds)]
