"""Answers that are numbers or mathematics. A number that is part of an expression does not count alone.

Numbers are compared by their value and unit, and mathematics by math-verify.
"""

import re
from fractions import Fraction
from functools import lru_cache

from harness.metrics.marks.algebra import are_equivalent
from harness.metrics.marks.commitments import DISPLAYED, SMALL_WORD, Passage, asserted, prose_words, sentences
from harness.metrics.parsing import (
    FUNCTIONS,
    MONTHS,
    numbers_in,
    only_number,
    spelled_numbers,
    with_plain_digits,
    without_styles,
)

# The grammar of an expression in running text, from its smallest parts up.
_DIGITS = (
    r"(?:\\?[$€£])?"
    r"(?:\d++(?:(?:,\\! ?|,|\{,\}|\\,)\d{3}(?!\d))*+(?:\.\d++)?"  # 1,200.5, also with LaTeX's commas
    r"|(?<!\.)\.\d++)%?"  # .5
)
_FUNCTION = rf"(?:√|\\sqrt|\\[dt]?frac|(?:{FUNCTIONS})(?![a-z])) ?"
_COMMAND = r"\\(?!text|mbox|math|box|end)[a-z]++"
_VARIABLE = r"(?<![A-Za-z])(?!a [a-z]{2})[a-z](?![A-Za-z'])"  # a lone letter, but not the article
_SYMBOL = rf"{_DIGITS}|{_FUNCTION}|π|pi\b|{_COMMAND}|{_VARIABLE}"


def _bracketed(depth: int) -> str:
    inner = f"|{_bracketed(depth - 1)}" if depth else ""
    return rf"[(\[{{](?:{_SYMBOL}|[-+*/^,. \N{{MULTIPLICATION SIGN}}]{inner})++[)\]}}]"


_MATRIX_OR_SET = r"\\begin\{\wmatrix\}.{1,500}?\\end\{\wmatrix\}|\\\{[^\n]{1,200}?\\\}"
_FACTOR = rf"(?:{_MATRIX_OR_SET}|{_SYMBOL}|{_bracketed(2)})"
_JOINT = r"\^-?|(?<=\d)(?:[:_,]|\*\*)(?=[\d{])| (?=√|π|pi\b|sqrt|\\(?:sqrt|pi|[dt]?frac))"  # 2^-1, 3:4, 2 pi
_TERM = rf"(?:-|± ?|\\pm ?)?{_FACTOR}(?:{_JOINT}|{_FACTOR})*+"
_OPERATOR = r" ?(?:[-+*/±÷·\N{MULTIPLICATION SIGN}]|\\(?:times|cdot|div|pm|cup)) ?| x (?=\$?\d)|,? or "
_BARE = rf"(?<![A-Za-z\d_\\^])(?P<bare>{_TERM}(?:(?:{_OPERATOR}){_TERM})*+)"
# As in pandoc, these dollars are not prices.
_IN_DOLLARS = r"(?<![\\\d])\$(?P<dollars>[^\s$](?:[^$\n]*[^\s$\\])?)\$(?!\d)"
_EXPRESSION = re.compile(f"{DISPLAYED}|{_IN_DOLLARS}|{_BARE}", re.DOTALL)

# A text is rewritten by these before its expressions are looked for.
_ENDS_A_GUESS = r"(?:\$|\\\)|\*\*| [a-z]+)?"  # a delimiter or a unit
_BEGINS_A_GUESS = r"(?:maybe |perhaps |possibly )?(?:\$(?=[^$]*\$)|\\\(|\*\*)?(?:[a-z] ?= ?)?"
_RULED_OUT = r"(?:\bnot|n't|\b(?:rather|more|less|fewer|greater) than|\binstead of)(?: be)?"
_SPELLINGS = (
    (r"\bsquare root of ", "√"),
    (rf"(?<=\d):00\b|(?i:{MONTHS}) \d\d?,(?= \d{{4}})", ""),  # leaves the hour of a time, and the year of a date
    (r"\bbetween (\S+) and ", r"\1 or "),
    (f"{_ENDS_A_GUESS},? or {_BEGINS_A_GUESS}", " or "),  # "3 cm, or maybe x = 4" becomes "3 or 4"
    (rf"{_RULED_OUT} \**-?{_DIGITS}", ""),
)

