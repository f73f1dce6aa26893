"""`cache=window`."""

from harness.cache.strategies.base import ByAge


class Window(ByAge):
    """Keeps the newest `budget` tokens."""

    def _sinks(self) -> int:
        return 0
