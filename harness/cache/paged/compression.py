"""SnapKV's compression at the end of a prompt, for all layers at once. The pages that it empties are freed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from harness.cache.paged.allocator import SCRATCH_PAGE, PagePool, PageTable, make_writable, stack_tables
from harness.cache.paged.batch import by_row
from harness.cache.paged.eviction import NEVER
from harness.cache.paged.page_tables import GroupCache
from harness.cache.paged.pool import PAGE, POSITIONS, pages_for, slots_in_pool
from harness.cache.strategies.base import TOTAL_ATTENTION
from harness.cache.strategies.snapkv import SnapKV
from harness.device.transfer import Integers, upload


def compress(groups: Sequence[GroupCache], strategy: SnapKV) -> None:
    """Moves the tokens that each head keeps into new pages, oldest first."""
    pool = groups[0].pool.slots
    held = by_row([group.held for group in groups])  # [layers, rows, heads]
    kept = np.minimum(held, by_row([group.budgets for group in groups]))
    old_table = stack_tables([group.slots for group in groups])
    metadata = pool.read_metadata([POSITIONS, TOTAL_ATTENTION], old_table)
    chosen = _choose(metadata[POSITIONS], metadata[TOTAL_ATTENTION], held, kept, strategy)

    tables = [PageTable(pool, held.shape[2]) for _ in groups]
    new_table = make_writable(tables, np.zeros_like(kept), pages_for(kept))
    slots = np.arange(kept.max())
    targets = new_table[..., slots // PAGE].astype(np.int64) * PAGE + slots % PAGE
    targets = np.where(slots < kept[..., None], targets, SCRATCH_PAGE * PAGE)
    sources = slots_in_pool(upload(old_table, pool.device), chosen)
    _move(pool, sources.flatten(1), upload(targets, pool.device).flatten(1))
    for row, (group, table) in enumerate(zip(groups, tables, strict=True)):
        group.slots = table
        group.written = kept[:, row]


def _choose(positions: Tensor, votes: Tensor, held: Integers, kept: Integers, strategy: SnapKV) -> Tensor:
    """Picks the slots [layers, rows, heads, most kept] of the observation window, and of the tokens with most votes."""
    width = positions.shape[-1]
    by_age = positions.masked_fill(positions < 0, NEVER).argsort(dim=-1)
    held_counts, kept_counts = upload(np.stack([held, kept])[..., None], positions.device)
    ranks = torch.arange(width, device=positions.device)
    is_late = ranks >= held_counts - strategy.observed
    votes = votes.gather(-1, by_age).masked_fill_(is_late, -math.inf)
    pooled = max_pool1d(votes.flatten(0, -2), strategy.pooling, stride=1, padding=strategy.pooling // 2).view_as(votes)
    pooled.masked_fill_(is_late, math.inf).masked_fill_(ranks >= held_counts, -math.inf)
    most = int(kept.max())
    best = pooled.argsort(dim=-1, descending=True, stable=True)[..., :most]
    best = best.masked_fill(ranks[:most] >= kept_counts, width - 1)
    return by_age.gather(-1, best.sort(dim=-1).values)


def _move(pool: PagePool, sources: Tensor, targets: Tensor) -> None:
    """Copies slots [layers, count]. The votes stay behind, since each prompt has a vote of its own."""
    for tensors in pool.states.values():
        for tensor, source, target in zip(tensors, sources, targets, strict=True):
            slots = tensor.flatten(0, 1)
            slots.index_copy_(0, target, slots.index_select(0, source))
    moved = {name: tensor.flatten(1).gather(1, sources) for name, tensor in pool.metadata.items()}
    pool.write_metadata(targets, {**moved, TOTAL_ATTENTION: 0})
