"""`cache=full`."""

from harness.cache.strategies.base import Retention, Stored


class Full(Stored):
    """Keeps every token."""

    def retention(self) -> Retention:
        return Retention(bits=self.bits)
