"""The base classes of strategies that evict by a score. They keep each token at its place in the stream."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from harness.cache.strategies.base import DEFAULT_BUDGET, LAST_ATTENTION, TOTAL_ATTENTION, Retention, Stored
from harness.schema import Positive
from harness.user_code import is_user_code

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import Held, HeldBatch


class Scored(Stored):
    """When a token comes to a full cache, each key-value head evicts the token with its lowest score."""

    budget: Positive = DEFAULT_BUDGET

    @abstractmethod
    def score(self, held: "Held") -> "Tensor":
        """Gives [heads, tokens], or [tokens] for all heads alike. Of equal scores, the oldest token goes."""

    def retention(self) -> Retention:
        return Retention(self.budget, bits=self.bits, scorer=self)

    def _statistics(self) -> tuple[str, ...]:
        """Names the statistics that `score` may read. It is private so that a subclass can use any name as a key."""
        return (TOTAL_ATTENTION, LAST_ATTENTION)


class BatchScored(Scored):
    """A scored strategy that is called once for all the rows of a step."""

    _reads: ClassVar[tuple[str, ...]] = (TOTAL_ATTENTION, LAST_ATTENTION)

    @abstractmethod
    def score_batch(self, held: "HeldBatch") -> "Tensor":
        """Gives [rows, heads, slots], or [rows, 1, slots] for all heads alike. An empty slot's score is ignored."""

    def score(self, held: "Held") -> "Tensor":
        return self.score_batch(held.as_batch())[0].squeeze(0)

    def _statistics(self) -> tuple[str, ...]:
        # A user's subclass may read more than the strategy that it extends.
        return super()._statistics() if is_user_code(self.target()) else self._reads
