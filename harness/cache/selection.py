"""Which of a layer's rows each head holds, and so what each query of a piece attends to."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from harness.cache.ring import Ring
from harness.cache.rows import pick
from harness.cache.scored import Scored, SnapKV
from harness.cache.strategies import UNBOUNDED
from harness.errors import InputError
from harness.outside import is_outside


@dataclass(frozen=True)
class Piece:
    """Tokens between which no group closes and no prompt ends."""

    start: int
    stop: int
    follows_prompt: bool
    voters_from: int  # the queries from here on observe the prompt


@dataclass(frozen=True)
class Contents:
    """All of a layer's rows, held or not, with those of the piece last."""

    positions: Tensor  # [heads, rows]
    keys: Tensor  # [heads, rows, dim]
    values: Tensor


@dataclass(frozen=True)
class Held:
    """What a strategy scores: each key-value head's tokens, oldest first. Its tensors must not be changed in place."""

    layer: int
    position: int  # of the token that needs room
    positions: Tensor  # [heads, tokens], in the stream
    total_attention: Tensor  # [heads, tokens], from all queries so far; the mean of the query heads that share a head
    last_attention: Tensor  # [heads, tokens], from the last query
    _contents: Contents
    _rows: Tensor

    @property
    def keys(self) -> Tensor:
        """[heads, tokens, dim], rotated to their positions."""
        return pick(self._contents.keys, self._rows)

    @property
    def values(self) -> Tensor:
        return pick(self._contents.values, self._rows)


class Selection(ABC):
    """No tensor is changed in place, so a shallow copy is a fork."""

    def __init__(self, ring: Ring, like: Tensor) -> None:
        self.ring = ring
        self.rows = like.new_empty(len(like), 0, dtype=torch.long)  # [heads, held], rising

    @property
    def held(self) -> int:
        return self.rows.shape[1]

    @abstractmethod
    def weigh(self, piece: Piece, scores: Tensor, contents: Contents) -> Tensor:
        """Takes in the piece's tokens, and turns their `scores` [heads, group, tokens, rows] into attention weights."""

    def compress(self) -> None:  # noqa: B027
        """A turn's prompt has been read."""

    def _admit(self, first_row: int, count: int) -> None:
        new = torch.arange(first_row, first_row + count, device=self.rows.device)
        self.rows = torch.cat([self.rows, new.expand(len(self.rows), -1)], dim=1)

    def _weigh_held(self, start: int, scores: Tensor, positions: Tensor) -> Tensor:
        """For queries from `start` on, between which nothing is evicted."""
        queries = torch.arange(start, start + scores.shape[2], device=scores.device)[:, None]
        held = torch.zeros_like(positions, dtype=torch.bool).scatter_(1, self.rows, True)
        places = positions[:, None]  # [heads, 1, rows]
        visible = held[:, None] & (places <= queries) & (places > queries - self.ring.window)
        return scores.masked_fill(~visible[:, None], -math.inf).softmax(dim=-1)


class ByPosition(Selection):
    """The full, window and sink caches, where they are quantised."""

    def weigh(self, piece: Piece, scores: Tensor, contents: Contents) -> Tensor:
        ring, count = self.ring, piece.stop - piece.start
        self._admit(scores.shape[-1] - count, count)
        if self.held > ring.capacity:
            self.rows = torch.cat([self.rows[:, : ring.sinks], self.rows[:, -ring.recent :]], dim=1)
        visible = ring.visible(torch.arange(piece.start, piece.stop, device=scores.device), contents.positions[0])
        return scores.masked_fill(~visible, -math.inf).softmax(dim=-1)


