"""Answers that are numbers or mathematics. A number that is part of an expression does not count alone."""

import re
from fractions import Fraction
from functools import lru_cache

from harness.metrics.marks.algebra import are_equivalent
from harness.metrics.marks.commitments import Passage
from harness.metrics.marks.sentences import DISPLAYED, SMALL_WORD, asserted, prose_words, sentences
from harness.metrics.numbers import (
    FUNCTIONS,
    numbers_in,
    only_number,
    spelled_numbers,
    with_plain_digits,
    without_styles,
)
from harness.metrics.words import MONTHS

# As in pandoc, these dollars are not prices.
_IN_DOLLARS = r"(?<![\\\d])\$(?P<dollars>[^\s$](?:[^$\n]*[^\s$\\])?)\$(?!\d)"
_DIGITS = r"(?:\\?[$€£])?(?:\d++(?:(?:,\\! ?|,|\{,\}|\\,)\d{3}(?!\d))*+(?:\.\d++)?|(?<!\.)\.\d++)%?"
_VARIABLE = r"(?<![A-Za-z])(?!a [a-z]{2})[a-z](?![A-Za-z'])"
_SYMBOL = (
    rf"{_DIGITS}|(?:√|\\sqrt|\\[dt]?frac|(?:{FUNCTIONS})(?![a-z])) ?|π|pi\b"
    rf"|\\(?!text|mbox|math|box|end)[a-z]++|{_VARIABLE}"
)


def _bracketed(depth: int) -> str:
    inner = f"|{_bracketed(depth - 1)}" if depth else ""
    return rf"[(\[{{](?:{_SYMBOL}|[-+*/^,. \N{{MULTIPLICATION SIGN}}]{inner})++[)\]}}]"


_MATRIX_OR_SET = r"\\begin\{\wmatrix\}.{1,500}?\\end\{\wmatrix\}|\\\{[^\n]{1,200}?\\\}"
_FACTOR = rf"(?:{_MATRIX_OR_SET}|{_SYMBOL}|{_bracketed(2)})"
_JOINT = r"\^-?|(?<=\d)(?:[:_,]|\*\*)(?=[\d{])| (?=√|π|pi\b|sqrt|\\(?:sqrt|pi|[dt]?frac))"
_TERM = rf"(?:-|± ?|\\pm ?)?{_FACTOR}(?:{_JOINT}|{_FACTOR})*+"
_OPERATOR = r" ?(?:[-+*/±÷·\N{MULTIPLICATION SIGN}]|\\(?:times|cdot|div|pm|cup)) ?| x (?=\$?\d)|,? or "
_BARE = rf"(?<![A-Za-z\d_\\^])(?P<bare>{_TERM}(?:(?:{_OPERATOR}){_TERM})*+)"
_EXPRESSION = re.compile(f"{DISPLAYED}|{_IN_DOLLARS}|{_BARE}", re.DOTALL)
_SPELLINGS = (
    (r"\bsquare root of ", "√"),
    (rf"(?<=\d):00\b|(?i:{MONTHS}) \d\d?,(?= \d{{4}})", ""),
    (r"\bbetween (\S+) and ", r"\1 or "),
    (
        r"(?:\$|\\\)|\*\*| [a-z]+)?,? or (?:maybe |perhaps |possibly )?(?:\$(?=[^$]*\$)|\\\(|\*\*)?(?:[a-z] ?= ?)?",
        " or ",
    ),
    (rf"(?:\bnot|n't|\b(?:rather|more|less|fewer|greater) than|\binstead of)(?: be)? \**-?{_DIGITS}", ""),
)
_UNIT_LETTERS = re.compile(r"/?(?<![A-Za-z\\])[ghlmst](?:\^\{?\d\}?)?(?![A-Za-z])")
_OPENS_WITH_QUANTITY = re.compile(
    r"(?:[^\w•]|(?i:about|around|just|therefore|thus|then|also|indeed|still|equal to|either|between|\w{3,}ly)\b)*?"
    rf"(?:[\d√π]|\\[a-z]|(?:{FUNCTIONS})\b|(?:the )?square root|[A-Za-z] ?[-+=^(])"
)
_BOLD = re.compile(r"\*\*(?=\S)([^*]*[^*:\s])\*\*(?!:)")
_IN_BRACKETS = re.compile(r"(?<=[a-z*]) \([^()]*\)")
# These add detail to a result, as in "3 bolts: 2 blue and 1 white", unless they lead to another.
_SIDE_REMARK = re.compile(
    r"(?: after| during| from| out of|, where|, in the|, \d+ of|, which(?=.* than)|:(?=.*(?:,| and) )| ≈) "
    r"(?!.*(?:=|\b(?:so|total|get|gives|leaves|has|have|to \W*\d)\b))(?!.*\b(?:is|are) \W*\d+\W*$)"
)
_STEP = re.compile(r"\b(?:is|are|was|were)\b|\d[^=]*=")
_UNFINISHED = re.compile(r"[-+/^=]$|^\D*[(\[{][^)\]}]*$")
_MOST_UNIT_WORDS = 3


