"""Answers that are items in an order: brackets, numbers, or words of the prompt that were to be sorted."""

import itertools
import re
import string
from collections.abc import Callable
from typing import NamedTuple

from harness.metrics.marks.texts import answering_part
from harness.metrics.stated import without_numbering

_BRACKETS = re.compile(r"[()\[\]{}<>\s]+")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_NUMBERS = re.compile(rf"{_NUMBER.pattern}(?:(?:, ?| ){_NUMBER.pattern})+")
_AROUND_A_WORD = string.punctuation.replace("-", "") + "•“”"
_ONE_ITEM_LINES = re.compile(r"(?:^[-•* \t]*+[^\s:]+[ \t]*(?:\n+|\Z)){2,}", re.MULTILINE)
_CLAUSE_END = re.compile(r"[.:!?]\**(?:\s|$)|\n")


class _Run(NamedTuple):
    """Items side by side in a response. The greatest run is the answer."""

    length: int  # at most the reference's
    ends_its_clause: bool
    number: int  # in the response's order
    tokens: list[str]


def is_sequence(reference: str, prompt: str) -> bool:
    return bool(_BRACKETS.fullmatch(reference) or _NUMBERS.fullmatch(reference)) or _is_reordered(reference, prompt)


def extract(response: str, wanted: str) -> str | None:
    """Gives the last run of such items that is as long as the reference, or else the longest."""
    split = _splitter(wanted)
    items = split(wanted)
    has_words = split is _words and not _NUMBERS.fullmatch(wanted)

    def is_item(token: str) -> bool:
        if has_words:
            return token in items
        return bool((_NUMBER if split is _words else _BRACKETS).fullmatch(token))

    text = _ONE_ITEM_LINES.sub(lambda lines: " ".join(lines[0].split()) + "\n", without_numbering(response))
    runs: list[_Run] = []
    for clause in _CLAUSE_END.split(answering_part(text)):
        tokens = [token for token in split(clause) if token != "and" or token in items]
        end = 0
        for are_items, group in itertools.groupby(tokens, is_item):
            start = end
            end += len(list(group))
            if are_items:
                # A word after the list is one that the model added to it.
                run = tokens[start:] if has_words else tokens[start:end]
                runs.append(_Run(min(end - start, len(items)), end == len(tokens), len(runs), run))
    separator = ", " if "," in wanted else " "
    return separator.join(max(runs).tokens) if runs else None


def is_right(extracted: str, wanted: str) -> bool:
    split = _splitter(wanted)
    return split(extracted) == split(wanted)


def _is_reordered(reference: str, prompt: str) -> bool:
    """Tells whether the prompt has the reference's words side by side, but only in another order."""
    items = _words(reference)
    if len(items) < 2 or "\n" in reference:
        return False
    words = _words(prompt)
    known = set(items)
    windows = [words[start : start + len(items)] for start, word in enumerate(words) if word in known]
    return items not in windows and sorted(items) in (sorted(window) for window in windows if known.issuperset(window))


def _splitter(wanted: str) -> Callable[[str], list[str]]:
    return _brackets if _BRACKETS.fullmatch(wanted) else _words


def _words(text: str) -> list[str]:
    words = (word.strip(_AROUND_A_WORD) for word in re.split(r"[\s,]+", text.casefold()))
    return [word for word in words if word.strip("-")]


def _brackets(text: str) -> list[str]:
    """Splits a text into words and single brackets. A bracket that touches a word is part of that word."""
    tokens = re.sub(r"[`*\"'\\$,]", " ", text).split()
    return [part for token in tokens for part in (token if _BRACKETS.fullmatch(token) else [token])]
