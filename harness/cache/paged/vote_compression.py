"""Compresses prompts by the votes that SnapKV summed while it read them, for all rows and layers at once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from harness.cache.paged.allocator import stack_tables
from harness.cache.paged.batch import by_row
from harness.cache.paged.eviction import NEVER
from harness.cache.paged.group_closing import recount_codes
from harness.cache.paged.page_tables import GroupCache, PagedCache, take_slots
from harness.cache.paged.pool import POSITIONS
from harness.cache.strategies.base import TOTAL_ATTENTION
from harness.cache.strategies.snapkv import SnapKV
from harness.devices import Integers, upload


def compress_by_votes(caches: Iterable[PagedCache]) -> None:
    by_kind = defaultdict(list)
    for cache in caches:
        strategy = cache.retention.compressor
        assert isinstance(strategy, SnapKV)
        by_kind[cache.kind, strategy.observed, strategy.pooling].append(cache)
    for (_, window, pooling), alike in by_kind.items():
        for groups in zip(*(cache.groups for cache in alike), strict=True):
            held = by_row([group.held for group in groups])
            kept = np.minimum(held, by_row([group.budgets for group in groups]))
            slots = _best_slots(groups, held, kept, window, pooling)
            take_slots(groups, groups, slots, kept, {TOTAL_ATTENTION: 0})  # each prompt has a vote of its own
            if groups[0].pool.bits:
                recount_codes(groups, [cache.open_from for cache in alike])
        for cache in alike:
            cache.note_compression()


def _best_slots(groups: Sequence[GroupCache], held: Integers, kept: Integers, window: int, pooling: int) -> Tensor:
    """Picks the slots [layers, rows, heads, most kept] of the window and the tokens with most votes, oldest first."""
    table = stack_tables([group.slots for group in groups])
    metadata = groups[0].pool.slots.read_metadata([POSITIONS, TOTAL_ATTENTION], table)
    positions = metadata[POSITIONS]
    width = positions.shape[-1]
    by_age = positions.masked_fill(positions < 0, NEVER).argsort(dim=-1)
    held_counts, kept_counts = upload(np.stack([held, kept])[..., None], positions.device)
    ranks = torch.arange(width, device=positions.device)
    is_late = ranks >= held_counts - window
    votes = metadata[TOTAL_ATTENTION].gather(-1, by_age).masked_fill_(is_late, -math.inf)
    pooled = max_pool1d(votes.flatten(0, -2), pooling, stride=1, padding=pooling // 2).view_as(votes)
    pooled.masked_fill_(is_late, math.inf).masked_fill_(ranks >= held_counts, -math.inf)
    most = int(kept.max())
    best = pooled.argsort(dim=-1, descending=True, stable=True)[..., :most]
    best = best.masked_fill(ranks[:most] >= kept_counts, width - 1)
    return by_age.gather(-1, best.sort(dim=-1).values)