def read_quantity(passage: Passage, prompt: str, formula: str | None) -> list[str]:
    """Gives the quantities that open a passage, or else its last result. `formula` is a reference that is no number."""
    passage = passage._replace(text=with_plain_digits(passage.text))
    text = passage.text.strip()
    if passage.is_set_apart and ("\\" in text or not prose_words(text.replace(" or ", " "))):
        return text.split(" or ")
    clause = asserted(passage.opening).lstrip("*` ").rstrip("*`.,! ")
    if passage.is_broken_off and _UNFINISHED.search(clause):
        return []
    is_bare = bool(clause) and not re.search(r"[$•]|\\[(\[]", clause) and not prose_words(clause)
    if passage.is_final or not _is_working(clause, passage):
        if formula and is_bare:
            return clause.split(" or ")
        found = _results(clause, formula) if _OPENS_WITH_QUANTITY.match(clause) else []
        if found:
            return _values(found, clause) or found[0].split(" or ")
    for sentence in passage.conclusions():
        main = sentence if formula else _IN_BRACKETS.sub("", sentence)
        main = next((part for part in (_SIDE_REMARK.split(main)[0], main) if _results(part, formula)), sentence)
        found = _results(main, formula)
        if found and not _values(found, main):
            bold = [one for span in _BOLD.findall(main) for one in _results(span, formula) if one in found]
            new = [one for one in bold or found if only_number(one) not in _given(prompt)]
            # Working that was cut short has only repeated the question, where it has no number of its own.
            found = (new or bold or ([] if passage.is_cut else found))[-1:]
        if found:
            return _values(found, main) or found[0].split(" or ")
    return []


@lru_cache(maxsize=1)
def _given(prompt: str) -> set[Fraction]:
    return set(numbers_in(prompt))


def _is_working(clause: str, passage: Passage) -> bool:
    """Tells "16 eggs are laid" and "16 - 7 = 9", with more to come, from "18 dollars a day"."""
    later = [sentence for sentence in sentences(passage.text)[1:] if _quantities(asserted(sentence))]
    is_step = prose_words(clause) > _MOST_UNIT_WORDS or _STEP.search(clause) or re.search(r"\d ?[-+*x] ?\d", clause)
    has_steps = prose_words(clause) > 0 and len(_quantities(clause)) > 2
    return bool(is_step and (later or has_steps or passage.is_broken_off))


def _values(found: list[str], clause: str) -> list[str]:
    """Gives all of a clause's quantities where it only lists them, as in "the roots are 3 and 4"."""
    rest = without_styles(clause).partition(found[0])[2]
    is_list = re.search(",| and ", rest) and not prose_words(rest.replace(" and ", " ")) and " (" not in rest
    return found if is_list and len(found) > 1 else []


def _results(clause: str, formula: str | None) -> list[str]:
    """Gives a clause's quantities, but for those that a calculation in it starts from."""
    found = _quantities(clause, formula)
    if "=" not in clause or "=" in (formula or "") or re.search(r"\d\W*(?:,| and) \W*[a-z] ?=", clause):
        return found
    # The clause is not cut at its last sign, which may stand between dollars.
    return found[-(len(_quantities(clause.rpartition("=")[2], formula)) or 1) :]


def _quantities(text: str, formula: str | None = None) -> list[str]:
    for spelling, plain in _SPELLINGS:
        text = re.sub(spelling, plain, text)
    # A lone variable is an answer only where the reference has no digit either.
    value = r"[\dπ]|\\pi|\\infty|\w\s*[-+=/]" if not formula or re.search(r"\d", formula) else r"\w"
    found = []
    start = 0
    for match in _EXPRESSION.finditer(text):
        expression = match[str(match.lastgroup)].strip().rstrip(".,;")
        if match["bare"] and not _is_compound(expression, formula):
            continue
        if "=" not in (formula or ""):
            expression = expression.rpartition("=")[2].strip()
        found += spelled_numbers(text[start : match.start()])
        if prose_words(expression.replace(" or ", " ")) and "\\" not in expression:
            found += spelled_numbers(expression)
        elif re.search(value, expression):
            found.append(expression)
        start = match.end()
    return found + spelled_numbers(text[start:])


def _is_compound(expression: str, formula: str | None) -> bool:
    """Tells an expression from a plain number, such as (17) or 5/h, and from a unit such as m/s^2."""
    without_units = _UNIT_LETTERS.sub("", expression).strip("()[]{}")
    value = r"[\dπ]|\\[a-z]|\w ?[-+*/^] ?\w" if formula else r"[\dπ]|\\pi|\\infty"
    return bool(re.search(value, without_units)) and only_number(without_units) is None


# ~ Tells whether two quantities are equal: numbers by their value and unit, and mathematics by math-verify.


