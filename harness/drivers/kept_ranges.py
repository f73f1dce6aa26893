"""A short record of which tokens a cache holds, for the report."""

import itertools

from harness.cache.kv_cache import Cache
from harness.records import FIRST_SHOWN

_BINS = 120


def held_ranges(cache: Cache) -> list[tuple[int, int, float]]:
    """The first tokens one by one, where sinks are, and the rest in bins. Equal neighbours are joined."""
    if not cache.evicted:
        return []
    shares, length = cache.held_shares(), cache.length
    edges = sorted({*range(min(FIRST_SHOWN, length) + 1), *(length * step // _BINS for step in range(_BINS + 1))})
    bins = [(start, stop, round(float(shares[start:stop].mean()), 3)) for start, stop in itertools.pairwise(edges)]
    joined = (list(group) for _, group in itertools.groupby(bins, key=lambda one: one[2]))
    return [(group[0][0], group[-1][1], group[0][2]) for group in joined]
