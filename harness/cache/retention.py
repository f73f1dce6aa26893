"""What a strategy tells the paged cache to retain, and which caches can take over one prefill."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING

from harness.cache.constants import TOTAL_ATTENTION, UNBOUNDED

if TYPE_CHECKING:
    from harness.cache.strategies.base import Evicting, Scored


@dataclass(frozen=True)
class Reads:
    """What a method needs to have been kept while a prompt was read, besides its keys and values."""

    queries: int = 0  # the turn's last so many; UNBOUNDED keeps those of the whole prompt, or of the whole interval
    query_moments: bool = False  # the mean and covariance of its unrotated queries
    total_attention: bool = False  # that each token has drawn from all queries
    # In place of the others: a total_attention that counts only each prompt's last so many queries, as SnapKV's does.
    observation_window: int = 0
    hidden_states: int = 0  # the attention modules' inputs, for as many tokens as `queries` would mean

    def __or__(self, other: "Reads") -> "Reads":
        return Reads(
            max(self.queries, other.queries),
            self.query_moments or other.query_moments,
            self.total_attention or other.total_attention,
            hidden_states=max(self.hidden_states, other.hidden_states),
        )

    @property
    def needs_log(self) -> bool:
        return bool(self.queries or self.query_moments or self.hidden_states)


@dataclass(frozen=True)
class Retention:
    """A query sees at most `budget` keys, its own included: the stream's first `sinks` and the newest others."""

    budget: int = UNBOUNDED
    sinks: int = 0
    renumbers: bool = False
    bits: int | None = None
    scorer: "Scored | None" = field(default=None, hash=False)  # chooses the others, in place of their age
    compressor: "Evicting | None" = field(default=None, hash=False)  # chooses after each prompt, or periodically
    head_budgets: tuple[tuple[int, ...], ...] | None = None  # for each layer and key-value head, where they differ
    read_for_others: Reads = Reads()  # in a prefill that several compressors will take over
    statistics_for_others: tuple[str, ...] = ()

    @cached_property
    def reads(self) -> Reads:
        return self.compressor._prompt_reads() if self.compressor else self.read_for_others

    @cached_property
    def schedule(self) -> str:
        return self.compressor._schedule() if self.compressor else "every_token"

    @cached_property
    def interval(self) -> int:
        """The tokens of an answer from one compression to the next, or 0 if only prompts are compressed."""
        return self.compressor.interval if self.compressor and self.schedule == "periodic" else 0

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
    """Equal for the compressors that can take over one prefill, and None for any other cache."""
    if not retention.shares_prefill:
        return None
    return retention.bits, _statistics_to_match(retention)


def shared_retention(retentions: Sequence[Retention]) -> Retention:
    """The retention of a prefill that caches of one `prefill_kind` take over."""
    reads = reduce(or_, (retention.reads for retention in retentions))
    first = retentions[0]
    return Retention(bits=first.bits, read_for_others=reads, statistics_for_others=_statistics_to_match(first))


def _statistics_to_match(retention: Retention) -> tuple[str, ...]:
    """Codes are not copied between pools, so a shared quantised prefill must lie in the pool with these statistics."""
    return retention.statistics if retention.bits else ()
