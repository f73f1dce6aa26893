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
_MARKS = tuple(re.compile(re.escape(mark)) for mark in _PREFERENCES)
_QUOTED_CHARACTERS = 24  # before the verdict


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
    found = _first_match(reply, _RATINGS)
    return None if found is None else float(found[1])


def preference_in(reply: str) -> float | None:
    """Gives assistant A's WIN, LOSS or TIE."""
    found = _first_match(reply, _MARKS)
    return None if found is None else _PREFERENCES[found[0]]


def is_quoted(reply: str, prompt: JudgePrompt, is_pairwise: bool) -> bool:
    """Tells whether the verdict only repeats the prompt, such as its example of a rating or an index in some code."""
    found = _first_match(reply, _MARKS if is_pairwise else _RATINGS)
    if found is None or found.start() < _QUOTED_CHARACTERS:
        return False
    words = found.string[found.start() - _QUOTED_CHARACTERS : found.end()]
    return words in prompt.system or words in prompt.user


def _first_match(reply: str, patterns: Sequence[re.Pattern[str]]) -> re.Match[str] | None:
    """Searches a reply without its reasoning, since a judge may only be trying a verdict out there."""
    _, answer = split_at_tags(reply)
    return next(filter(None, (pattern.search(answer) for pattern in patterns)), None)
