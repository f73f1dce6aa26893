"""Which keys and values a conversation keeps. Importing the strategies loads no torch."""

from harness.cache.lookup import STRATEGIES, find_strategy
from harness.cache.scored import H2O, TOVA, BatchScored, Random, Scored, SnapKV
from harness.cache.strategies import GROUP, UNBOUNDED, Full, Recompute, Retention, Sink, Strategy, Window

__all__ = [
    "GROUP",
    "H2O",
    "STRATEGIES",
    "TOVA",
    "UNBOUNDED",
    "BatchScored",
    "Full",
    "Random",
    "Recompute",
    "Retention",
    "Scored",
    "Sink",
    "SnapKV",
    "Strategy",
    "Window",
    "find_strategy",
]
