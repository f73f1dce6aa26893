"""What the engine knows of one conversation's KV cache, however it is stored."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.cache.constants import UNBOUNDED
from harness.cache.retention import Retention
from harness.records import FIRST_SHOWN, PromptSpan

_BINS = 120


@dataclass(frozen=True)
class Compression:
    """What a compression left, and what it took."""

    length: int  # of the stream
    is_in_answer: bool
    size_bytes: int
    removed_share: float
    seconds: Callable[[], float]  # it may wait for the device


@dataclass(frozen=True)
class Switch:
    """Where a cache stands to the length past which LongRoPE rotates all of a text by other frequencies."""

    length: int
    is_long: bool  # the side that its keys are from
    other_side: Callable[[], "Cache"]  # makes an empty cache like it


class Cache(ABC):
    takes_chunks = True  # whether a prompt may be fed in several chunks
    state_bytes = 0  # the part of its size that is the state of recurrent layers, which does not grow
    switch: Switch | None = None
    # Where it is asked to, it keeps a fork of itself from just after its prompt's compression.
    keeps_compressed = False
    as_compressed: "Cache | None" = None

    def __init__(self, retention: Retention) -> None:
        self.retention = retention
        self.length = 0  # tokens of the stream that have been fed
        # Tokens from here on may turn out to begin a stop string, and be taken back.
        self.rewindable_from = UNBOUNDED
        self.prompts: Sequence[PromptSpan] = ()  # of each turn so far
        self.compressions: list[Compression] = []  # in this turn. Its forks, such as beams, add theirs too
        self.has_flat_pyramid = False  # a compression that should make a pyramid gave all layers the same budget

    @property
    def tokens(self) -> int:
        """The most that a head has held in this turn."""
        return min(self.length, self.retention.budget)

    @property
    def evicted(self) -> int:
        """The number of tokens that the full cache would hold and this one does not."""
        return self.length - self.tokens

    @property
    def removed_share(self) -> float:
        """The share of the full cache's tokens that it lacks, over all layers and heads."""
        return self.evicted / max(1, self.length)

    @property
    def exact_until(self) -> int:
        """The length at which it first compresses. A prefill that it shares must end by then."""
        if self.retention.compressor is None or not self.prompts:
            return UNBOUNDED
        return self.prompts[0].compressed_at(self.retention.schedule)

    @property
    def peak_bytes(self) -> int:
        """The largest size of its keys and values in this turn."""
        return self.bytes_at(self.length)

    @property
    def allocated_bytes(self) -> int:
        """What it occupies now, with padding and bookkeeping."""
        return self.bytes_at(self.length)

    def held_shares(self) -> NDArray[np.float64]:
        """Each token's share of the heads that hold it, in the layers that look furthest back."""
        return (np.arange(self.length) >= self.evicted).astype(np.float64)

    @abstractmethod
    def bytes_at(self, length: int) -> int:
        """Its size once `length` tokens were fed, for a length that the last step reached."""

    def open_turn(self, context_tokens: int) -> None:
        """Tells the cache that an answer will follow this many tokens of the stream."""
        self.rewindable_from = UNBOUNDED
        self.compressions = []

    def rewind(self, length: int) -> None:
        """Forgets the tokens from `length` on. Whatever it forgets beyond those is fed again."""
        self.length = min(self.length, length)

    def can_grow(self, length: int, longer: int) -> bool:
        """Tells whether the keys of a text of `length` tokens are still right once the text is `longer`."""
        return self.switch is None or not length <= self.switch.length < longer

    def go_to_side(self, is_long: bool) -> None:
        """Empties it if its keys are from the other side of the switch. What it knows of the turn stays."""
        if self.switch is not None and self.switch.is_long != is_long:
            of_turn = {name: getattr(self, name) for name in ("prompts", "rewindable_from", "compressions")}
            vars(self).update(vars(self.switch.other_side()) | of_turn)

    def copy_from(self, other: Self) -> None:
        """Takes a copy of what `other` holds, as if this cache had been fed the same tokens."""
        if other.switch is not None:
            self.go_to_side(other.switch.is_long)
        self.length = other.length

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.copy_from(self)
        return forked

    @classmethod  # noqa: B027
    def unshare(cls, caches: Sequence[Self], coming_tokens: int) -> None:
        """Copies forks into memory of their own, for what they hold and for so many more tokens."""


def kept_ranges(cache: Cache) -> tuple[tuple[int, int, float], ...]:
    """Records for the report which tokens a cache holds, as (start, stop, the share of heads that hold them).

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
