"""What a cache strategy is, and what it tells the paged cache to retain."""

import inspect
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import model_validator

from harness.cache.constants import TOTAL_ATTENTION, UNBOUNDED
from harness.schema import Key, Section, Text

if TYPE_CHECKING:
    from harness.cache.strategies.evicting import Evicting
    from harness.cache.strategies.scored import Scored

DEFAULT_BUDGET = 256

Positions = Literal["cache", "original"]


@dataclass(frozen=True)
class Reads:
    """What a method needs to have been kept while a prompt was read, besides its keys and values."""

    queries: int = 0  # the prompt's last so many; UNBOUNDED keeps them all
    query_moments: bool = False  # the mean and covariance of its unrotated queries
    total_attention: bool = False  # that each token has drawn from all queries
    # In place of the others: a total_attention that counts only each prompt's last so many queries, as SnapKV's does.
    observation_window: int = 0

    def __or__(self, other: "Reads") -> "Reads":
        return Reads(
            max(self.queries, other.queries),
            self.query_moments or other.query_moments,
            self.total_attention or other.total_attention,
        )

    @property
    def logs_queries(self) -> bool:
        return bool(self.queries or self.query_moments)


@dataclass(frozen=True)
class Retention:
    """A query sees at most `budget` keys, its own included: the stream's first `sinks` and the newest others."""

    budget: int = UNBOUNDED
    sinks: int = 0
    renumbers: bool = False
    bits: int | None = None
    scorer: "Scored | None" = field(default=None, hash=False)  # chooses the others, in place of their age
    compressor: "Evicting | None" = field(default=None, hash=False)  # chooses once for each prompt
    head_budgets: tuple[tuple[int, ...], ...] | None = None  # for each layer and key-value head, where they differ
    read_for_others: Reads = Reads()  # in a prefill that several compressors will take over
    statistics_for_others: tuple[str, ...] = ()

    @cached_property
    def reads(self) -> Reads:
        return self.compressor._prompt_reads() if self.compressor else self.read_for_others

    @cached_property
    def schedule(self) -> str:
        return self.compressor._schedule() if self.compressor else "every_token"

    @property
    def shares_prefill(self) -> bool:
        """Whether it reads a prompt as other compressors do, so that one prefill can serve them all."""
        return self.compressor is not None and self.budget == UNBOUNDED and not self.reads.observation_window

    @property
    def needs_weights(self) -> bool:
        """Whether it reads attention weights or unpacks codes, neither of which a fused kernel can do alone."""
        return bool(self.bits or self.scorer or self.compressor)

    @property
    def statistics(self) -> tuple[str, ...]:
        """What the paged cache keeps beside each token."""
        if self.scorer is not None:
            return self.scorer._statistics()
        if self.statistics_for_others:
            return self.statistics_for_others
        return (TOTAL_ATTENTION,) if self.reads.total_attention or self.reads.observation_window else ()

    @property
    def is_plain(self) -> bool:
        """Whether it keeps every token as it is, which a model's own cache can do."""
        return self.budget == UNBOUNDED and not self.head_budgets and not self.needs_weights

    @property
    def last_position(self) -> int:
        """The highest position that the model is ever shown."""
        return self.budget - 1 if self.renumbers else UNBOUNDED


def prefill_kind(retention: Retention) -> Hashable | None:
    """Gives a key that is equal for the compressors that can take over one prefill, or None for any other cache."""
    if not retention.shares_prefill:
        return None
    return retention.bits, _statistics_to_match(retention)


def shared_retention(retentions: Sequence[Retention]) -> Retention:
    """Gives the retention of a prefill that caches of one `prefill_kind` take over."""
    reads = reduce(or_, (retention.reads for retention in retentions))
    first = retentions[0]
    return Retention(bits=first.bits, read_for_others=reads, statistics_for_others=_statistics_to_match(first))


def _statistics_to_match(retention: Retention) -> tuple[str, ...]:
    """Names the statistics that a shared prefill must keep for this cache.

    Codes are not copied between pools, so a quantised prefill has to lie in the pool that has the cache's statistics.
    """
    return retention.statistics if retention.bits else ()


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
    def has_built_in(cls, key: str) -> bool:
        """Tells whether a key such as `ratio` is the built-in one, and not a user's field with the same name."""
        owner = next((base for base in cls.__mro__ if key in inspect.get_annotations(base)), None)
        return owner is not None and owner.__module__.startswith("harness.cache.")

    @classmethod
    def default_schedule(cls, has_prompts: bool) -> str | None:
        """Gives the schedule that takes the place of the field's default, if the task calls for one."""
        return None

    @classmethod
    def target(cls) -> str:
        """Gives the `_target_` that names it.

        Run ids hash this, so a built-in strategy's does not depend on its file.
        """
        module = "harness.cache" if cls.__module__.startswith("harness.cache.") else cls.__module__
        return f"{module}.{cls.__name__}"


class Stored(Strategy):
    """A strategy that keeps keys and values between steps, which may then be quantised."""

    bits: Literal[2, 4, 8] | None = None

    @model_validator(mode="after")
    def _applies_bits(self) -> Self:
        if self.bits and self.retention().bits != self.bits:
            raise ValueError(f"cache.bits would have no effect: {self.target()} leaves it out of its Retention")
        return self