_UNIT_LETTERS = re.compile(r"/?(?<![A-Za-z\\])[ghlmst](?:\^\{?\d\}?)?(?![A-Za-z])")
_FILLER = r"[^\w•]|(?i:about|around|just|therefore|thus|then|also|indeed|still|equal to|either|between|\w{3,}ly)\b"
_OPENS_WITH_QUANTITY = re.compile(
    rf"(?:{_FILLER})*?(?:[\d√π]|\\[a-z]|(?:{FUNCTIONS})\b|(?:the )?square root|[A-Za-z] ?[-+=^(])"
)
_BOLD = re.compile(r"\*\*(?=\S)([^*]*[^*:\s])\*\*(?!:)")
_IN_BRACKETS = re.compile(r"(?<=[a-z*]) \([^()]*\)")
# These add detail to a result, as in "3 bolts: 2 blue and 1 white", unless they lead to another.
_SIDE_REMARK = re.compile(
    r"(?: after| during| from| out of|, where|, in the|, \d+ of|, which(?=.* than)|:(?=.*(?:,| and) )| ≈) "
    r"(?!.*(?:=|\b(?:so|total|get|gives|leaves|has|have|to \W*\d)\b))(?!.*\b(?:is|are) \W*\d+\W*$)"
)
_STEP = re.compile(r"\b(?:is|are|was|were)\b|\d[^=]*=|\d ?[-+*x] ?\d")  # a verb, an equation or arithmetic
_UNFINISHED = re.compile(r"[-+/^=]$|^\D*[(\[{][^)\]}]*$")  # it ends in a sign, or leaves a bracket open
_DELIMITER = re.compile(r"[$•]|\\[(\[]")
_SEVERAL_EQUATIONS = re.compile(r"\d\W*(?:,| and) \W*[a-z] ?=")  # x = 3 and y = 4
_MOST_UNIT_WORDS = 3

# Each is the spellings of one unit.
_UNITS = (
    *("seconds?|secs?|s", "minutes?|mins?", "hours?|hrs?|h", "days?", "weeks?", "months?", "years?|yrs?"),
    *("millimet(?:er|re)s?|mm", "centimet(?:er|re)s?|cm", "met(?:er|re)s?|m", "kilomet(?:er|re)s?|km"),
    *("inch(?:es)?", "foot|feet|ft", "yards?|yd", "miles?|mi|mph", "percent|pct"),
    *("milligrams?|mg", "grams?|g", "kilograms?|kg", "ounces?|oz", "pounds?|lbs?"),
    *("millilit(?:er|re)s?|ml", "lit(?:er|re)s?|l", "dollars?|usd", "euros?|eur", "cents?"),
)
_UNIT_WORD = rf"(?!(?:{SMALL_WORD}|\w+illion|thousand|hundred)\b)[a-z]+\b"
_NUMBER_AND_WORDS = re.compile(
    rf"(?<![\d,.])(-?\d[\d,./]*+(?:e-?\d+)?+)(?<![.,])(?::00)?"
    rf"[ ~\\*$}}°]*+(?:degrees? ?)?+([ap]\.m|{_UNIT_WORD}(?: {_UNIT_WORD}){{0,2}})",
    re.I,
)
_BEFORE_A_NUMBER = re.compile(r"(?:about|approximately|around|roughly|rs|usd?|eur|[\W_])*", re.IGNORECASE)
# A capitalised word or a month that is no unit.
_NAME = re.compile(
    rf"\b(?!(?i:[ap]\.?m|usd|eur|celsius|fahrenheit|kelvin|\w+illion|{'|'.join(_UNITS)})\b)"
    rf"(?:[A-Z][a-z]{{2,}}|[A-Z]\.?[A-Z]+|(?i:{MONTHS}|ad|bce?|ce))\b"
)
_OPERATION = re.compile(r"[\d)] ?(?:[-+*x÷·\N{MULTIPLICATION SIGN}]|\\times|\\cdot|\\div) ?[($]*\d")
_LONG_DECIMAL = re.compile(r"\.(?=\d{6})(\d+)")
_ROUNDING = Fraction(2, 10**6)  # of the value, which is what six digits allow


