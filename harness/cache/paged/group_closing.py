"""Closes the open group of quantised caches: its tokens that are still held get their codes, in all layers at once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import GROUP
from harness.cache.paged.allocator import EMPTY_PAGE, make_writable, stack_tables
from harness.cache.paged.batch import by_row
from harness.cache.paged.page_tables import GroupCache, PagedCache
from harness.cache.paged.pool import (
    KEY_SCALE_PAGES,
    KEY_SCALES,
    KEYS,
    POSITIONS,
    SCRATCH_SLOT,
    VALUE_SCALES,
    VALUES,
    KVPool,
    pages_for,
    quantise_keys,
    quantise_values,
    slots_in_pool,
)
from harness.devices import Integers, upload


def close_groups(caches: Iterable[PagedCache]) -> None:
    """Closes the quantised groups that are due. That waits until the next token comes, and takes all rows at once."""
    by_kind = defaultdict(list)
    for cache in caches:
        if cache.has_group_to_close:
            by_kind[cache.kind].append(cache)
    for alike in by_kind.values():
        for groups in zip(*(cache.groups for cache in alike), strict=True):
            _close(groups, np.array([cache.length for cache in alike]))
        for cache in alike:
            cache.open_from = cache.length


def recount_codes(group: GroupCache, open_from: int) -> None:
    """Frees the scales that a compression has left without a token, and counts the codes that are left.

    Only the device knows which tokens stayed, so this waits for it once.
    """
    metadata = group.pool.slots.read_metadata([POSITIONS, KEY_SCALE_PAGES], group.slots.ids)
    positions, in_use = torch.stack([metadata[POSITIONS], metadata[KEY_SCALE_PAGES]]).cpu().numpy()
    _free_unused_scales(group, in_use)
    _count_bytes(group, int(((positions >= 0) & (positions < open_from)).sum()))


def _close(groups: Sequence[GroupCache], lengths: Integers) -> None:
    """Quantises the open groups. Each conversation's open group is the last `GROUP` of its `lengths` [rows] tokens."""
    pool = groups[0].pool
    assert pool.bits is not None
    held = by_row([group.held for group in groups])  # [layers, rows, heads]
    # Where nothing was evicted, the group is the last page.
    is_whole = bool((held == lengths[:, None]).all())
    first = pages_for(held) - 1 if is_whole else np.zeros_like(held)
    table = make_writable([group.slots for group in groups], first, pages_for(held))
    if is_whole:
        table = np.take_along_axis(table, first[..., None], axis=3)
    columns = np.broadcast_to(np.array([[group.scales.ids.shape[2]] for group in groups]), held.shape)
    scale_table = make_writable([group.scales for group in groups], columns, columns + 1)
    scale_pages = upload(np.take_along_axis(scale_table, columns[..., None], axis=3), pool.device)

    slots, is_held = _slots_of_group(pool, table, lengths - GROUP)
    open_pages = upload(stack_tables([group.open_group for group in groups]), pool.device).flatten(1)
    keys, values = (_read_pages(pool.exact.states[name], open_pages) for name in (KEYS, VALUES))
    key_codes, key_scales = quantise_keys(keys, is_held.flatten(1, 2), pool.bits)
    value_codes, value_scales = quantise_values(values, pool.bits)
    for name, new in ((KEYS, key_codes), (VALUES, value_codes), (VALUE_SCALES, value_scales)):
        _write_slots(pool.slots.states[name], slots.flatten(1), new.flatten(1, 2))
    _write_slots(pool.scales.states[KEY_SCALES], scale_pages.flatten(1).long(), key_scales)
    pool.slots.write_metadata(slots.flatten(1), {KEY_SCALE_PAGES: scale_pages.expand_as(slots).flatten(1)})

    if not is_whole:
        # Only the device knows which groups still have a token, so this waits for it.
        in_use = pool.slots.read_metadata([KEY_SCALE_PAGES], table)[KEY_SCALE_PAGES].cpu().numpy()
        for row, group in enumerate(groups):
            _free_unused_scales(group, in_use[:, row])
    for group in groups:
        _count_bytes(group, int(group.held.sum()))


def _slots_of_group(pool: KVPool, table: Integers, group_starts: Integers) -> tuple[Tensor, Tensor]:
    """Each token's slot in the pool, and whether it still has one, as [layers, rows, heads, GROUP]."""
    positions = pool.slots.read_metadata([POSITIONS], table)[POSITIONS]
    offsets = positions - upload(group_starts[:, None, None], pool.device)
    # One more place takes the writes of the slots that hold older tokens.
    places = torch.where(offsets >= 0, offsets, GROUP)
    numbers = torch.arange(positions.shape[3], device=pool.device).expand_as(places)
    found = places.new_full((*places.shape[:3], GROUP + 1), -1).scatter_(3, places, numbers)[..., :GROUP]
    is_held = found >= 0
    slots = slots_in_pool(upload(table, pool.device), found.clamp(min=0))
    return torch.where(is_held, slots, SCRATCH_SLOT), is_held


def _read_pages(by_layer: Sequence[Tensor], pages: Tensor) -> Tensor:
    return torch.stack(
        [tensor.index_select(0, layer_pages) for tensor, layer_pages in zip(by_layer, pages, strict=True)]
    )


def _write_slots(by_layer: Sequence[Tensor], slots: Tensor, contents: Tensor) -> None:
    for tensor, layer_slots, content in zip(by_layer, slots, contents, strict=True):
        tensor.flatten(0, 1).index_copy_(0, layer_slots, content)


def _free_unused_scales(group: GroupCache, in_use: Integers) -> None:
    """Frees the scales of groups that were evicted whole. `in_use` [layers, heads, slots] are the pages of scales."""
    offsets = group.pool.scales.layer_offsets(3)
    ids = group.scales.ids
    group.scales.keep((ids != EMPTY_PAGE) & np.isin(ids + offsets, in_use + offsets, kind="table"))


def _count_bytes(group: GroupCache, closed_tokens: int) -> None:
    scale_bytes = np.count_nonzero(group.scales.ids) * group.pool.scales.page_bytes
    group.closed_bytes = int(closed_tokens * group.pool.stored_slot_bytes + scale_bytes)
