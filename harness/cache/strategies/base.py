"""What a cache strategy is, and what it tells the paged cache to retain."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import model_validator

from harness.schema import Key, Section, Text

if TYPE_CHECKING:
    from harness.cache.strategies.scored import Scored
    from harness.cache.strategies.snapkv import SnapKV

# Longer than any stream, and small enough for int64 arithmetic.
UNBOUNDED = 2**60
# The tokens that share a key channel's scale, and the channels that share a value's.
GROUP = 32
# What the paged cache can keep beside each token: the attention that it has drawn from all queries, and from the last.
TOTAL_ATTENTION = "total_attention"
LAST_ATTENTION = "last_attention"

DEFAULT_BUDGET = 256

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
        """What the paged cache keeps beside each token."""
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
    """The group `cache` of a run. The fields of a subclass are its keys."""

    # The label in the tables' `cache` column.
    name: Annotated[Text | None, Key(effect="speed", text="label", reset_by="cache._target_")] = None

    @abstractmethod
    def retention(self) -> Retention: ...

    def as_override(self) -> str:
        """Names the strategy in a message, as the user would have typed it."""
        bits = self.retention().bits
        return f"cache={self.name} with cache.bits={bits}" if bits else f"cache={self.name}"

    @classmethod
    def target(cls) -> str:
        """Gives the `_target_` that names it.

        Run ids hash this, so a built-in strategy's does not depend on its file.
        """
        module = "harness.cache" if cls.__module__.startswith("harness.cache.") else cls.__module__
        return f"{module}.{cls.__name__}"


class Stored(Strategy):
    """A strategy that keeps keys and values between steps, which may then be quantised."""

    bits: Annotated[Literal[4, 8] | None, Key(added_later=True)] = None

    @model_validator(mode="after")
    def _applies_bits(self) -> Self:
        if self.bits and self.retention().bits != self.bits:
            raise ValueError(f"cache.bits would have no effect: {self.target()} leaves it out of its Retention")
        return self


def require_within_budget(key: str, tokens: int | None, budget: int) -> None:
    if tokens is not None and tokens > budget:
        raise ValueError(f"cache.{key}={tokens} is above cache.budget={budget}; use {budget} or less")