# Each is the spellings of one unit.
_UNITS = (
    *("seconds?|secs?|s", "minutes?|mins?", "hours?|hrs?|h", "days?", "weeks?", "months?", "years?|yrs?"),
    *("millimet(?:er|re)s?|mm", "centimet(?:er|re)s?|cm", "met(?:er|re)s?|m", "kilomet(?:er|re)s?|km"),
    *("inch(?:es)?", "foot|feet|ft", "yards?|yd", "miles?|mi|mph", "percent|pct"),
    *("milligrams?|mg", "grams?|g", "kilograms?|kg", "ounces?|oz", "pounds?|lbs?"),
    *("millilit(?:er|re)s?|ml", "lit(?:er|re)s?|l", "dollars?|usd", "euros?|eur", "cents?"),
)
_WORD = rf"(?!(?:{SMALL_WORD}|\w+illion|thousand|hundred)\b)[a-z]+\b"
_NUMBER_AND_WORDS = re.compile(
    rf"(?<![\d,.])(-?\d[\d,./]*+(?:e-?\d+)?+)(?<![.,])(?::00)?"
    rf"[ ~\\*$}}°]*+(?:degrees? ?)?+([ap]\.m|{_WORD}(?: {_WORD}){{0,2}})",
    re.I,
)
_BEFORE_A_NUMBER = re.compile(r"(?:about|approximately|around|roughly|rs|usd?|eur|[\W_])*", re.IGNORECASE)
_NAME = re.compile(
    rf"\b(?!(?i:[ap]\.?m|usd|eur|celsius|fahrenheit|kelvin|\w+illion|{'|'.join(_UNITS)})\b)"
    rf"(?:[A-Z][a-z]{{2,}}|[A-Z]\.?[A-Z]+|(?i:{MONTHS}|ad|bce?|ce))\b"
)
_OPERATION = re.compile(r"[\d)] ?(?:[-+*x÷·\N{MULTIPLICATION SIGN}]|\\times|\\cdot|\\div) ?[($]*\d")
_ROUNDED = re.compile(r"\.(?=\d{6})(\d+)")
_ROUNDING = Fraction(2, 10**6)  # of the value, which is what six digits allow


def reference_number(reference: str) -> Fraction | None:
    """Gives the number of a reference such as 18 apples. In Boeing 747 or 7 March, the words are part of the answer."""
    before, *after = re.split(r"(?=\d)|\\[dt]?frac", without_styles(reference), maxsplit=1)
    return only_number(reference) if _BEFORE_A_NUMBER.fullmatch(before) and not _NAME.search("".join(after)) else None


def with_unit(quantity: str, response: str, reference: str) -> str:
    """Adds the words that the response last put after this number, where the reference has such words too."""
    number = only_number(quantity)
    if number is None or not _unit_of(reference) or _unit_of(quantity):
        return quantity
    given = [
        unit for digits, unit in _NUMBER_AND_WORDS.findall(without_styles(response)) if only_number(digits) == number
    ]
    return f"{quantity} {given[-1]}" if given else quantity


@lru_cache(maxsize=2**16)
def are_equal(wanted: str, given: str) -> bool:
    if wanted == given:
        return True
    wanted_number = only_number(wanted)
    given_number = only_number(given if wanted_number is None else re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", given))
    if wanted_number is not None and given_number is not None:
        return _have_one_unit(wanted, given) and _have_one_value(wanted, given, wanted_number, given_number)
    # Arithmetic that is left undone, such as 12 + 7, may only repeat the question.
    if wanted_number is not None and (_OPERATION.search(given) or (" / " in given and wanted_number.denominator == 1)):
        return False
    return are_equivalent(_as_latex(wanted), _as_latex(given))


def _have_one_value(wanted: str, given: str, wanted_number: Fraction, given_number: Fraction) -> bool:
    """A share may be written in per cent, and a decimal of six places or more may be rounded."""
    scales = [100 if "%" in text else 1 for text in (wanted, given)]
    places = min((len(digits) for text in (wanted, given) for digits in _ROUNDED.findall(text)), default=0)
    slack = min(Fraction(1, 10 ** min(places, 12)), _ROUNDING * abs(wanted_number)) if places else 0
    return abs(wanted_number - given_number) <= slack or wanted_number / scales[0] == given_number / scales[1]


def _have_one_unit(wanted: str, given: str) -> bool:
    """Either may leave its unit out. A letter stands for any word that it begins, as N does for newtons."""
    ours, theirs = _unit_of(wanted), _unit_of(given)
    pairs = [sorted((one, other), key=len) for one in ours for other in theirs]
    return not pairs or any(short == long or (len(short) == 1 and long.startswith(short)) for short, long in pairs)


def _unit_of(quantity: str) -> list[str]:
    found = _NUMBER_AND_WORDS.search(without_styles(quantity))
    words = found[2].lower().replace(".", "").split() if found else []
    known = [unit for word in words for unit in _UNITS if re.fullmatch(unit, word)]
    return known[:1] or [re.sub(r"(?<=\w\w)(?:ie|e|y)?s?$", "", word, count=1) for word in words]


def _as_latex(text: str) -> str:
    number = only_number(text)
    if number is not None and not re.fullmatch(r"-?\d*\.\d+", text):  # math-verify allows for a decimal's rounding
        return rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    latex = re.sub(r"(?:√|(?<!\\)sqrt)\s*(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text.strip("$ "))
    return re.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", latex)
