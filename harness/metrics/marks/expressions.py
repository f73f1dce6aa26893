"""Finds the numbers and expressions in a text. A number that is part of an expression does not count alone."""

import re

from harness.metrics.numbers import FUNCTIONS, only_number, spelled_numbers

_DISPLAYED = r"\$\$(?P<display>[^$]+)\$\$|\\\[(?P<block>.{1,500}?)\\\]|\\\((?P<inline>.{1,500}?)\\\)"
# As in pandoc, these dollars are not prices.
_IN_DOLLARS = r"(?<![\\\d])\$(?P<dollars>[^\s$](?:[^$\n]*[^\s$\\])?)\$(?!\d)"
_DIGITS = r"(?:\\?[$€£])?(?:\d++(?:(?:,\\! ?|,|\{,\}|\\,)\d{3}(?!\d))*+(?:\.\d++)?|(?<!\.)\.\d++)%?"
_VARIABLE = r"(?<![A-Za-z])(?!a [a-z]{2})[a-z](?![A-Za-z'])"
_SYMBOL = (
    rf"{_DIGITS}|(?:√|\\sqrt|\\[dt]?frac|(?:{FUNCTIONS})(?![a-z])) ?|π|pi\b|\\(?!text|mbox|math)[a-z]++|{_VARIABLE}"
)


def _bracketed(depth: int) -> str:
    inner = f"|{_bracketed(depth - 1)}" if depth else ""
    return rf"[(\[{{](?:{_SYMBOL}|[-+*/^,. \N{{MULTIPLICATION SIGN}}]{inner})++[)\]}}]"


_MATRIX_OR_SET = r"\\begin\{\wmatrix\}.{1,500}?\\end\{\wmatrix\}|\\\{[^\n]{1,200}?\\\}"
_FACTOR = rf"(?:{_MATRIX_OR_SET}|{_SYMBOL}|{_bracketed(2)})"
_JOINT = r"\^-?|(?<=\d)(?:[:_]|\*\*)(?=[\d{])| (?=√|π|pi\b|sqrt|\\(?:sqrt|pi|[dt]?frac))"
_TERM = rf"(?:-|± ?|\\pm ?)?{_FACTOR}(?:{_JOINT}|{_FACTOR})*+"
_OPERATOR = r" ?(?:[-+*/±÷·\N{MULTIPLICATION SIGN}]|\\(?:times|cdot|div|pm|cup)) ?| x (?=\$?\d)|,? or "
_BARE = rf"(?<![\w\\^])(?P<bare>{_TERM}(?:(?:{_OPERATOR}){_TERM})*+)"
_EXPRESSION = re.compile(f"{_DISPLAYED}|{_IN_DOLLARS}|{_BARE}", re.DOTALL)
_DISPLAY = re.compile(_DISPLAYED, re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?]\*\*)\s+|\n")
_SPELLINGS = (
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"\bsquare root of ", "√"),
    (r"(?<=\d):00\b", ""),
    (r"(?<=\S)(?:\$ or \$|\\\) or \\\(|\*\* or \*\*)", " or "),
    (r" or [a-z] ?= ?", " or "),
    (rf"(?:\bnot|n't|\brather than|\binstead of)(?: be)? \**-?{_DIGITS}", ""),
)
_UNIT_LETTERS = re.compile(r"/?(?<![A-Za-z\\])[ghlmst](?:\^\{?\d\}?)?(?![A-Za-z])")


def quantities_in(text: str, keeps_equation: bool = False) -> list[str]:
    for spelling, plain in _SPELLINGS:
        text = re.sub(spelling, plain, text)
    found = []
    start = 0
    for match in _EXPRESSION.finditer(text):
        expression = match[str(match.lastgroup)].strip().rstrip(".,;")
        if match["bare"] and not _is_compound(expression):
            continue
        if not keeps_equation:
            expression = expression.rpartition("=")[2].strip()
        found += spelled_numbers(text[start : match.start()])
        if prose_words(expression) and "\\" not in expression:
            found += spelled_numbers(expression)
        elif re.search(r"[\dπ]|\\pi|\\infty|\w\s*[-+=/]", expression):  # a lone variable is no answer
            found.append(_without_restatement(expression))
        start = match.end()
    return found + spelled_numbers(text[start:])


def sentences(text: str) -> list[str]:
    """Splits a text into sentences and lines. Displayed mathematics stays whole."""
    text = _DISPLAY.sub(lambda display: " ".join(display[0].split()), text)
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip("* ")]


def prose_words(text: str) -> int:
    return len(re.findall(rf"(?<![\\\w{{])(?!(?:{FUNCTIONS})\b)[^\W\d]{{3,}}", text))


def _is_compound(expression: str) -> bool:
    """Tells an expression from a plain number, such as (17) or 5/h, and from a unit such as m/s^2."""
    without_units = _UNIT_LETTERS.sub("", expression).strip("()[]{}")
    return bool(re.search(r"[\dπ]|\\pi|\\infty", without_units)) and only_number(without_units) is None


def _without_restatement(expression: str) -> str:
    """Gives the first of two ways to write one value, as in "3/4 or 75%"."""
    first, _, second = expression.partition(" or ")
    first = first.rstrip(",")
    values = set()
    for spelling in (first, second):
        number = only_number(spelling)
        if number is None:
            return expression
        values.add(number / 100 if "%" in spelling else number)
    return first if len(values) == 1 else expression
