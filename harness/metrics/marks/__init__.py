"""Extracts one answer from a response and marks it. The reference decides which kind of answer is looked for."""

from harness.metrics.marks.marking import Mark, is_markable, mark, same_answer

__all__ = ["Mark", "is_markable", "mark", "same_answer"]
