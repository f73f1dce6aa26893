"""Which keys each query of a prefill sees."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.cache.paged.eviction import NEVER
from harness.cache.paged.layers import LayerSpec


@dataclass(frozen=True)
class Visibility:
    """A query sees a key from the key's own position until its expiry."""

    query_positions: Tensor  # [rows, tokens]
    positions: Tensor  # [rows, heads, keys]; -1 where there is none
    expiry: Tensor | None = None  # [rows, heads, keys], the position of the first query that no longer sees it
    # Where every query sees all the keys before its own, and each head had this many before the chunk.
    causal_past: int | None = None
    # Under renumbering, the first `sinks` keys meet the queries as the model rotated them.
    sinks: int = 0
    shown_queries: Tensor | None = None  # [rows, tokens, heads, group, dim]

    def mask(self, tokens: slice = slice(None)) -> Tensor:
        """Tells whether each of those queries sees each key, as [rows, heads, tokens, keys]."""
        queries = self.query_positions[:, None, tokens, None]
        is_visible = self.positions.masked_fill(self.positions < 0, NEVER)[:, :, None] <= queries
        return is_visible if self.expiry is None else is_visible & (queries < self.expiry[:, :, None])


def window_expiry(positions: Tensor, spec: LayerSpec, sinks: int, last_positions: Tensor) -> Tensor:
    """Gives when each key leaves a layer's own sliding window or chunk.

    A sink stays in it if the queries' positions stop in time.
    """
    if spec.is_chunked:
        chunk_ends = positions - positions % spec.window + spec.window
        # Once the queries' positions stop, the last chunk slides along the stream.
        in_last_chunk = torch.where(positions < sinks, NEVER, positions + spec.reach(last_positions))
        return torch.where(chunk_ends <= last_positions, chunk_ends, in_last_chunk)
    expiry = positions + spec.window
    if not sinks:
        return expiry
    return torch.where((positions < sinks) & (expiry > last_positions), NEVER, expiry)
