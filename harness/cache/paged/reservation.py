"""Sizes a device's pools once for a batch, so that no step has to grow them and so outdate its CUDA graphs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from harness.cache.paged.page_tables import GroupCache
from harness.cache.paged.pool import pages_for
from harness.devices import free_bytes

# A plan counts on the longest answers, which may never come. The rest is for a step's own tensors.
_MOST_OF_FREE = 0.7


@contextmanager
def reserved(groups: Sequence[GroupCache], rows: int, tokens: int) -> Iterator[None]:
    """Keeps room for so many caches with such empty groups, each fed so many tokens, or for as many as fit."""
    needs = {
        pool: rows * pages
        for group in groups
        for pool, pages in group.pool.pages_needed(group.held_after(tokens)).items()
    }
    needed_bytes = sum(int(pages.sum()) * pool.page_bytes for pool, pages in needs.items())
    room = _MOST_OF_FREE * min(free_bytes(pool.device) for pool in needs)
    share = min(1, room / max(1, needed_bytes))
    try:
        with torch.inference_mode():
            for pool, pages in needs.items():
                pool.reserve((share * pages).astype(int).tolist())
            for group in groups:
                group.pool.table.reserve(rows, int(pages_for(group.held_after(tokens).max())))
        yield
    finally:
        with torch.inference_mode():
            for pool in needs:
                pool.reserve([0] * pool.layers)
