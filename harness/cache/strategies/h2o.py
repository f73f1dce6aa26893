"""`cache=h2o`."""

import math
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from harness.cache.strategies.base import TOTAL_ATTENTION, require_within_budget
from harness.cache.strategies.scored import BatchScored
from harness.schema import Positive

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldBatch


class H2O(BatchScored):
    """Keeps the `recent` newest tokens, and the others that have drawn most attention in all (arXiv 2306.14048)."""

    _reads = (TOTAL_ATTENTION,)

    recent: Positive | None = None  # half of the budget

    @model_validator(mode="after")
    def _fits(self) -> Self:
        require_within_budget("recent", self.recent, self.budget)
        return self

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        recent = self.recent or self.budget // 2
        return held.total_attention.masked_fill(held.positions > held.position - recent, math.inf)
