"""The base classes of strategies that evict by a score. They keep each token at its place in the stream."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from harness.cache.constants import LAST_ATTENTION, TOTAL_ATTENTION
from harness.cache.strategies.base import Reads, Retention
from harness.cache.strategies.evicting import Evicting
from harness.errors import InputError
from harness.files.user_code import is_user_code

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import Held, HeldBatch, HeldPrompt


class Scored(Evicting):
    """When a token comes to a full cache, each key-value head evicts the token with its lowest score.

    Under another schedule than every_token, the same score also compresses each prompt.
    """

    _reads_states: ClassVar[bool] = True  # whether the score reads keys or values

    @abstractmethod
    def score(self, held: "Held") -> "Tensor":
        """Gives [heads, tokens], or [tokens] for all heads alike. Of equal scores, the oldest token goes."""

    def retention(self) -> Retention:
        if self._schedule() == "every_token":
            return Retention(self.budget, bits=self.bits, scorer=self)
        scorer = self if self._schedule() == "while_decoding" else None
        return Retention(bits=self.bits, scorer=scorer, compressor=self)

    def _statistics(self) -> tuple[str, ...]:
        """Names the statistics that `score` may read."""
        return (TOTAL_ATTENTION, LAST_ATTENTION)

    def _prompt_reads(self) -> Reads:
        statistics = self._statistics()
        return Reads(queries=int(LAST_ATTENTION in statistics), total_attention=TOTAL_ATTENTION in statistics)

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        self._require_equal_heads(prompt.counts.tolist())
        return self.score(prompt.as_held())

    def _require_equal_heads(self, counts: Sequence[int]) -> None:
        if min(counts) < max(counts):
            raise InputError(
                f"{self.target()}.score cannot take a layer whose heads hold unequally many tokens. "
                "Subclass BatchScored and give it a score_batch, or use cache.allocation=uniform."
            )


class BatchScored(Scored):
    """A scored strategy that is called once for all the rows of a step."""

    _reads: ClassVar[tuple[str, ...]] = (TOTAL_ATTENTION, LAST_ATTENTION)  # the statistics that the score reads

    @abstractmethod
    def score_batch(self, held: "HeldBatch") -> "Tensor":
        """Gives [rows, heads, slots], or [rows, 1, slots] for all heads alike. An empty slot's score is ignored."""

    def score(self, held: "Held") -> "Tensor":
        return self.score_batch(held.as_batch())[0].squeeze(0)

    def _statistics(self) -> tuple[str, ...]:
        # A user's subclass may read more than the strategy that it extends.
        return super()._statistics() if is_user_code(self.target()) else self._reads

    def _is_batched(self) -> bool:
        """Tells whether `score_batch` may be called. A subclass that has a `score` of its own is scored by that."""
        return type(self).score is BatchScored.score

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        if not self._is_batched():
            return super()._score_prompt(prompt)
        held = prompt.as_batch(self._statistics())
        scores = self.score_batch(held)
        if is_user_code(self.target()):
            scores = held.check_scores(scores, self.target(), held.positions >= 0)
        return scores[0].squeeze(0)
