"""Answers that are the letter of a choice."""

import re
import string
from collections.abc import Iterable

from harness.metrics.marks.texts import affirms, is_denied, normalised
from harness.metrics.numbers import without_styles
from harness.metrics.stated import before_explanation, delimited_answer, statements_in

_LISTED = re.compile(r"^[ \t*-]*\(?([A-Z])[).:]\**[ \t]+(\S[^\n]*)", re.MULTILINE)
# "A cat" and "I think" name no choice.
_NO_WORD = r"(?![\w'\N{RIGHT SINGLE QUOTATION MARK}+#-]|\.\w)(?!(?<=[AI]) (?!is\b|because\b|since\b|or\b|and\b)[a-z])"
_LETTER = re.compile(rf"(?<![\w'.\\-])(?:([A-Z]){_NO_WORD}|(?<=\()([a-z])(?=\)))")
_LEADING = re.compile(rf"\W*(?:(?i:option|choice|letter)\W+)?(?:([A-Z]){_NO_WORD}|([a-z])(?=\)|\W*$))")
_HEDGE = re.compile(r"[)*]*\s*(?:or|and|,|/)\s*[(*]*[A-Z]\b(?! [a-z])")
_ALONE = re.compile(r"\W*([A-Za-z])\W*")
_LABELLED = re.compile(r"\W*([A-Z])\**[).:]\**\s")
_OPENING_LABEL = re.compile(r"\A\W*answer\**:[\s*]*", re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"\n(?:[^\n]*\?[ \t]*$|[ \t*-]*\(?A[).:]\**[ \t])", re.MULTILINE)
_IS_WRONG = re.compile(
    r"(?:[).:*]+ [^\n.,;]{1,60}?)?\W{0,3} is(?: wrong| incorrect|(?: not|n't) (?:the )?(?:correct|right|answer))\b"
)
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
    unlabelled = _OPENING_LABEL.sub("", response).strip()
    opening = _opening_letter(unlabelled, letters)
    if opening:
        # A base model gives its letter, and then writes more questions and answers.
        response = _NEXT_QUESTION.split(unlabelled, maxsplit=1)[0]
    boxed = delimited_answer(response)
    if boxed is not None:
        return _named(without_styles(boxed), choices, letters)
    for statement in statements_in(response):
        if statement.may_open_working and _goes_through_choices(statement.text):
            continue
        letter = _named(without_styles(statement.line), choices, letters)
        if letter and not (opening and statement.may_open_working):
            return letter
    if opening:
        return opening
    right = set(_IS_RIGHT.findall(response)) & letters
    ruled_out = _ruled_out(response)
    left = {letter: choice for letter, choice in choices.items() if letter not in ruled_out}
    mentioned = {letter[0].upper() for letter in _LETTER.finditer(response)} & letters
    return _only(right) or _by_text(response, left) or _only(mentioned - ruled_out)


def _opening_letter(response: str, letters: set[str]) -> str | None:
    """Gives the letter that opens a response, unless the response goes through the choices from there."""
    first_line = response.partition("\n")[0]
    opening = _ALONE.fullmatch(first_line) or _LABELLED.match(first_line)
    if opening is None or opening[1].upper() not in letters or _IS_WRONG.match(first_line, opening.end(1)):
        return None
    return None if _goes_through_choices(response) else opening[1].upper()


def _goes_through_choices(text: str) -> bool:
    listed = [letter for letter, _ in _LISTED.findall(before_explanation(text))]
    return bool(_LISTED.match(text)) and listed[:2] == ["A", "B"]


def _ruled_out(response: str) -> set[str]:
    """Gives the letters in "not A" and "A is wrong"."""
    return {
        letter[0].upper()
        for letter in _LETTER.finditer(response)
        if is_denied(response, letter.start()) or _IS_WRONG.match(response, letter.end())
    }


def _named(statement: str, choices: dict[str, str], letters: set[str]) -> str | None:
    leading = _LEADING.match(statement)
    letter = (leading[1] or leading[2]).upper() if leading else None
    if leading and letter in letters:
        is_open = _HEDGE.match(statement, leading.end()) or _IS_WRONG.match(statement, leading.end())
        return None if is_open else letter
    return _by_text(statement, choices)


def _by_text(text: str, choices: dict[str, str]) -> str | None:
    """Gives the one choice that a text is, or else the one that it names."""
    equal = [letter for letter, choice in choices.items() if normalised(choice) == normalised(text)]
    return _only(equal or [letter for letter, choice in choices.items() if affirms(text, choice)])


def _only(letters: Iterable[str]) -> str | None:
    found = list(letters)
    return found[0] if len(found) == 1 else None
