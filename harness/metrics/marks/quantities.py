"""Answers that are numbers or mathematics."""

import logging
import re
import threading
from functools import lru_cache
from typing import Any

from harness.metrics.numbers import TIMES_A_POWER, only_number, spelled_numbers
from harness.metrics.stated import HASH_LINE, framed, said

_EXPRESSION = re.compile(
    r"\$\$(?P<display>[^$]+)\$\$|\\\[(?P<block>.{1,500}?)\\\]|\\\((?P<inline>.{1,500}?)\\\)"
    # As in pandoc, these dollars are not prices.
    r"|(?<![\\\d])\$(?P<dollars>[^\s$](?:[^$\n]*[^\s$\\])?)\$(?!\d)"
    rf"|(?P<power>-?(?<![\d.])[\d.]+{TIMES_A_POWER})"
    r"|(?<![^\s=*])(?P<bare>-?\(?(?:[\d.]*(?:\\[a-z]{2}|[√π])|[\d.]+\^)[^\s*]*)",
    re.DOTALL,
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)")
_SECONDS = 5  # sympy can take for ever over a tower of powers


def extract(response: str, formula: str | None = None) -> str | None:
    """Gives the response's final number or expression. `formula` is the reference, where that is no plain number."""
    keeps_equation = formula is not None and "=" in formula
    stated = framed(response)
    if stated is not None:
        if prose_words(stated) and "\\" not in stated:
            return _pick(stated, keeps_equation, last=True)
        return stated or None
    for line in HASH_LINE.findall(response):
        if re.fullmatch(r"[\d\W]+", line) and only_number(line) is not None:
            return str(line.strip())
    for line in said(response):
        sentence = _SENTENCE_END.split(line)[0].strip("* ")
        if formula is not None and _is_bare_formula(sentence):
            return sentence
        found = _pick(sentence if keeps_equation else sentence.rpartition("=")[2], keeps_equation, last=False)
        if found is not None:
            return found
    if formula is not None and _is_bare_formula(response.strip()):
        return response.strip().removesuffix(".")
    return _pick(response, keeps_equation, last=True)


def prose_words(text: str) -> int:
    return len(re.findall(r"(?<![\\\w{])[^\W\d]{3,}", text))


def _is_bare_formula(text: str) -> bool:
    return bool(text) and "\n" not in text and "$" not in text and "\\(" not in text and not prose_words(text)


def _pick(text: str, keeps_equation: bool, last: bool) -> str | None:
    """Gives the first or the last quantity. A number that is part of an expression does not count alone."""
    found = []
    start = 0
    for match in _EXPRESSION.finditer(text):
        expression = match[str(match.lastgroup)].strip().rstrip(".,;")
        if not keeps_equation:
            expression = expression.rpartition("=")[2].strip()
        found += spelled_numbers(text[start : match.start()])
        if prose_words(expression) and "\\" not in expression:
            found += spelled_numbers(expression)
        elif re.search(r"[\dπ]|\\pi|\\infty|\w\s*[-+=/]", expression):  # a lone variable is no answer
            found.append(expression)
        start = match.end()
    found += spelled_numbers(text[start:])
    return found[-1 if last else 0] if found else None


@lru_cache(maxsize=2**16)
def are_equal(wanted: str, given: str) -> bool:
    if wanted == given:
        return True
    numbers = (only_number(wanted), only_number(given))
    if None not in numbers:
        return numbers[0] == numbers[1]
    from math_verify import verify  # here, since sympy takes seconds

    return bool(verify(_parsed(wanted), _parsed(given), timeout_seconds=_time_limit()))


@lru_cache(maxsize=2**12)
def _parsed(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    number = only_number(text)
    latex = text.strip("$ ") if number is None else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    if number is not None and re.fullmatch(r"-?\d*\.\d+", text):
        latex = text  # math-verify allows for the rounding of a decimal
    latex = re.sub(r"√\s*(\d+|\w)", r"\\sqrt{\1}", latex).replace("π", r"\pi ")
    return parse(rf"\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=_time_limit())


def _time_limit() -> Any:
    """Gives math-verify's limit. It works by a signal, which only the main thread can have."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
