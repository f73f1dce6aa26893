"""`cache=sink`."""

from typing import Self

from pydantic import model_validator

from harness.cache.strategies.base import DEFAULT_BUDGET, Positions, Retention, Stored
from harness.schema import Count, Positive


class Sink(Stored):
    """Keeps the first `sinks` tokens and the newest others (StreamingLLM, arXiv 2309.17453)."""

    budget: Positive = DEFAULT_BUDGET
    sinks: Count = 4
    positions: Positions = "cache"

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.sinks >= self.budget:
            raise ValueError(
                f"cache.sinks={self.sinks} leaves no room in cache.budget={self.budget}; "
                f"use cache.sinks={self.budget - 1} or less, or a larger budget"
            )
        return self

    def retention(self) -> Retention:
        return Retention(self.budget, self.sinks, renumbers=self.positions == "cache", bits=self.bits)
