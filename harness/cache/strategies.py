"""The cache strategies. Each says what to keep; it owns no tensors and knows no model."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from harness.schema import Count, Positive, Section, Text

# Longer than any stream, and small enough for int64 arithmetic.
UNBOUNDED = 2**60

Positions = Literal["cache", "original"]


@dataclass(frozen=True)
class Retention:
    """A query sees at most `budget` keys, its own included: the stream's first `sinks` and the newest others."""

    budget: int = UNBOUNDED
    sinks: int = 0
    renumbers: bool = False

    @property
    def last_position(self) -> int:
        """The highest position that the model is ever shown."""
        return self.budget - 1 if self.renumbers else UNBOUNDED


class Strategy(Section):
    name: Text | None = None  # the label in the tables' `cache` column

    @abstractmethod
    def retention(self) -> Retention: ...

    @classmethod
    def target(cls) -> str:
        return f"{'harness.cache' if cls.__module__ == __name__ else cls.__module__}.{cls.__name__}"


class Full(Strategy):
    """Keeps every token."""

    def retention(self) -> Retention:
        return Retention()


class Window(Strategy):
    """Keeps the newest `budget` tokens."""

    budget: Positive = 256
    positions: Positions = "cache"

    def retention(self) -> Retention:
        return Retention(self.budget, renumbers=self.positions == "cache")


class Sink(Strategy):
    """Keeps the first `sinks` tokens and the newest others (StreamingLLM, arXiv 2309.17453)."""

    budget: Positive = 256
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
        return Retention(self.budget, self.sinks, renumbers=self.positions == "cache")


class Recompute(Strategy):
    """Encodes the newest `budget` tokens afresh for each new token."""

    budget: Positive = 256

    def retention(self) -> Retention:
        return Retention(self.budget, renumbers=True)


STRATEGIES: dict[str, type[Strategy]] = {kind.target(): kind for kind in (Full, Window, Sink, Recompute)}
