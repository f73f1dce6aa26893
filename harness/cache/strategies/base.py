"""What a cache strategy is, and those that go by position. A strategy owns no tensors and knows no model."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from harness.schema import Count, Positive, Section, Text

if TYPE_CHECKING:
    from harness.cache.strategies.scored import Scored, SnapKV

# Longer than any stream, and small enough for int64 arithmetic.
UNBOUNDED = 2**60
# The tokens that share a key channel's scale, and the channels that share a value's.
GROUP = 32
# What the store can keep beside each token: the attention that it has drawn from all queries, and from the last.
TOTAL_ATTENTION, LAST_ATTENTION = "total_attention", "last_attention"

Positions = Literal["cache", "original"]


@dataclass(frozen=True)
class Retention:
    """A query sees at most `budget` keys, its own included: the stream's first `sinks` and the newest others."""

    budget: int = UNBOUNDED
    sinks: int = 0
    renumbers: bool = False
    bits: int | None = None
    scorer: "Scored | None" = field(default=None, hash=False)  # chooses the others, in place of their age
    compressor: "SnapKV | None" = field(default=None, hash=False)  # chooses once after each prompt
    head_budgets: tuple[tuple[int, ...], ...] | None = None  # for each layer and key-value head, where they differ

    @property
    def needs_weights(self) -> bool:
        """Whether it reads attention weights or unpacks codes, neither of which a fused kernel can do alone."""
        return bool(self.bits or self.scorer or self.compressor)

    @property
    def statistics(self) -> tuple[str, ...]:
        """What the store keeps beside each token."""
        if self.scorer is not None:
            return self.scorer._statistics()
        return (TOTAL_ATTENTION,) if self.compressor else ()

    @property
    def is_plain(self) -> bool:
        """Whether it keeps every token as it is, which a model's own cache can do."""
        return self.budget == UNBOUNDED and not self.head_budgets and not self.needs_weights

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
        """The `_target_` that names it. Run ids hash this, so a built-in strategy's does not depend on its file."""
        module = "harness.cache" if cls.__module__.startswith("harness.cache.") else cls.__module__
        return f"{module}.{cls.__name__}"


class Stored(Strategy):
    """A strategy that keeps keys and values between steps, which may then be quantised."""

    bits: Literal[4, 8] | None = None

    @model_validator(mode="after")
    def _applies_bits(self) -> Self:
        if self.bits and self.retention().bits != self.bits:
            raise ValueError(f"cache.bits would have no effect: {self.target()} leaves it out of its Retention")
        return self


class Full(Stored):
    """Keeps every token."""

    def retention(self) -> Retention:
        return Retention(bits=self.bits)


class Window(Stored):
    """Keeps the newest `budget` tokens."""

    budget: Positive = 256
    positions: Positions = "cache"

    def retention(self) -> Retention:
        return Retention(self.budget, renumbers=self.positions == "cache", bits=self.bits)


class Sink(Stored):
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
        return Retention(self.budget, self.sinks, renumbers=self.positions == "cache", bits=self.bits)


class Recompute(Strategy):
    """Encodes the newest `budget` tokens afresh for each new token."""

    budget: Positive = 256

    def retention(self) -> Retention:
        return Retention(self.budget, renumbers=True)
