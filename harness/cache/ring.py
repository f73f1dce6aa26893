"""Which slot holds which token, and which tokens a query sees. Arithmetic on positions only."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from harness.cache.strategies import UNBOUNDED, Retention


@dataclass(frozen=True)
class Ring:
    """One layer's slots: the sinks first, then a ring of the newest tokens."""

    retention: Retention
    window: int = UNBOUNDED  # the layer's own sliding window

    @cached_property
    def sinks(self) -> int:
        return self.retention.sinks

    @cached_property
    def recent(self) -> int:
        return min(self.retention.budget - self.sinks, self.window)

    @cached_property
    def capacity(self) -> int:
        return self.sinks + self.recent

    def slot(self, position: int) -> int:
        return position if position < self.sinks else self.sinks + (position - self.sinks) % self.recent

    def positions(self, length: int) -> Tensor:
        """The stream position of the token in each filled slot, after `length` tokens."""
        slots = torch.arange(min(length, self.capacity))
        laps = (length - 1 - slots) // self.recent
        return torch.where(slots < self.sinks, slots, slots + laps * self.recent)

    def hidden_sinks(self, position: int) -> int:
        """How many sinks lie outside the layer's own window, for the query at `position`."""
        return min(self.sinks, max(0, min(position, self.retention.last_position) - self.window + 1))

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[queries, keys] booleans, from stream positions."""
        queries = queries[:, None]
        sees_sink = keys > queries.clamp(max=self.retention.last_position) - self.window
        return (keys <= queries) & torch.where(keys < self.sinks, sees_sink, keys > queries - self.recent)
