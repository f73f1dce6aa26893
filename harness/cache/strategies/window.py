"""`cache=window`."""

from harness.cache.strategies.base import DEFAULT_BUDGET, Positions, Retention, Stored
from harness.schema import Positive


class Window(Stored):
    """Keeps the newest `budget` tokens."""

    budget: Positive = DEFAULT_BUDGET
    positions: Positions = "cache"

    def retention(self) -> Retention:
        return Retention(self.budget, renumbers=self.positions == "cache", bits=self.bits)
