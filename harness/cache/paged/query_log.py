"""What a compressor keeps of a prompt's queries until it has scored the prompt."""

import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from harness.cache.paged.layers import LayerSpec
from harness.cache.strategies.base import UNSCORED_SINKS, Reads


class QueryLog:
    """A prompt's last queries and their moments. No tensor is changed in place, so forks share them."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._parts: dict[int, tuple[Tensor, ...]] = {}  # by layer, each [tokens, heads, group, dim]
        self._sums: dict[int, tuple[int, Tensor, Tensor]] = {}  # the count, the sum, and the sum of outer products

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._parts = dict(self._parts)
        forked._sums = dict(self._sums)
        return forked

    def add(self, layer: int, spec: LayerSpec, queries: Tensor, start: int) -> None:
        """Takes the rotated queries [tokens, heads, group, dim] from position `start` on."""
        most = self._reads.queries
        if most:
            parts = (*self._parts.get(layer, ()), queries[-most:].clone())
            while sum(map(len, parts[1:])) >= most:
                parts = parts[1:]
            self._parts[layer] = parts
        skipped = max(0, UNSCORED_SINKS - start)
        if self._reads.query_moments and skipped < len(queries):
            by_head = unrotated(spec, queries[skipped:].permute(1, 2, 0, 3), start + len(queries))
            count, total, products = self._sums.get(layer, (0, 0, 0))
            self._sums[layer] = (count + by_head.shape[2], total + by_head.sum(dim=2), products + by_head.mT @ by_head)

    def queries(self, layer: int, count: int) -> Tensor:
        """Gives up to so many of the last queries, as [heads, group, queries, dim] in float32."""
        return torch.cat(self._parts[layer])[-count:].permute(1, 2, 0, 3).float()

    def moments(self, layer: int) -> tuple[Tensor, Tensor] | None:
        if layer not in self._sums:
            return None
        count, total, products = self._sums[layer]
        mean = total / count
        return mean, products / count - mean[..., None] * mean[..., None, :]


def unrotated(spec: LayerSpec, queries: Tensor, stop: int) -> Tensor:
    """Turns queries [..., tokens, dim], whose positions end before `stop`, back to position 0."""
    shift = spec.require_rotary().shift(-np.arange(stop - queries.shape[-2], stop), queries.device)
    return shift.apply_(queries.to(torch.float32, memory_format=torch.contiguous_format, copy=True))
