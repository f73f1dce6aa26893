"""What a judge is sent, and how its reply is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from harness.judging.cases import Case
from harness.reasoning import split_at_tags
from harness.store.judgments import LOSS, TIE, WIN

_RATINGS = (re.compile(r"\[\[(\d+\.?\d*)\]\]"), re.compile(r"\[(\d+\.?\d*)\]"))
# For assistant A. FastChat looks for them in this order, wherever they stand.
_PREFERENCES = {"[[A]]": WIN, "[[B]]": LOSS, "[[C]]": TIE}


@dataclass(frozen=True)
class JudgePrompt:
    system: str
    user: str


class Prompter(Protocol):
    """Writes the judge's prompts: MT-Bench's, or a user's rubric."""

    sha256: str  # of its templates
    most_turns: int | None  # of a conversation that it can show

    def prompt(self, sides: Sequence[Case]) -> JudgePrompt:
        """Takes one answer, or those of assistants A and B."""

    def remarks(self) -> list[str]:
        """Gives what the user should know about the prompts that were written, or refuses them."""


def rating_in(reply: str) -> float | None:
    """Finds the first [[number]], or else the first [number]."""
    answer = _without_reasoning(reply)
    found = next(filter(None, (pattern.search(answer) for pattern in _RATINGS)), None)
    return None if found is None else float(found[1])


def preference_in(reply: str) -> float | None:
    """Gives assistant A's WIN, LOSS or TIE."""
    answer = _without_reasoning(reply)
    return next((score for mark, score in _PREFERENCES.items() if mark in answer), None)


def _without_reasoning(reply: str) -> str:
    """A verdict that a thinking judge only tried out is none."""
    return split_at_tags(reply)[1]
