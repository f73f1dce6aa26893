"""Answers that are the letter of a choice."""

import re
import string
from collections.abc import Iterable

from harness.metrics.marks.texts import affirms, normalised
from harness.metrics.numbers import without_styles
from harness.metrics.stated import framed, said

_LISTED = re.compile(r"^[ \t*-]*\(?([A-Z])[).:]\**[ \t]+(\S[^\n]*)", re.MULTILINE)
# "A cat" and "I think" name no choice.
_NO_WORD = r"(?![\w'\N{RIGHT SINGLE QUOTATION MARK}+#-]|\.\w)(?!(?<=[AI]) (?!is\b|because\b|since\b|or\b|and\b)[a-z])"
_LETTER = re.compile(rf"(?<![\w'.\\-])(?:([A-Z]){_NO_WORD}|(?<=\()([a-z])(?=\)))")
_LEADING = re.compile(rf"\W*(?:(?i:option|choice|letter)\W+)?(?:([A-Z]){_NO_WORD}|([a-z])(?=\)|\W*$))")
_HEDGE = re.compile(r"[)*]*\s*(?:or|and|,|/)\s*[(*]*[A-Z]\b(?! [a-z])")
_ALONE = re.compile(r"\W*([A-Za-z])\W*")
_LABELLED = re.compile(r"\W*([A-Z])\**[).:]\**\s")
_IS_RIGHT = re.compile(r"\b([A-Z])\W{0,3} is (?:the )?(?:correct|right|best|answer)\b")


def shown_choices(prompt: str) -> dict[str, str]:
    """Gives the last lettered list of a prompt, by letter."""
    choices: dict[str, str] = {}
    for letter, text in _LISTED.findall(prompt):
        if letter == "A":
            choices = {}
        if letter == string.ascii_uppercase[len(choices) % 26]:
            choices[letter] = text.strip()
    return choices if len(choices) > 1 else {}


def extract(response: str, prompt: str) -> str | None:
    choices = shown_choices(prompt)
    letters = set(choices or string.ascii_uppercase)
    boxed = framed(response)
    if boxed is not None:
        return _named(without_styles(boxed), choices, letters)
    # A base model gives its letter, and then writes more questions and answers.
    alone = _ALONE.fullmatch(response.strip().partition("\n")[0])
    if alone and alone[1].upper() in letters:
        return alone[1].upper()
    for line in said(response):
        letter = _named(without_styles(line), choices, letters)
        if letter:
            return letter
    labelled = _LABELLED.match(response)
    if labelled and labelled[1] in letters and len({letter for letter, _ in _LISTED.findall(response)}) < 2:
        return labelled[1]
    mentioned = {(upper or lower).upper() for upper, lower in _LETTER.findall(response)} & letters
    return _only(set(_IS_RIGHT.findall(response)) & letters) or _by_text(response, choices) or _only(mentioned)


def _named(statement: str, choices: dict[str, str], letters: set[str]) -> str | None:
    leading = _LEADING.match(statement)
    if leading and (leading[1] or leading[2]).upper() in letters:
        return None if _HEDGE.match(statement, leading.end()) else (leading[1] or leading[2]).upper()
    return _by_text(statement, choices)


def _by_text(text: str, choices: dict[str, str]) -> str | None:
    """Gives the one choice that a text is, or else the one that it names."""
    equal = [letter for letter, choice in choices.items() if normalised(choice) == normalised(text)]
    return _only(equal or [letter for letter, choice in choices.items() if affirms(text, choice)])


def _only(letters: Iterable[str]) -> str | None:
    found = list(letters)
    return found[0] if len(found) == 1 else None