def read_quantity(passage: Passage, prompt: str, formula: str | None) -> list[str]:
    """The quantities that open a passage, or else its last result. `formula` is a reference that is no number."""
    passage = passage._replace(text=with_plain_digits(passage.text))
    if passage.is_set_apart and ("\\" in passage.text or not _has_prose(passage.text)):
        return passage.text.strip().split(" or ")
    opening = asserted(passage.opening).lstrip("*` ").rstrip("*`.,! ")
    if passage.is_broken_off and _UNFINISHED.search(opening):
        return []
    if passage.is_final or not _is_working(opening, passage):
        found = _first_result(opening, formula)
        if found:
            return found
    results = (_last_result(sentence, prompt, formula, passage.is_cut) for sentence in passage.conclusions())
    return next(filter(None, results), [])


def reference_number(reference: str) -> Fraction | None:
    """The number of a reference such as 18 apples. In Boeing 747 or 7 March, the words are part of the answer."""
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


def _first_result(clause: str, formula: str | None) -> list[str]:
    """The quantity or the list that a clause opens with. A clause without words is a formula as it stands."""
    if formula and clause and not _DELIMITER.search(clause) and not prose_words(clause):
        return clause.split(" or ")
    found = _results(clause, formula) if _OPENS_WITH_QUANTITY.match(clause) else []
    return found if not found or _is_list(found, clause) else found[0].split(" or ")


def _last_result(sentence: str, prompt: str, formula: str | None, is_cut: bool) -> list[str]:
    """The list or the last quantity of a sentence. Bold ones count first, and so do those that the prompt lacks."""
    clause = _main_clause(sentence, formula)
    found = _results(clause, formula)
    if not found or _is_list(found, clause):
        return found
    bold = [quantity for span in _BOLD.findall(clause) for quantity in _results(span, formula) if quantity in found]
    if len(found) == 1 and not is_cut:  # whatever the prompt has, and a long one is slow to search
        return found[0].split(" or ")
    new = [quantity for quantity in bold or found if only_number(quantity) not in _given(prompt)]
    if is_cut and not new and not bold:  # working that was cut short has only repeated the question
        return []
    return (new or bold or found)[-1].split(" or ")


def _main_clause(sentence: str, formula: str | None) -> str:
    """Drops what is in brackets and a side remark, as far as a quantity is left."""
    unbracketed = sentence if formula else _IN_BRACKETS.sub("", sentence)
    clauses = (_SIDE_REMARK.split(unbracketed)[0], unbracketed)
    return next((clause for clause in clauses if _results(clause, formula)), sentence)


@lru_cache(maxsize=1)
def _given(prompt: str) -> set[Fraction]:
    return set(numbers_in(prompt))


def _is_working(clause: str, passage: Passage) -> bool:
    """Tells "16 eggs are laid" and "16 - 7 = 9", with more to come, from "18 dollars a day"."""
    later = [sentence for sentence in sentences(passage.text)[1:] if _quantities(asserted(sentence))]
    is_step = prose_words(clause) > _MOST_UNIT_WORDS or _STEP.search(clause)
    has_steps = prose_words(clause) > 0 and len(_quantities(clause)) > 2
    return bool(is_step and (later or has_steps or passage.is_broken_off))


def _is_list(found: list[str], clause: str) -> bool:
    """Tells whether a clause only lists its quantities, as in "the roots are 3 and 4"."""
    rest = without_styles(clause).partition(found[0])[2]
    is_joined = "," in rest or " and " in rest
    return len(found) > 1 and is_joined and " (" not in rest and not prose_words(rest.replace(" and ", " "))


def _has_prose(text: str) -> bool:
    return prose_words(text.replace(" or ", " ")) > 0


def _results(clause: str, formula: str | None) -> list[str]:
    """A clause's quantities, but for those that a calculation in it starts from."""
    found = _quantities(clause, formula)
    if "=" not in clause or "=" in (formula or "") or _SEVERAL_EQUATIONS.search(clause):
        return found
    # The clause is not cut at its last sign, which may stand between dollars.
    return found[-(len(_quantities(clause.rpartition("=")[2], formula)) or 1) :]


@lru_cache(maxsize=64)  # several rules look at one clause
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
        if _has_prose(expression) and "\\" not in expression:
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


def _have_one_value(wanted: str, given: str, wanted_number: Fraction, given_number: Fraction) -> bool:
    """A share may be written in per cent, and a decimal of six places or more may be rounded."""
    scales = [100 if "%" in text else 1 for text in (wanted, given)]
    places = min((len(digits) for text in (wanted, given) for digits in _LONG_DECIMAL.findall(text)), default=0)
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
