"""Gathers what a method scores when a prompt is compressed: the tokens in their order, and KVzip's replay."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import TOTAL_ATTENTION, UNSCORED_SINKS
from harness.cache.held import HeldPrompt, Replay
from harness.cache.paged.page_tables import GroupCache, PagedCache
from harness.cache.paged.pool import POSITIONS, Addresses, pages_for
from harness.cache.strategies.base import Reads, Retention
from harness.devices import upload
from harness.errors import InputError
from harness.records import PromptSpan

_CHUNK = 2048  # tokens that one replay repeats
_QUOTED = 8  # tokens before a later chunk, which tell the model where to begin
_LATER_CHUNK = " Begin just after these words:"
_FED_AT_ONCE = 256


class GroupView:
    """A conversation's tokens in one group of layers, from oldest to newest. Empty places come first."""

    def __init__(self, cache: PagedCache, group: GroupCache) -> None:
        self.cache = cache
        self.group = group
        self.held = group.held
        pool = group.pool
        metadata = pool.slots.read_metadata([POSITIONS, *pool.statistics], group.slots.ids)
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
        widths = tuple(pages_for(self.held.max(axis=1)).tolist())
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
        for start in range(self.span.head_tokens, len(stream), _CHUNK):
            chunk = range(start, min(start + _CHUNK, len(stream)))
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
            views = [GroupView(fork, group) for group in fork.groups]
            for held in itertools.chain.from_iterable(view.prompts(budget=0) for view in views):
                positions = held.positions
                is_repeated = (positions >= chunk.start) & (positions < chunk.stop)
                weights = held.attention(among=is_repeated | (positions < UNSCORED_SINKS) | (positions >= original))
                places = torch.where(is_repeated, positions, original)
                maxima[held.layer].scatter_reduce_(1, places, weights.amax(dim=(1, 2)), "amax")
