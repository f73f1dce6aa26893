"""Strategies that choose among the held tokens. They keep each token at its place in the stream."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from harness.cache.strategies.base import LAST_ATTENTION, TOTAL_ATTENTION, Retention, Stored
from harness.schema import Count, Positive
from harness.user_code import is_outside

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import Held, HeldBatch

_SNAPKV_WINDOW = 32


class Scored(Stored):
    """When a token comes to a full cache, each key-value head evicts the token with its lowest score."""

    budget: Positive = 256

    @abstractmethod
    def score(self, held: "Held") -> "Tensor":
        """[heads, tokens], or [tokens] for all heads alike. Of equal scores, the oldest token goes."""

    def retention(self) -> Retention:
        return Retention(self.budget, bits=self.bits, scorer=self)

    def _statistics(self) -> tuple[str, ...]:
        """Those that `score` may read. Every public name is free for a subclass's own keys."""
        return (TOTAL_ATTENTION, LAST_ATTENTION)


class BatchScored(Scored):
    """The same, with one call for all the rows of a step."""

    _reads: ClassVar[tuple[str, ...]] = (TOTAL_ATTENTION, LAST_ATTENTION)

    @abstractmethod
    def score_batch(self, held: "HeldBatch") -> "Tensor":
        """[rows, heads, slots], or [rows, 1, slots] for all heads alike. The score of an empty slot is ignored."""

    def score(self, held: "Held") -> "Tensor":
        return self.score_batch(held.as_batch())[0].squeeze(0)

    def _statistics(self) -> tuple[str, ...]:
        # A user's subclass may read more than the strategy that it extends.
        return super()._statistics() if is_outside(self.target()) else self._reads


class H2O(BatchScored):
    """Keeps the `recent` newest tokens, and the others that have drawn most attention in all (arXiv 2306.14048)."""

    _reads = (TOTAL_ATTENTION,)

    recent: Positive | None = None  # half of the budget

    @model_validator(mode="after")
    def _fits(self) -> Self:
        _require_within("recent", self.recent, self.budget)
        return self

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        recent = self.recent or self.budget // 2
        return held.total_attention.masked_fill(held.positions > held.position - recent, math.inf)


class TOVA(BatchScored):
    """Evicts the token that the last query attended to least, over all of a layer's heads (arXiv 2401.06104)."""

    _reads = (LAST_ATTENTION,)

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        # Heads that always evict alike have each token in the same slot.
        return held.last_attention.mean(dim=1, keepdim=True)


class Random(BatchScored):
    """A control: each head evicts a token at random. The draws depend only on the seed, layer and position."""

    _reads = ()

    seed: Count = 0

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        import numpy as np  # here, so that reading a config does not wait for it

        draws = np.zeros(held.positions.shape, np.float32)
        for row, (layer, position) in enumerate(zip(held.row_layers, held.row_positions, strict=True)):
            heads, tokens = len(held.counts[row]), held.counts[row].max()
            generator = np.random.default_rng([self.seed, layer, position])
            draws[row, :, draws.shape[2] - tokens :] = generator.random((heads, tokens), np.float32)
        return held.by_age(draws)


class SnapKV(Stored):
    """Reads a turn's prompt whole, then keeps its last `window` tokens and what they attend to (arXiv 2404.14469)."""

    budget: Positive = 256
    window: Positive | None = None  # 32, or half of a smaller budget
    pooling: Positive = 7

    @model_validator(mode="after")
    def _fits(self) -> Self:
        _require_within("window", self.window, self.budget)
        if self.pooling % 2 == 0:
            raise ValueError(f"cache.pooling={self.pooling} has no middle token; use an odd number")
        return self

    @property
    def observed(self) -> int:
        return min(self.budget, self.window or max(1, min(_SNAPKV_WINDOW, self.budget // 2)))

    def retention(self) -> Retention:
        return Retention(bits=self.bits, compressor=self)


def _require_within(key: str, tokens: int | None, budget: int) -> None:
    if tokens is not None and tokens > budget:
        raise ValueError(f"cache.{key}={tokens} is above cache.budget={budget}; use {budget} or less")
