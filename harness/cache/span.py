"""The tokens that one conversation feeds in a step, and what all of its layers share about them."""

import math

import torch
from torch import Tensor

from harness.cache.ring import Ring
from harness.cache.rotary import Rotary, Shift
from harness.cache.strategies import Retention


class Span:
    def __init__(self, start: int, stop: int, retention: Retention, rewindable_from: int) -> None:
        self.start, self.stop = start, stop
        self.rewindable_from = rewindable_from
        self._last_position = retention.last_position
        # Whether the model sees any of these tokens at another position than the stream's.
        self.renumbered = stop - 1 > self._last_position
        self._turns: dict[Rotary, Tensor] = {}
        self._masks: dict[tuple[Ring, torch.device], Tensor] = {}
        self._shifts: dict[tuple[Rotary, torch.device], Shift] = {}

    def __len__(self) -> int:
        return self.stop - self.start

    def shown_positions(self) -> list[int]:
        return [min(position, self._last_position) for position in range(self.start, self.stop)]

    def to_stream(self, rotary: Rotary, like: Tensor) -> Shift:
        """Moves each token from the position that the model saw to its place in the stream."""
        key = (rotary, like.device)
        if key not in self._shifts:
            distances = (torch.arange(self.start, self.stop) - self._last_position).clamp(min=0)
            self._shifts[key] = rotary.shift(distances, like)
        return self._shifts[key]

    def turn_address(self, rotary: Rotary | None) -> int:
        """For a kernel: `to_stream` of a span's one token, as its cosines and sines [2, dim] in float32."""
        assert rotary is not None
        if rotary not in self._turns:
            angles = (self.start - self._last_position) * rotary.frequency
            self._turns[rotary] = torch.stack([angles.cos(), angles.sin()]).float()
        return self._turns[rotary].data_ptr()

    def mask(self, ring: Ring, like: Tensor) -> Tensor:
        """[tokens, filled slots + tokens], to add to the scores: each token sees what it would if fed alone."""
        key = (ring, like.device)
        if key not in self._masks:
            queries = torch.arange(self.start, self.stop, device=like.device)
            visible = ring.visible(queries, torch.cat([ring.positions(self.start).to(like.device), queries]))
            self._masks[key] = like.new_full(visible.shape, -math.inf).masked_fill_(visible, 0.0)
        return self._masks[key]
