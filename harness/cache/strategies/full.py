"""`cache=full`."""

from harness.cache.retention import Retention
from harness.cache.strategies.base import Stored


class Full(Stored):
    """Keeps every token."""

    def retention(self) -> Retention:
        return Retention(bits=self.bits)
