"""A short record of which tokens a cache holds, for the report."""

import itertools
from operator import itemgetter

from harness.cache.kv_cache import Cache
from harness.records import FIRST_SHOWN

_BINS = 120


def kept_ranges(cache: Cache) -> tuple[tuple[int, int, float], ...]:
    """Gives ranges of tokens as (start, stop, the share of heads that hold them).

    The first tokens, where sinks are, get a range each, and equal neighbours are joined.
    """
    if not cache.evicted:
        return ()
    shares = cache.held_shares()
    length = cache.length
    edges = sorted({*range(min(FIRST_SHOWN, length) + 1), *(length * step // _BINS for step in range(_BINS + 1))})
    bins = [(start, stop, round(float(shares[start:stop].mean()), 3)) for start, stop in itertools.pairwise(edges)]
    joined = (list(group) for _, group in itertools.groupby(bins, key=itemgetter(2)))
    return tuple((group[0][0], group[-1][1], group[0][2]) for group in joined)
