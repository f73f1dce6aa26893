"""Answers that are numbers or mathematics."""

import logging
import re
import threading
from fractions import Fraction
from functools import lru_cache
from typing import Any

from harness.metrics.marks.expressions import prose_words, quantities_in, sentences
from harness.metrics.marks.units import have_different_units
from harness.metrics.numbers import FUNCTIONS, numbers_in, only_number
from harness.metrics.stated import HASH_LINE, Statement, delimited_answer, statements_in, without_numbering

_FILLERS = "about|approximately|around|roughly|exactly|just|simply|therefore|thus|then|also|indeed|still|equal to"
_OPENS_WITH_QUANTITY = re.compile(
    rf"(?:[^\w•]|(?i:{_FILLERS})\b)*?(?:[\d√π]|\\[a-z]|(?:{FUNCTIONS})\b|(?:the )?square root|[A-Za-z] ?[-+=^(])"
)
_REASON = re.compile(r"(?<!\band)(?<!\bbut)(?<!\bso) \(?(?:because|since)\b")
_BOLD = re.compile(r"\*\*(?=\S)([^*]*[^*:\s])\*\*(?!:)")
_MOST_UNIT_WORDS = 3
_VERB = re.compile(r"\b(?:is|are|was|were)\b")
_CALCULATION = re.compile(r"\d[^=]*=")
_OPERATION = re.compile(r"[\d)] ?(?:[-+*x÷·\N{MULTIPLICATION SIGN}]|\\times|\\cdot|\\div) ?[($]*\d")
_SECONDS = 5  # sympy can take for ever over a tower of powers


def extract(response: str, prompt: str, formula: str | None = None) -> str | None:
    """Gives the response's final number or expression. `formula` is the reference, where that is no plain number."""
    stated = delimited_answer(response)
    if stated is not None:
        if prose_words(stated) and "\\" not in stated:
            return _concluded(stated, prompt, formula)
        return stated or None
    for line in HASH_LINE.findall(response):
        if re.fullmatch(r"[\d\W]+", line) and only_number(line) is not None:
            return str(line.strip())
    response = without_numbering(response)
    for statement in statements_in(response):
        found = _stated(statement, prompt, formula)
        if found is not None:
            return found
    if formula is not None and _is_bare_formula(response.strip()):
        return response.strip().removesuffix(".")
    return _concluded(response, prompt, formula)


def _stated(statement: Statement, prompt: str, formula: str | None) -> str | None:
    """Gives the quantity that comes straight after "Answer:", or else the conclusion of the working that does."""
    first, *later = sentences(statement.text) or [""]
    clause = _REASON.split(first)[0].lstrip("* ").rstrip("*.,! ")
    if statement.may_open_working and _is_working(clause, later):
        return _concluded(statement.text, prompt, formula)
    if formula is not None and _is_bare_formula(clause):
        return clause
    if _OPENS_WITH_QUANTITY.match(clause):
        found = _results(clause, formula)
        is_list = re.search(",| and ", clause) and not prose_words(clause.replace(" and ", " ")) and " (" not in clause
        if found:
            return ", ".join(found) if is_list else found[0]
    if statement.may_open_working:
        return _concluded(statement.text, prompt, formula)
    if statement.has_verb and not statement.text.startswith("that "):
        return None  # as in "this answer is plausible for 9 eggs"
    return _concluded(statement.text.partition("\n\n")[0], prompt, formula)


def _is_working(clause: str, later: list[str]) -> bool:
    """Tells "16 eggs are laid" and "16 - 7 = 9", with more to come, from "18 dollars a day"."""
    is_step = prose_words(clause) > _MOST_UNIT_WORDS or _VERB.search(clause) or _CALCULATION.search(clause)
    goes_on = any(map(quantities_in, later)) or (prose_words(clause) > 0 and len(quantities_in(clause)) > 2)
    return bool(is_step) and goes_on


def _concluded(text: str, prompt: str, formula: str | None) -> str | None:
    """Gives the result in the last sentence that has one: the last in bold, or else the last that the prompt lacks."""
    for sentence in reversed(sentences(text)):
        clause = _REASON.split(sentence)[0]
        found = _results(clause, formula) or _results(sentence, formula) or quantities_in(sentence)[-1:]
        if len(found) > 1:
            bold = [result for span in _BOLD.findall(clause) for result in _results(span, formula) if result in found]
            given = numbers_in(prompt)
            found = bold or found
            found = [result for result in found if only_number(result) not in given] or found
        if found:
            return found[-1]
    return None


def _results(clause: str, formula: str | None) -> list[str]:
    """Gives a clause's quantities, but for those that a calculation in it starts from."""
    if formula is not None and "=" in formula:
        return quantities_in(clause, keeps_equation=True)
    found = quantities_in(clause)
    if "=" not in clause:
        return found
    # The clause is not cut at its last sign, which may stand between dollars.
    return found[-(len(quantities_in(clause.rpartition("=")[2])) or 1) :]


def _is_bare_formula(text: str) -> bool:
    return bool(text) and not re.search(r"[\n$•]|\\[(\[]", text) and not prose_words(text)


@lru_cache(maxsize=2**16)
def are_equal(wanted: str, given: str) -> bool:
    if wanted == given:
        return True
    numbers = (only_number(wanted), only_number(given))
    if None not in numbers:
        return numbers[0] == numbers[1] and not have_different_units(wanted, given)
    if numbers[0] is not None and _is_left_undone(given, numbers[0]):
        return False
    from math_verify import verify  # here, since sympy takes seconds

    return bool(verify(_parsed(wanted), _parsed(given), timeout_seconds=_time_limit()))


def _is_left_undone(given: str, wanted: Fraction) -> bool:
    """Tells arithmetic such as 12 + 7, which may only repeat the question, from its result."""
    return bool(_OPERATION.search(given)) or (" / " in given and wanted.denominator == 1)


@lru_cache(maxsize=2**12)
def _parsed(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    number = only_number(text)
    latex = text.strip("$ ") if number is None else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    if number is not None and re.fullmatch(r"-?\d*\.\d+", text):
        latex = text  # math-verify allows for the rounding of a decimal
    latex = re.sub(r"(?:√|(?<!\\)sqrt)\s*(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", latex)
    latex = re.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", latex)
    return parse(rf"\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=_time_limit())


def _time_limit() -> Any:
    """Gives math-verify's limit. It works by a signal, which only the main thread can have."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
