"""The back end of `cache=recompute`, which encodes a window afresh on the packed or the stock back end."""

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from harness.cache import Retention
from harness.cache.kv_cache import Cache
from harness.engine.backends.base import Backend, Feed

# Its tokens, how many of their logits are wanted, and its `Feed.text_length`.
_Window = tuple[Sequence[int], int, int]


class RecomputedCache(Cache):
    """Keeps nothing between steps. Its size is that of the keys and values that a step makes."""

    def __init__(self, retention: Retention) -> None:
        super().__init__(retention)
        self._token_bytes = 0.0
        self._scratch_bytes = 0  # that the last step's keys and values occupied

    def take_size_of(self, scratch: Cache) -> None:
        self.state_bytes = scratch.state_bytes
        self._token_bytes = (scratch.bytes_at(scratch.length) - scratch.state_bytes) / scratch.length
        self._scratch_bytes = scratch.allocated_bytes

    @property
    def allocated_bytes(self) -> int:
        return self._scratch_bytes or super().allocated_bytes

    def bytes_at(self, length: int) -> int:
        return self.state_bytes + round(self._token_bytes * min(length, self.retention.budget))


class RecomputeBackend(Backend):
    def __init__(self, inner: Backend) -> None:
        self._inner = inner
        self.name = inner.name
        self.kernel = inner.kernel

    @property
    def parts(self) -> Sequence[Backend]:
        return (self._inner,)

    def refusal(self, retention: Retention) -> str | None:
        return None

    def new_cache(self, retention: Retention) -> RecomputedCache:
        return RecomputedCache(retention)

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        logits: list[list[Tensor]] = [[] for _ in feeds]
        for windows in itertools.zip_longest(*map(_windows, feeds)):
            rows = [row for row, window in enumerate(windows) if window is not None]
            encoded = self._encode([windows[row] for row in rows], [feeds[row].cache for row in rows])
            for row, window_logits in zip(rows, encoded, strict=True):
                logits[row].append(window_logits)
        for feed in feeds:
            feed.cache.length = feed.stop
        return [parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)]) for parts in logits]

    def _encode(self, windows: Sequence[_Window], caches: Sequence[Cache]) -> list[Tensor]:
        """Encodes a window of each cache in one batch, on scratch caches that are freed when it returns."""
        feeds = [Feed(self._inner.new_cache(Retention()), ids, len(ids), count, end) for ids, count, end in windows]
        logits = self._inner.forward(feeds)
        for cache, feed in zip(caches, feeds, strict=True):
            cast(RecomputedCache, cache).take_size_of(feed.cache)
        return logits


def _windows(feed: Feed) -> Iterator[_Window]:
    """Yields the window of each pass that a feed needs."""
    budget = feed.cache.retention.budget
    first_stop = feed.stop - feed.num_logits + 1
    # Windows that begin at the stream's start are prefixes of one another, so one pass gives them all.
    unslid = min(feed.stop, budget)
    if first_stop <= unslid:
        yield feed.stream[:unslid], unslid - first_stop + 1, min(feed.text_length, budget)
    for stop in range(max(first_stop, budget + 1), feed.stop + 1):
        yield feed.stream[stop - budget : stop], 1, budget
