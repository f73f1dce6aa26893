"""`runner.batch_size=max`: the most rows whose caches fit a given memory, by their measured peaks."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from harness.engine.backends.base import Feed
from harness.engine.jobs import ForcedGeneration
from harness.providers.local.memory import Row
from harness.records import Measures

# If so many rows peak alike, the cache's size is taken not to depend on its tokens. Each trial checks that.
_ALIKE_ROWS = 4
# The rows that read their prompts in one step. If hundreds did, that step would need more memory than their caches.
WAVE = 32


class RowInWaves(ForcedGeneration):
    """Reads all of its prompt but the last token with its wave, and then waits, so that all rows decode together."""

    def join(self, batch: list["RowInWaves"]) -> None:
        self._ahead = batch[-WAVE] if len(batch) >= WAVE else None
        self._batch = batch
        batch.append(self)

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        awaited = self._ahead if self.is_reading else self._batch[-1]
        if awaited is not None and awaited.is_reading:
            return []
        (feed,) = super().next_feeds(chunk_size)
        return [replace(feed, stop=min(feed.stop, self.context_tokens - 1), num_logits=0) if self.is_reading else feed]


class RowPeaks:
    """The peak of each row's cache in one trial. Rows are fed only as far as they are needed."""

    def __init__(self, feed: Callable[[range], list[Measures]], are_uneven: bool) -> None:
        """`feed` takes the rows of these numbers through the trial's tokens."""
        self._feed = feed
        self._are_uneven = are_uneven
        (first,) = feed(range(1))
        self.first = _peak(first)
        self.seconds_a_row = first.latency_s or 0.0
        self._peaks = [self.first]

    def most_rows(self, memory: int) -> int:
        peaks = self._peaks
        while sum(peaks) <= memory:
            if len(peaks) >= _ALIKE_ROWS and len(set(peaks)) == 1 and not self._are_uneven:
                return memory // self.first
            likely_to_fit = (memory - sum(peaks)) // max(peaks)
            count = min(len(peaks), likely_to_fit + 1, WAVE)
            peaks += map(_peak, self._feed(range(len(peaks), len(peaks) + count)))
        return bisect_right(list(itertools.accumulate(peaks)), memory)


def default_memory(usable: int, trials: Iterable[tuple[Row, int]]) -> int:
    """The most that the caches may take, if the steps of every trial are to have room beside them.

    Each trial comes with one row's peak. All get the same memory, or their rows would not compare.
    """
    memory = usable
    for row, peak in trials:
        rows = bisect_right(
            range(1, usable // peak + 1), float(usable), key=partial(row.bytes_alone, most_reading=WAVE)
        )
        if rows:
            memory = min(memory, (rows + 1) * peak - 1)
    # Two digits, so that the figure as it is shown gives the same rows when it is typed.
    unit = 10 ** max(0, int(math.log10(max(1, memory))) - 1)
    return int(memory // unit * unit)


def _peak(row: Measures) -> int:
    assert row.cache_bytes, "a cache holds at least the token that it was fed last"
    return row.cache_bytes
