"""The quantised groups that close inside a chunk, which then needs only one pass.

Each of their tokens has two entries in a layer. The exact one expires when its group closes, and its *twin*, which
has been through the codes, is seen from then on. The host must know which tokens a closing finds, so no score evicts.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import GROUP, NEVER, UNBOUNDED
from harness.cache.paged.allocator import EMPTY_PAGE, SCRATCH_PAGE, make_writable
from harness.cache.paged.attention import Visibility
from harness.cache.paged.batch import Batch, by_row
from harness.cache.paged.page_tables import GroupCache
from harness.cache.paged.pool import (
    KEY_SCALE_PAGES,
    KEY_SCALES,
    KEYS,
    SCRATCH_SLOT,
    VALUE_SCALES,
    VALUES,
    Contents,
    dequantise_keys,
    dequantise_values,
    pages_for,
    quantise_keys,
    quantise_values,
)
from harness.devices import Booleans, Integers


def own_full_rings(groups: Sequence[GroupCache]) -> None:
    """Comes before their `Batch` is made. In a full ring, the open group may lie behind the pages that it writes."""
    pages = by_row([np.where(group.written >= group.capacity, pages_for(group.held), 0) for group in groups])
    make_writable([group.slots for group in groups], np.zeros_like(pages), pages)


class ChunkGroups:
    """Making it gives the groups their pages of scales, and tells each cache its bytes after each closing."""

    def __init__(self, batch: Batch, groups: Sequence[GroupCache]) -> None:
        self._batch = batch
        self._closings = (batch.starts + batch.counts - 1 - batch.open_from) // GROUP  # [rows]
        self.count = int(self._closings.max())
        self.open_from = batch.open_from + self._closings * GROUP  # [rows], after the chunk

        # These arrays are [twins, layers, rows, heads], or broadcast to that.
        offsets = np.arange(self.count * GROUP)[:, None, None, None]
        positions = batch.open_from[:, None] + offsets
        closed_at = positions - offsets % GROUP + GROUP
        last_closed_at = self.open_from[:, None]
        steps = positions - batch.starts[:, None]  # below 0 for the tokens that were open before the chunk
        written = batch.written + steps
        evicted_at = np.where(written < batch.sinks, UNBOUNDED, positions + batch.capacity - batch.sinks)
        has_twin = (closed_at <= last_closed_at) & (closed_at <= evicted_at)
        is_stored = has_twin & (last_closed_at <= evicted_at)
        own_slots = np.where(has_twin, batch.ring_slots(written), 0)

        self._positions = self._upload(np.where(has_twin, closed_at, -1).astype(np.int32))
        self._exact_entries = self._upload(np.where(has_twin & (steps >= 0), batch.held + steps, own_slots))
        self._slots = self._upload(np.where(is_stored, batch.pool_slots(own_slots), SCRATCH_SLOT))
        self._first_open = batch.upload(batch.open_from[:, None, None])
        self._old_scales = [group.scales.fork() for group in groups]  # the pass still reads those that it frees
        is_group_stored = is_stored.reshape(self.count, GROUP, *batch.held.shape).any(axis=1)
        self._scale_pages = self._upload(self._renew_scales(groups, is_group_stored).astype(np.int64))

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._batch.upload(np.moveaxis(array, 0, 3))

    def _renew_scales(self, groups: Sequence[GroupCache], is_stored: Booleans) -> Integers:
        """Frees the scales of groups that go, and returns the new ones' pages [groups, layers, rows, heads]."""
        batch = self._batch
        before = by_row([np.count_nonzero(group.scales.ids, axis=2) for group in groups])
        closed = np.arange(1, self.count + 1)[:, None, None, None]
        written = batch.written + (batch.open_from - batch.starts)[:, None] + closed * GROUP
        # A ring that has gone round has tokens in the groups of its sinks, and in the newest.
        of_sinks = -(-batch.sinks // GROUP)
        most = np.where(written > batch.capacity, of_sinks + pages_for(batch.capacity - batch.sinks), UNBOUNDED)
        scales = np.minimum(before + closed, most)
        held = np.minimum(written, batch.capacity)

        for row in np.flatnonzero(self._closings).tolist():
            group, count = groups[row], self._closings[row]
            sizes = batch.pool.stored_slot_bytes * held[:count, :, row]
            sizes += batch.pool.scales.page_bytes * scales[:count, :, row]
            group.coming_closed_bytes = sizes.sum(axis=(1, 2)).tolist()
            gone = before[:, row] + count - scales[count - 1, :, row]
            ages = np.arange(group.scales.ids.shape[2])
            stays = (ages < of_sinks) | (ages >= of_sinks + gone[..., None])
            group.scales.keep(stays & (group.scales.ids != EMPTY_PAGE))

        first = by_row([np.count_nonzero(group.scales.ids, axis=2) for group in groups])
        table = make_writable([group.scales for group in groups], first, first + is_stored.sum(axis=0))
        columns = np.where(is_stored, first + is_stored.cumsum(axis=0) - 1, 0)
        return np.where(is_stored, np.take_along_axis(np.moveaxis(table, 3, 0), columns, axis=0), SCRATCH_PAGE)

    def close(self, layer: int, contents: Contents, visible: Visibility) -> Visibility:
        """Stores the codes, and puts the twins in the last entries of `contents`, which must be empty."""
        pool = self._batch.pool
        assert pool.bits is not None
        entries = self._exact_entries[layer]
        twins = np.s_[:, :, -entries.shape[2] :]
        keys, values = (states.take_along_dim(entries[..., None], dim=2) for states in (contents.keys, contents.values))
        by_group = (self.count, GROUP)
        has_twin = (self._positions[layer] >= 0).unflatten(2, by_group)
        key_codes, key_scales = quantise_keys(keys.unflatten(2, by_group), has_twin, pool.bits)
        value_codes, value_scales = quantise_values(values, pool.bits)
        contents.keys[twins] = dequantise_keys(key_codes, key_scales[:, :, :, None], pool.bits).flatten(2, 3)
        contents.values[twins] = dequantise_values(value_codes, value_scales, pool.bits)

        slots = self._slots[layer].flatten()
        for name, new in ((KEYS, key_codes.flatten(2, 3)), (VALUES, value_codes), (VALUE_SCALES, value_scales)):
            pool.slots.states[name][layer].flatten(0, 1).index_copy_(0, slots, new.flatten(0, 2))
        pages = self._scale_pages[layer].flatten()
        pool.scales.states[KEY_SCALES][layer].flatten(0, 1).index_copy_(0, pages, key_scales.flatten(0, 2))
        by_slot = pages.int()[:, None].expand(-1, GROUP).flatten()
        pool.slots.metadata[KEY_SCALE_PAGES][layer].view(-1).index_copy_(0, slots, by_slot)

        positions = visible.positions.clone()
        by_age = torch.full_like(positions, NEVER) if visible.expiry is None else visible.expiry
        closed_at = positions - positions % GROUP + GROUP
        expiry = torch.where(positions >= self._first_open, torch.minimum(by_age, closed_at), by_age)
        expiry[twins] = by_age.gather(2, entries)
        positions[twins] = self._positions[layer]
        return replace(visible, positions=positions, expiry=expiry, causal_past=None)

    def credit_exact_entries(self, layer: int, drawn: Tensor) -> None:
        """Adds the attention [..., rows, heads, entries] that each twin drew to that of its token's exact entry."""
        entries = self._exact_entries[layer]
        of_twins = drawn[..., -entries.shape[2] :].clone()
        drawn.scatter_add_(-1, entries.expand_as(of_twins), of_twins)
