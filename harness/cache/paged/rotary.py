"""Moves queries and keys that a model has already rotated to a later position."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.device.transfer import Integers, upload


@dataclass(frozen=True, eq=False)
class Rotary:
    """One layer's rotary embedding: each channel turns in a plane with its partner."""

    frequency: NDArray[np.float64]  # [dim], radians per position; negative for a pair's first channel, 0 if unrotated
    partner: NDArray[np.int64]  # [dim]
    _partner_on: dict[torch.device, Tensor] = field(default_factory=dict)

    @classmethod
    def build(cls, frequencies: Tensor, dim: int, interleaved: bool = False, offset: int = 0) -> Self:
        """Pairs are neighbours if `interleaved`, else half the rotated channels apart. They start at `offset`."""
        pairs = np.arange(len(frequencies))
        first = offset + (2 * pairs if interleaved else pairs)
        second = first + (1 if interleaved else len(frequencies))
        frequency = np.zeros(dim)
        frequency[second] = frequencies.tolist()
        frequency[first] = -frequency[second]
        partner = np.arange(dim)
        partner[first] = second
        partner[second] = first
        return cls(frequency, partner)

    def shift(self, distances: Integers, device: torch.device) -> "Shift":
        """Prepares a rotation by these distances.

        `distances` broadcast against all but the last axis of the states that are to be moved.
        """
        # In float32 the angles would be 0.06 radians off after a million tokens.
        angles = distances[..., None] * self.frequency
        cos, sin = upload(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32), device)
        if device not in self._partner_on:
            self._partner_on[device] = upload(self.partner, device)
        return Shift(cos, sin, self._partner_on[device])


@dataclass(frozen=True)
class Shift:
    """A rotation by some positions. One by no positions changes no bit."""

    cos: Tensor
    sin: Tensor
    partner: Tensor

    def apply_(self, states: Tensor) -> Tensor:
        """Rotates the states in place, with one rounding."""
        return torch.addcmul(states * self.cos, states.index_select(-1, self.partner), self.sin, out=states)

    def of_queries_and_keys(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Gives rotated copies of the queries [..., group, dim] and the keys [..., dim]."""
        moved = self.apply_(torch.cat([queries, keys.unsqueeze(-2)], dim=-2))
        return moved[..., :-1, :], moved[..., -1, :]
