"""Shows a method what a conversation holds, a layer at a time."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import HIDDEN_STATES, TOTAL_ATTENTION
from harness.cache.held import HeldPrompt, ModelAccess
from harness.cache.paged.page_tables import GroupCache, PagedCache
from harness.cache.paged.pool import KEYS, POSITIONS, VALUES, Addresses, pages_for, slots_in_pool
from harness.cache.schedule import Point
from harness.devices import upload


class GroupView:
    """A conversation's tokens in one group of layers, from oldest to newest. Empty places come first."""

    def __init__(self, cache: PagedCache, group: GroupCache, only: Sequence[range] = ()) -> None:
        """It shows `only` the tokens at those positions, if there are any. `held` is then an upper bound."""
        self.cache = cache
        self.group = group
        self.held = group.held
        self._pages = group.slots  # which stay readable after the group has moved its tokens
        pool = group.pool
        metadata = pool.slots.read_metadata([POSITIONS, *pool.statistics], group.slots.ids)
        if only:
            positions = metadata[POSITIONS]
            is_shown = torch.stack([(positions >= part.start) & (positions < part.stop) for part in only]).any(dim=0)
            positions.masked_fill_(~is_shown, -1)
            self.held = np.minimum(self.held, sum(map(len, only)))
        self.slots = metadata[POSITIONS].argsort(dim=2)[:, :, -self.held.max() :]  # [layers, heads, tokens]
        self._metadata = {name: tensor.gather(2, self.slots) for name, tensor in metadata.items()}
        self.positions = self._metadata[POSITIONS].long()

    def prompts(self, budget: int, point: Point, access: ModelAccess | None = None) -> Iterator[HeldPrompt]:
        for index in range(len(self.held)):
            yield self._prompt(index, budget, point, access)

    def _prompt(self, index: int, budget: int, point: Point, access: ModelAccess | None) -> HeldPrompt:
        pool = self.group.pool
        layer = pool.layers.numbers[index]
        counts = self.held[index]
        places = np.s_[index, :, -counts.max() :]
        positions = self.positions[places]
        spec = pool.layers.specs[index]
        unpacked = functools.cache(lambda: pool.read(index, self._addresses))

        def read(name: str) -> Tensor:
            if pool.bits:
                states: Tensor = getattr(unpacked(), name)[0]
                slots = self.slots[places].clamp(max=states.shape[1] - 1)  # an empty place may lie beyond the last page
                ordered = states.take_along_dim(slots[..., None], dim=1)
            else:
                states = pool.slots.states[name][index].flatten(0, 1)
                ordered = states.index_select(0, self._slots_in_pool[places].flatten()).view(*positions.shape, -1)
            has_empty = counts.min() < counts.max()
            return ordered.float().masked_fill_(positions[..., None] < 0, 0) if has_empty else ordered.float()

        reads = self.cache.retention.reads
        log = self.cache.log
        read_queries = read_moments = read_hidden_states = None
        if log and reads.queries:
            read_queries = functools.partial(log.queries, layer, point.length - point.first_of(reads.queries))
        if log and reads.query_moments:
            read_moments = functools.partial(log.moments, layer, spec, point)
        if log and reads.hidden_states:
            count = point.length - point.first_of(reads.hidden_states)
            read_hidden_states = functools.partial(log.last, HIDDEN_STATES, layer, count)
        return HeldPrompt(
            layer=layer,
            layers=sum(len(group.pool.layers) for group in self.cache.groups),
            tokens=self.cache.length,
            budget=budget,
            counts=counts,
            positions=positions,
            _spec=spec,
            _read_keys=functools.partial(read, KEYS),
            _read_values=functools.partial(read, VALUES),
            _read_queries=read_queries,
            _read_moments=read_moments,
            _read_hidden_states=read_hidden_states,
            _total_attention=self._metadata[TOTAL_ATTENTION][places] if TOTAL_ATTENTION in self._metadata else None,
            _access=access,
        )

    @functools.cached_property
    def _slots_in_pool(self) -> Tensor:
        return slots_in_pool(upload(self._pages.ids, self.slots.device), self.slots)

    @functools.cached_property
    def _addresses(self) -> Addresses:
        """Those of a quantised cache."""
        device = self.group.pool.device
        table = upload(self._pages.ids[:, None], device)
        widths = tuple(pages_for(self.group.held.max(axis=1)).tolist())
        open_pages = upload(self.group.open_group.ids[:, None, :, 0], device)
        open_from = upload(np.array([[[self.cache.open_from]]], np.int32), device)
        return Addresses(table, widths, open_pages, open_from)
