"""The queries and hidden states of a stream's last tokens, which wait for a method to score with them."""

import copy
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

import torch
from torch import Tensor

from harness.cache.constants import QUERIES, UNSCORED_SINKS
from harness.cache.layers import LayerSpec
from harness.cache.schedule import Point

# The queries' count, their sum and the sum of their outer products.
_Sums = tuple[int, Tensor, Tensor]


@dataclass(frozen=True)
class LoggedPart:
    """One conversation's tokens from one pass. The rows of a decode step share their tensors."""

    stop: int  # the position after its last token
    rows: slice
    by_layer: dict[int, Tensor]  # it is filled as the pass runs


class TokenLog:
    """No tensor is changed in place, so forks share them."""

    def __init__(self) -> None:
        self._parts: dict[str, tuple[LoggedPart, ...]] = {}  # by kind
        self._sums: dict[int, _Sums] = {}  # by layer

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._parts = dict(self._parts)
        forked._sums = dict(self._sums)
        return forked

    def drop_before(self, firsts: Mapping[str, int]) -> None:
        """Keeps only these kinds, and of each the parts that reach its first position."""
        self._parts = {kind: _reaching(self._parts.get(kind, ()), first) for kind, first in firsts.items()}

    def add(self, kind: str, part: LoggedPart) -> None:
        self._parts[kind] += (part,)

    def last(self, kind: str, layer: int, count: int) -> Tensor:
        """Up to so many of the last tokens, as [tokens, ...]."""
        return torch.cat([part.by_layer[layer][part.rows] for part in self._parts[kind]])[-count:]

    def queries(self, layer: int, count: int) -> Tensor:
        """Up to so many of the last queries, as [heads, group, queries, dim] in float32."""
        return self.last(QUERIES, layer, count).permute(1, 2, 0, 3).float()

    def add_to_moments(self, layer: int, spec: LayerSpec, queries: Tensor, start: int) -> None:
        """Takes a prompt's rotated queries [tokens, heads, group, dim] from position `start` on."""
        sums = _sums_of(spec, queries, start)
        if sums is not None:
            count, total, products = self._sums.get(layer, (0, 0, 0))
            self._sums[layer] = (count + sums[0], total + sums[1], products + sums[2])

    def moments(self, layer: int, spec: LayerSpec, point: Point) -> tuple[Tensor, Tensor] | None:
        """The mean and covariance of the unrotated queries of the prompt or the interval that ends here."""
        sums = self._sums.get(layer)
        if point.is_in_answer:
            sums = _sums_of(spec, self.last(QUERIES, layer, point.length - point.since), point.since)
        if sums is None:
            return None
        count, total, products = sums
        mean = total / count
        return mean, products / count - mean[..., None] * mean[..., None, :]


def _reaching(parts: tuple[LoggedPart, ...], position: int) -> tuple[LoggedPart, ...]:
    return parts[bisect_right(parts, position, key=attrgetter("stop")) :]


def _sums_of(spec: LayerSpec, queries: Tensor, start: int) -> _Sums | None:
    skipped = max(0, UNSCORED_SINKS - start)
    if skipped >= len(queries):
        return None
    by_head = spec.unrotate(queries[skipped:].permute(1, 2, 0, 3), start + len(queries))
    return by_head.shape[2], by_head.sum(dim=2), by_head.mT @ by_head