class ByScore(Selection):
    def __init__(self, ring: Ring, like: Tensor, strategy: Scored, layer: int) -> None:
        super().__init__(ring, like)
        self._strategy, self._layer = strategy, layer
        self._is_outside = is_outside(strategy.target())  # ours are spared a check that makes a GPU wait
        self._total = self._last = self.rows.float()

    def weigh(self, piece: Piece, scores: Tensor, contents: Contents) -> Tensor:
        count = piece.stop - piece.start
        first_row, unhindered = scores.shape[-1] - count, min(count, self.ring.capacity - self.held)
        weights = torch.zeros_like(scores)
        if unhindered:
            self._admit(first_row, unhindered)
            weights[:, :, :unhindered] = self._weigh_held(piece.start, scores[:, :, :unhindered], contents.positions)
            drawn = weights[:, :, :unhindered].mean(dim=1)
            self._total = _padded(self._total, unhindered) + drawn.sum(dim=1).gather(1, self.rows)
            self._last = drawn[:, -1].gather(1, self.rows)
        # Each eviction depends on the query before it, so the rest go one by one.
        for index in range(unhindered, count):
            self._evict(piece.start + index, contents)
            self._admit(first_row + index, 1)
            rows = self.rows[:, None].expand(-1, scores.shape[1], -1)
            own = scores[:, :, index].gather(2, rows).softmax(dim=-1)
            weights[:, :, index].scatter_(2, rows, own)
            self._last = own.mean(dim=1)
            self._total = _padded(self._total, 1) + self._last
        return weights

    def _evict(self, position: int, contents: Contents) -> None:
        positions = contents.positions.gather(1, self.rows)
        scores = self._strategy.score(
            Held(self._layer, position, positions, self._total, self._last, contents, self.rows)
        )
        if not isinstance(scores, Tensor) or scores.shape not in (positions.shape, positions.shape[1:]):
            given = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise InputError(
                f"{self._strategy.target()}.score gave {given}. It must give a tensor of "
                f"[heads, tokens] or [tokens], here {list(positions.shape)}."
            )
        if self._is_outside and scores.isnan().any():
            raise InputError(
                f"{self._strategy.target()}.score gave NaN, in layer {self._layer} at position {position}."
            )
        lowest = scores.to(positions.device).argmin(dim=-1, keepdim=True).expand(len(positions), 1)
        if self.ring.window < UNBOUNDED:  # a token that has left the layer's own window goes first
            lowest = lowest.masked_fill(positions[:, :1] <= position - self.ring.window, 0)
        places = torch.arange(self.held - 1, device=positions.device)
        kept = places + (places >= lowest)
        self.rows, self._total = self.rows.gather(1, kept), self._total.gather(1, kept)


class ByVote(Selection):
    def __init__(self, ring: Ring, like: Tensor, strategy: SnapKV) -> None:
        super().__init__(ring, like)
        self._strategy = strategy
        self._votes = self.rows.float()

    def weigh(self, piece: Piece, scores: Tensor, contents: Contents) -> Tensor:
        count = piece.stop - piece.start
        self._admit(scores.shape[-1] - count, count)
        weights = self._weigh_held(piece.start, scores, contents.positions)
        self._votes = _padded(self._votes, count)
        if piece.voters_from < piece.stop:
            voting = weights[:, :, max(0, piece.voters_from - piece.start) :]
            self._votes = self._votes + voting.sum(dim=(1, 2)).gather(1, self.rows)
        self.rows, self._votes = self.rows[:, -self.ring.capacity :], self._votes[:, -self.ring.capacity :]
        return weights

    def compress(self) -> None:
        budget, observed, pooling = self._strategy.budget, self._strategy.observed, self._strategy.pooling
        if self.held > budget:
            pooled = max_pool1d(self._votes[:, :-observed], pooling, stride=1, padding=pooling // 2)
            best = pooled.argsort(dim=1, descending=True, stable=True)[:, : budget - observed].sort(dim=1).values
            self.rows = torch.cat([self.rows.gather(1, best), self.rows[:, -observed:]], dim=1)
        self._votes = torch.zeros_like(self.rows, dtype=torch.float32)


def _padded(statistic: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(statistic, (0, count))
