"""Which keys and values a conversation keeps. Importing the strategies loads no torch."""

from harness.cache.registry import STRATEGIES, find_strategy
from harness.cache.strategies.base import GROUP, UNBOUNDED, Full, Recompute, Retention, Sink, Strategy, Window
from harness.cache.strategies.scored import H2O, TOVA, BatchScored, Random, Scored, SnapKV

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
