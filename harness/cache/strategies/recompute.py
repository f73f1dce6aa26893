"""`cache=recompute`."""

from harness.cache.retention import Retention
from harness.cache.strategies.base import DEFAULT_BUDGET, Strategy
from harness.schema import Tokens


class Recompute(Strategy):
    """Encodes the newest `budget` tokens afresh for each new token."""

    budget: Tokens = DEFAULT_BUDGET

    def retention(self) -> Retention:
        return Retention(self.budget, renumbers=True)
