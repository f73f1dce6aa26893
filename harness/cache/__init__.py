"""Which keys and values a conversation keeps. Importing the strategies loads no torch."""

from harness.cache.strategies import STRATEGIES, UNBOUNDED, Full, Recompute, Retention, Sink, Strategy, Window

__all__ = ["STRATEGIES", "UNBOUNDED", "Full", "Recompute", "Retention", "Sink", "Strategy", "Window"]
