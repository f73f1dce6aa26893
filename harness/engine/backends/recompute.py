"""The back end of `cache=recompute`, built on either of the others."""

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from harness.cache import Retention
from harness.cache.kv_cache import Cache
from harness.engine.backends.base import Backend, Feed


class RecomputedCache(Cache):
    """Keeps nothing between steps. Its size is that of the keys and values that a step makes."""

    def __init__(self, retention: Retention) -> None:
        super().__init__(retention)
        self.token_bytes = 0.0
        self.scratch_bytes = 0  # that the last step's keys and values occupied

    @property
    def allocated_bytes(self) -> int:
        return self.scratch_bytes or super().allocated_bytes

    def bytes_at(self, length: int) -> int:
        return self.state_bytes + round(self.token_bytes * min(length, self.retention.budget))


class RecomputeBackend(Backend):
    def __init__(self, inner: Backend) -> None:
        self._inner = inner
        self.name = inner.name
        self.kernel = inner.kernel

    def refusal(self, retention: Retention) -> str | None:
        return None

    def new_cache(self, retention: Retention) -> RecomputedCache:
        return RecomputedCache(retention)

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """Encodes each row's next window in one batch."""
        logits: list[list[Tensor]] = [[] for _ in feeds]
        for windows in itertools.zip_longest(*map(_windows, feeds)):
            batch = {
                row: Feed(self._inner.new_cache(Retention()), window[0], len(window[0]), window[1])
                for row, window in enumerate(windows)
                if window is not None
            }
            for (row, scratch), rows in zip(batch.items(), self._inner.forward(list(batch.values())), strict=True):
                logits[row].append(rows)
                cache = cast(RecomputedCache, feeds[row].cache)
                cache.state_bytes = scratch.cache.state_bytes
                cache.token_bytes = (scratch.cache.bytes_at(scratch.stop) - cache.state_bytes) / scratch.stop
                cache.scratch_bytes = scratch.cache.allocated_bytes
            del batch, scratch  # their pages serve the next windows
        for feed in feeds:
            feed.cache.length = feed.stop
        return [rows[0] if len(rows) == 1 else torch.cat(rows or [torch.empty(0)]) for rows in logits]


def _windows(feed: Feed) -> Iterator[tuple[Sequence[int], int]]:
    """Gives the tokens of each pass that a feed needs, and how many of their logits are wanted."""
    budget = feed.cache.retention.budget
    first_stop = feed.stop - feed.num_logits + 1
    # Windows that begin at the stream's start are prefixes of one another, so one pass gives them all.
    unslid = min(feed.stop, budget)
    if first_stop <= unslid:
        yield feed.stream[:unslid], unslid - first_stop + 1
    for stop in range(max(first_stop, budget + 1), feed.stop + 1):
        yield feed.stream[stop - budget : stop], 1
