"""What an answer is worth. A metric is a function from an `Answer` to a number, or to None where it does not apply."""

from harness.metrics.answer import Answer
from harness.metrics.builtin import BUILT_IN, Kind

__all__ = ["BUILT_IN", "Answer", "Kind"]
