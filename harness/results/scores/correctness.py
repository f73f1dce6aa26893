"""Marks an answer as right or wrong, where that is clear-cut."""

import re

from harness.metrics import Answer
from harness.metrics.builtin import has_final_number
from harness.store.saved_run import SavedRun, Turn


def is_answered(turn: Turn) -> bool:
    return turn["finish_reason"] not in ("overflow", "error")


def is_correct(run: SavedRun, turn: Turn) -> bool | None:
    """For `task=recall`, and for a run whose references are all numbers. None for a turn that overflowed or failed."""
    if not is_answered(turn):
        return None
    if run.task == "recall":
        return bool(re.match(rf"\s*{re.escape(turn['meta']['code'])}(?!\d)", turn["response"]))
    return has_final_number(Answer(turn["response"], turn["references"])) if run.asks_for_numbers else None
