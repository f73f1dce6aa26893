"""Figures of all the samples of one turn together: pass@k and the majority vote."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from harness.metrics.marks import Mark, same_answer

MAJORITY = "majority_accuracy"


def sample_metric_names(samples: int) -> list[str]:
    return [*(f"pass_at_{k}" for k in _sizes(samples)), MAJORITY] if samples > 1 else []


def is_sample_metric(name: str) -> bool:
    return name == MAJORITY or bool(re.fullmatch(r"pass_at_[1-9]\d*", name))


def sample_metrics(marks: Sequence[Mark], samples: int) -> dict[str, float]:
    """Gives one turn's pass@k and majority vote.

    `marks` may be fewer than `samples`, in a run that is unfinished or where some overflowed.
    """
    right = sum(bool(mark.correct) for mark in marks)
    values = {f"pass_at_{k}": pass_at(k, right, len(marks)) for k in _sizes(samples) if k <= len(marks)}
    if len(marks) == samples:
        values[MAJORITY] = majority(marks)
    return values


def pass_at(k: int, right: int, samples: int) -> float:
    """Gives the chance that k of the samples hold a right one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(marks: Sequence[Mark]) -> float:
    """Marks the commonest answer. A tie gets the mean of the tied answers' marks, as a random pick would on average."""
    votes: dict[Mark, int] = {}
    for mark in marks:
        if mark.extracted is not None:
            # 30 equals both 30 hours and 30 minutes, of which only one may be right.
            alike = (other for other in votes if other.correct == mark.correct)
            same = (other for other in alike if same_answer(mark.kind, str(other.extracted), mark.extracted))
            first = next(same, mark)
            votes[first] = votes.get(first, 0) + 1
    most = max(votes.values(), default=0)
    return fmean([bool(mark.correct) for mark, count in votes.items() if count == most] or [0])


def _sizes(samples: int) -> list[int]:
    return sorted({*(2**power for power in range(samples.bit_length())), samples})
