"""`cache=snapkv`."""

from typing import Self

from pydantic import model_validator

from harness.cache.strategies.base import DEFAULT_BUDGET, Retention, Stored, require_within_budget
from harness.schema import Positive

_DEFAULT_WINDOW = 32


class SnapKV(Stored):
    """Reads a turn's prompt whole, then keeps its last `window` tokens and what they attend to (arXiv 2404.14469)."""

    budget: Positive = DEFAULT_BUDGET
    window: Positive | None = None  # 32, or half of a smaller budget
    pooling: Positive = 7

    @model_validator(mode="after")
    def _fits(self) -> Self:
        require_within_budget("window", self.window, self.budget)
        if self.pooling % 2 == 0:
            raise ValueError(f"cache.pooling={self.pooling} has no middle token; use an odd number")
        return self

    @property
    def observed(self) -> int:
        """The number of the prompt's last queries whose attention decides what is kept."""
        return min(self.budget, self.window or max(1, min(_DEFAULT_WINDOW, self.budget // 2)))

    def retention(self) -> Retention:
        return Retention(bits=self.bits, compressor=self)
