"""`cache=h2o`."""

import math
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from harness.cache.constants import TOTAL_ATTENTION
from harness.cache.strategies.base import BatchScored
from harness.schema import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldBatch, HeldPrompt


class H2O(BatchScored):
    """Keeps the `recent` newest tokens, and the others that have drawn most attention in all (arXiv 2306.14048)."""

    _reads = (TOTAL_ATTENTION,)
    _reads_states = False
    _schedule_with_prompts = "while_decoding"

    recent: Tokens | None = None  # half of the budget

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self._require_within_budget("recent", self.recent)
        return self

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        # Once a prompt has been compressed, a head's budget is what it holds.
        half = self.budget // 2 if self._schedule() == "every_token" else (held.positions >= 0).sum(2, True) // 2
        return held.total_attention.masked_fill(held.positions > held.position - (self.recent or half), math.inf)

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        return self.recent or 1

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        if type(self).score_batch is not H2O.score_batch or not self._is_batched():  # a subclass scores in its own way
            return super()._score_prompt(prompt)
        half = self._allotted(prompt) // 2 if self._setting("threshold") is None else 0
        recent = self.recent or max(1, half)
        return prompt.total_attention.masked_fill(prompt.positions >= prompt.tokens - recent, math.inf)
