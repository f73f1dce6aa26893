"""Which keys and values a conversation keeps. Importing the strategies loads no torch."""

from typing import TYPE_CHECKING, Any

from harness.cache.constants import GROUP, UNBOUNDED
from harness.cache.registry import STRATEGIES, find_strategy
from harness.cache.retention import Reads, Retention
from harness.cache.strategies.base import BatchScored, PromptScored, Scored, Strategy
from harness.cache.strategies.full import Full
from harness.cache.strategies.h2o import H2O
from harness.cache.strategies.random import Random
from harness.cache.strategies.recompute import Recompute
from harness.cache.strategies.sink import Sink
from harness.cache.strategies.snapkv import SnapKV
from harness.cache.strategies.tova import TOVA
from harness.cache.strategies.window import Window
from harness.cache.wrapped import Wrapped

if TYPE_CHECKING:
    from harness.cache.held import HeldPrompt

__all__ = [
    "GROUP",
    "H2O",
    "STRATEGIES",
    "TOVA",
    "UNBOUNDED",
    "BatchScored",
    "Full",
    "HeldPrompt",
    "PromptScored",
    "Random",
    "Reads",
    "Recompute",
    "Retention",
    "Scored",
    "Sink",
    "SnapKV",
    "Strategy",
    "Window",
    "Wrapped",
    "find_strategy",
]


def __getattr__(name: str) -> Any:
    """Offers every built-in strategy under the name that its `_target_` has, and `HeldPrompt`, which needs torch."""
    if name == "HeldPrompt":
        from harness.cache.held import HeldPrompt

        return HeldPrompt
    try:
        return STRATEGIES[f"{__name__}.{name}"]
    except KeyError:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
