"""Attention for the rows that feed several tokens. The result is that of feeding them one at a time.

A layer reads a copy of what it holds, and puts the chunk's keys after each head's own: those places are its entries.
It works out when each entry is evicted, attends, and stores the tokens that are left.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import GROUP, LAST_ATTENTION, NEVER, QUERY_TILE, TOTAL_ATTENTION
from harness.cache.paged.attention import AttentionKernel, Visibility, prefill_scores, window_expiry
from harness.cache.paged.batch import Batch
from harness.cache.paged.chunk_groups import ChunkGroups
from harness.cache.paged.eviction import evict_in_order
from harness.cache.paged.pool import PAGE, POSITIONS, SCRATCH_SLOT, Contents, pages_for, slots_in_pool
from harness.devices import Integers


class PrefillPlan:
    """The plan of a pass in which each row feeds several tokens. Rows are padded to the longest, which comes first."""

    def __init__(self, batch: Batch, closing: ChunkGroups | None = None) -> None:
        self._closing = closing
        self._twins = closing.count * GROUP if closing else 0  # the last entries
        self._batch = batch
        self._pool = batch.pool
        layers, rows, heads = batch.held.shape
        self._length = int(batch.counts.max())
        steps = np.arange(self._length)
        is_real = steps < batch.counts[:, None]  # [rows, tokens]
        nearest_real = np.minimum(steps, batch.counts[:, None] - 1)
        positions = batch.starts[:, None] + nearest_real

        self._is_padded = not is_real.all()
        self._sources = batch.upload((np.cumsum(batch.counts) - batch.counts)[:, None] + nearest_real).flatten()
        self._real_tokens = batch.upload(np.flatnonzero(is_real))
        self._query_positions = batch.upload(positions.astype(np.int32))
        key_positions = np.where(is_real, positions, -1).astype(np.int32)
        self._key_positions = batch.upload(np.repeat(key_positions[:, :, None], heads, axis=2))
        self._is_observed = batch.upload(is_real & (positions >= batch.observed_from[:, None]))
        self._last_positions = batch.upload(np.minimum(batch.last_positions, NEVER)[:, None, None])
        self._recent = batch.upload(np.minimum(batch.capacity - batch.sinks, NEVER // 2).astype(np.int32)[..., None])
        self._shifts = batch.shifts(positions)

        widths = pages_for(batch.held.max(axis=(1, 2)) + self._length + self._twins)
        self._addresses = batch.addresses(widths)
        first_entries = np.arange(rows * heads).reshape(rows, heads) * (widths * PAGE)[:, None, None] + batch.held
        self._entries = batch.upload((first_entries[:, :, None] + steps[:, None]).reshape(layers, -1))
        self._ring_slots = batch.upload(self._slots_in_ring(is_real))
        self._open_slots = None
        if batch.open_pages is not None:
            open_slots = batch.open_pages[:, :, None] * PAGE + positions[:, :, None] % PAGE
            is_open = is_real & (positions >= (closing or batch).open_from[:, None])
            self._open_slots = batch.upload(np.where(is_open[:, :, None], open_slots, SCRATCH_SLOT).reshape(layers, -1))

    def _slots_in_ring(self, is_real: np.ndarray) -> Integers:
        """[layers, rows * tokens * heads]. A token that the chunk's own end overwrites goes to the scratch page."""
        batch = self._batch
        steps = np.arange(self._length)[:, None, None, None]
        written = batch.written + np.minimum(steps, batch.counts[:, None] - 1)  # [tokens, layers, rows, heads]
        is_left = (written < batch.sinks) | (batch.counts[:, None] - steps <= batch.capacity - batch.sinks)
        slots = np.where(
            is_left & is_real.T[:, None, :, None], batch.pool_slots(batch.ring_slots(written)), SCRATCH_SLOT
        )
        return slots.transpose(1, 2, 0, 3).reshape(len(batch.held), -1)

    def attend(self, kernel: AttentionKernel, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes the rows' tokens end to end, in the shapes of `ForwardPass.attend`."""
        batch = self._batch
        spec = self._pool.layers.specs[layer]
        queries, keys, values = map(self._by_row, (queries, keys, values))
        shown_queries = None
        if spec.rotary in self._shifts:
            shown_queries = queries if batch.sinks else None
            queries, keys = self._shifts[spec.rotary].of_queries_and_keys(queries, keys)
        contents = self._with_chunk(layer, keys, values)

        evicts = bool((batch.held[layer] + batch.counts[:, None] > batch.capacity[layer]).any())
        expiry = self._expiry_by_age(layer, contents.positions, evicts)
        is_causal = expiry is None and not evicts and np.ptp(batch.held[layer]) == 0
        past = int(batch.held[layer, 0, 0]) if is_causal else None
        visible = Visibility(self._query_positions, contents.positions, expiry, past, batch.sinks, shown_queries)
        if self._closing:
            visible = self._closing.close(layer, contents, visible)
        if batch.scorer and evicts:
            visible, slots = self._evict_by_score(layer, queries, contents, visible)
        else:
            slots = self._ring_slots[layer]
            if batch.is_observed:
                self._store_statistics(layer, self._observe(layer, queries, contents, visible, self._length), slots)
            else:
                for name in self._pool.statistics:  # a slot may still have those of another token
                    self._pool.slots.metadata[name][layer].view(-1).index_fill_(0, slots, 0)

        self._pool.slots.metadata[POSITIONS][layer].view(-1).index_copy_(0, slots, self._key_positions.flatten())
        self._pool.write(layer, slots if self._open_slots is None else self._open_slots[layer], keys, values)
        output = self._attend(kernel, layer, queries, contents, visible).to(queries.dtype).flatten(0, 1)
        return output.index_select(0, self._real_tokens) if self._is_padded else output

    def _attend(
        self, kernel: AttentionKernel, layer: int, queries: Tensor, contents: Contents, visible: Visibility
    ) -> Tensor:
        """Wherever the kernel makes scores or a mask, it gets a tile of the queries at a time."""
        spec = self._pool.layers.specs[layer]
        if self._length <= QUERY_TILE or (visible.causal_past is not None and kernel.fuses_prompts()):
            return kernel.prefill(spec, queries, contents.keys, contents.values, visible)
        outputs = []
        for tile in _tiles(0, self._length):
            entries = self._within_reach(layer, tile, contents.keys.shape[2])
            of_tile = Visibility(
                visible.query_positions[:, tile],
                _joined(visible.positions, entries),
                None if visible.expiry is None else _joined(visible.expiry, entries),
                sinks=visible.sinks,
                shown_queries=None if visible.shown_queries is None else visible.shown_queries[:, tile],
            )
            states = (_joined(contents.keys, entries), _joined(contents.values, entries))
            outputs.append(kernel.prefill(spec, queries[:, tile], *states, of_tile))
        return torch.cat(outputs, dim=1)

    def _within_reach(self, layer: int, tile: slice, entries: int) -> list[slice]:
        """The entries that a tile may see. With the others, a small ring would attend over the whole chunk."""
        batch = self._batch
        held = batch.held[layer]
        oldest = tile.start - int(batch.capacity[layer].max() - batch.sinks)  # of the chunk's tokens
        if oldest <= 0 or batch.scorer:
            return [slice(entries if self._twins else int(held.max()) + tile.stop)]
        first = max(batch.sinks, int(held.min()) + oldest)
        twins = entries - self._twins
        return [
            slice(batch.sinks),
            slice(first, int(held.max()) + tile.stop),
            # The twins begin with the open group, so the sinks' come first.
            slice(twins, twins + min(batch.sinks, oldest)),
            slice(twins + oldest, twins + tile.stop + GROUP),
        ]

    def _by_row(self, states: Tensor) -> Tensor:
        padded = states.index_select(0, self._sources) if self._is_padded else states
        return torch.unflatten(padded, 0, (-1, self._length))

    def _with_chunk(self, layer: int, keys: Tensor, values: Tensor) -> Contents:
        contents = self._pool.read(layer, self._addresses)
        entries = self._entries[layer]
        for held, new in ((contents.keys, keys), (contents.values, values)):
            held.flatten(0, 2).index_copy_(0, entries, new.flatten(0, 2).to(held.dtype))
        contents.positions.view(-1).index_copy_(0, entries, self._key_positions.flatten())
        return contents

    def _expiry_by_age(self, layer: int, positions: Tensor, evicts: bool) -> Tensor | None:
        """The query at which each key becomes too old, or None if none does within the chunk."""
        batch = self._batch
        spec = self._pool.layers.specs[layer]
        expiry = None
        if spec.window < (batch.starts + batch.counts).max():
            expiry = window_expiry(positions, spec, batch.sinks, self._last_positions)
        if evicts and not batch.scorer:
            in_ring = torch.where(positions < batch.sinks, NEVER, positions + self._recent[layer])
            return in_ring if expiry is None else torch.minimum(in_ring, expiry)
        return expiry

    def _observe(
        self, layer: int, queries: Tensor, contents: Contents, visible: Visibility, tokens: int
    ) -> dict[str, Tensor]:
        """Computes the statistics [rows, heads, entries] after the chunk's first `tokens`."""
        batch = self._batch
        pages = self._addresses.pages(layer)
        statistics = {
            name: self._pool.read_metadata(name, layer, pages).view(contents.positions.shape)
            for name in self._pool.statistics
        }
        for tensor in statistics.values():
            tensor.view(-1).index_fill_(0, self._entries[layer], 0)
        first = max(0, int((batch.observed_from - batch.starts).min()))
        if not statistics or first >= tokens:
            return statistics

        if TOTAL_ATTENTION not in statistics:
            first = _tiles(first, tokens)[-1].start
        for tile in _tiles(first, tokens):
            total, last = self._drawn(layer, queries, contents.keys, visible, tile)
            if LAST_ATTENTION in statistics:
                statistics[LAST_ATTENTION] = last
            if TOTAL_ATTENTION in statistics:
                statistics[TOTAL_ATTENTION] += total
        return statistics

    def _drawn(self, layer: int, queries: Tensor, keys: Tensor, visible: Visibility, tile: slice) -> Tensor:
        """The attention [2, rows, heads, entries] from a tile's observed queries, and from its last."""
        spec = self._pool.layers.specs[layer]
        scores = prefill_scores(spec, queries[:, tile], keys)
        weights = spec.softmax(scores.masked_fill_(~visible.mask(tile)[:, :, None], -math.inf)).mean(dim=2)
        last = weights[:, :, -1].clone()  # padding repeats a row's last query
        drawn = torch.stack([weights.mul_(self._is_observed[:, None, tile, None]).sum(dim=2), last])
        if self._closing:
            self._closing.credit_exact_entries(layer, drawn)
        return drawn

    def _store_statistics(self, layer: int, statistics: dict[str, Tensor], slots: Tensor) -> None:
        """An entry that was held stays in its slot, and the chunk's own go to `slots`."""
        self._store_pages(layer, statistics)
        for name, tensor in statistics.items():
            of_chunk = tensor.view(-1).index_select(0, self._entries[layer])
            self._pool.slots.metadata[name][layer].view(-1).index_copy_(0, slots, of_chunk)

    def _store_pages(self, layer: int, statistics: dict[str, Tensor]) -> None:
        pages = self._addresses.pages(layer).long()
        for name, tensor in statistics.items():
            self._pool.slots.metadata[name][layer].index_copy_(0, pages, tensor.view(-1, PAGE))

    def _evict_by_score(
        self, layer: int, queries: Tensor, contents: Contents, visible: Visibility
    ) -> tuple[Visibility, Tensor]:
        """Returns what each query sees, and each token's slot in the pool."""
        batch = self._batch
        before_eviction = int((batch.capacity[layer] - batch.held[layer]).min())
        statistics = self._observe(layer, queries, contents, visible, before_eviction)
        expiry, slots = evict_in_order(batch, layer, queries, contents, statistics, before_eviction)
        self._store_pages(layer, statistics)

        is_left = expiry.view(-1).index_select(0, self._entries[layer]) == NEVER
        is_left &= self._key_positions.flatten() >= 0
        in_pool = slots_in_pool(self._addresses.table[layer], slots).transpose(1, 2).flatten()
        if visible.expiry is not None:
            expiry = torch.minimum(expiry, visible.expiry)
        return replace(visible, expiry=expiry), torch.where(is_left, in_pool, SCRATCH_SLOT)


def _tiles(start: int, stop: int) -> list[slice]:
    return [slice(first, min(first + QUERY_TILE, stop)) for first in range(start, stop, QUERY_TILE)]


def _joined(by_entry: Tensor, entries: Sequence[slice]) -> Tensor:
    parts = [by_entry[:, :, part] for part in entries]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
