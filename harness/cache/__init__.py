"""Which keys and values a conversation keeps. Importing the strategies loads no torch."""

from harness.cache.lookup import find_strategy, is_outside
from harness.cache.strategies import STRATEGIES, UNBOUNDED, Full, Recompute, Retention, Sink, Strategy, Window

__all__ = [
    "STRATEGIES",
    "UNBOUNDED",
    "Full",
    "Recompute",
    "Retention",
    "Sink",
    "Strategy",
    "Window",
    "find_strategy",
    "is_outside",
]
