"""Finds what a worked solution comes to."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A dash after a word, a number or a bracket is a hyphen or a subtraction.
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\]%-])-\\?[$€£]?)?(?:(?<![\w.])|(?!\.))(?:(?P<whole>\d+) (?=\d{1,2}/\d))?"
    rf"(?P<top>{_DIGITS})(?:/(?P<bottom>\d+)(?![\d.,]?\d))?(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_MARKED = re.compile(r"(?:^|(?<=\s))####[ \t]*(\S[^\n]*)")  # GSM8K's last line, or a heading in Markdown
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_SPELLINGS = (
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"\{,\}|,\\!|(?<=\d)(?:\\,|[\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}])(?=\d{3})", ","),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    (r"(?<=[A-Za-z}])\^\{?\d\}?", ""),  # a unit's power
)
_AROUND_A_NUMBER = re.compile(r"(?:[^\W\d]|[\s$€£%°.:*]|\\[$%])*")
_MOST_WORDS = 4


def final_number(response: str) -> Fraction | None:
    """Finds the number in the last \\boxed{}, or else the one alone after ####, or else the last of all."""
    marked = (
        line for line in _MARKED.findall(response) if re.fullmatch(r"[\d\W]+", line) and _only_number(line) is not None
    )
    part = next(reversed(_BOXED.findall(response)), None) or next(marked, response)
    return next(reversed(numbers_in(part)), None)


def final_answer(reference: str) -> str:
    """Gives the part of a worked reference that an answer must give."""
    marked = _MARKED.search(reference.rstrip().rpartition("\n")[2])
    if marked is not None:
        return marked[1]
    return str(next(reversed(_BOXED.findall(reference)), reference))


def stated_number(reference: str) -> Fraction | None:
    """Gives the number that a reference is, with a few words at most.

    Longer prose that holds a number may not be about it.
    """
    text = final_answer(reference).strip()
    return _only_number(text) if len(text.split()) <= _MOST_WORDS and "\n" not in text else None


def are_numbers(references: Iterable[Sequence[str]]) -> bool:
    """Tells whether each of these turns can be marked by its final number."""
    return all(any(stated_number(one) is not None for one in of_turn) for of_turn in references)


def _only_number(text: str) -> Fraction | None:
    text = _plain(text)
    match = _NUMBER.search(text)
    if match is None or text[: match.start()][-1:].isalpha():
        return None
    return _value(match) if _AROUND_A_NUMBER.fullmatch(text[: match.start()] + text[match.end() :]) else None


def _plain(text: str) -> str:
    for spelling, plain in _SPELLINGS:
        text = re.sub(spelling, plain, text)
    return text


def numbers_in(text: str) -> list[Fraction]:
    return list(map(_value, _NUMBER.finditer(_plain(text))))


def bare_number(text: str) -> Fraction | None:
    """Gives the number if the text is nothing else."""
    match = _NUMBER.fullmatch(_plain(text))
    return _value(match) if match else None


def _value(match: re.Match[str]) -> Fraction:
    whole, top, bottom = (
        Fraction(Decimal((match[part] or "0").replace(",", ""))) for part in ("whole", "top", "bottom")
    )
    value = (whole + top / (bottom or 1)) * _SCALES.get(match["scale"], 1)
    return -value if match["minus"] else value
