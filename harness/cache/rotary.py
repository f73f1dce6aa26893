"""Moves queries and keys that a model has already rotated to a later position."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Shift = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Rotary:
    """One layer's rotary embedding: each channel turns in a plane with its partner."""

    frequency: Tensor  # [dim] float64, radians per position; negative for a pair's first channel, 0 if unrotated
    partner: Tensor  # [dim]

    @classmethod
    def build(cls, frequencies: Tensor, dim: int, interleaved: bool = False, offset: int = 0) -> Self:
        """Pairs are neighbours if `interleaved`, else half the rotated channels apart. They start at `offset`."""
        pairs = torch.arange(len(frequencies))
        first = offset + (2 * pairs if interleaved else pairs)
        second = first + (1 if interleaved else len(frequencies))
        frequency, partner = torch.zeros(dim, dtype=torch.float64), torch.arange(dim)
        frequency[second] = frequencies.cpu().double()
        frequency[first] = -frequency[second]
        partner[first], partner[second] = second, first
        return cls(frequency, partner)

    @cached_property
    def partners(self) -> NDArray[np.int64]:
        return self.partner.numpy()

    def shift(self, distances: Tensor, like: Tensor) -> Shift:
        """Moves each of the tokens in [..., tokens, dim] by its distance, or all of them by a single one."""
        # In float32 the angles would be 0.06 radians off after a million tokens.
        angles = distances.double()[:, None] * self.frequency  # [tokens, dim]
        cos, sin = angles.cos(), angles.sin()
        if len(distances) == 1:
            matrix = torch.diag(cos[0])  # [dim, dim]: one operation a call, since decoding is bound by their number
            matrix[self.partner, torch.arange(len(self.partner))] += sin[0]
            matrix = matrix.float().to(like.device)
            return lambda states: (states.float() @ matrix).to(states.dtype)
        cos, sin, partner = cos.float().to(like.device), sin.float().to(like.device), self.partner.to(like.device)
        return lambda states: (states * cos + states[..., partner] * sin).to(states.dtype)
