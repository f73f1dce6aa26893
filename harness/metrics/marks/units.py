"""The words beside a number: units, which an answer may leave out, and names, which it may not."""

import re
from fractions import Fraction

from harness.metrics.numbers import only_number, without_styles
from harness.metrics.words import MONTHS

# Each is the spellings of one unit.
_UNITS = (
    *("seconds?|secs?", "minutes?|mins?", "hours?|hrs?", "days?", "weeks?", "months?", "years?|yrs?"),
    *("millimet(?:er|re)s?|mm", "centimet(?:er|re)s?|cm", "met(?:er|re)s?|m", "kilomet(?:er|re)s?|km"),
    *("inch(?:es)?", "foot|feet|ft", "yards?|yd", "miles?|mi"),
    *("milligrams?|mg", "grams?|g", "kilograms?|kg", "ounces?|oz", "pounds?|lbs?"),
    *("millilit(?:er|re)s?|ml", "lit(?:er|re)s?|l", "gallons?"),
    *("celsius", "fahrenheit", "kelvin"),
    *("dollars?|usd", "euros?|eur", "cents?", r"a\.?m", r"p\.?m"),
)
_ANY_UNIT = rf"(?:{'|'.join(_UNITS)})\b"
_NUMBER_WITH_UNIT = re.compile(
    rf"(?<![\d,.])(-?\d[\d,./]*+)(?::00)?[\s*$}}]*+(?:degrees (?=[cf]))?({_ANY_UNIT})", re.IGNORECASE
)
_BEFORE_A_NUMBER = re.compile(r"(?:about|approximately|around|roughly|rs|usd?|eur|[\W_])*", re.IGNORECASE)
_NAME = re.compile(rf"\b(?:[A-Z][a-z]{{2,}}|[A-Z]\.?[A-Z]+|(?i:{MONTHS}|ad|bce?|ce))\b")


def reference_number(reference: str) -> Fraction | None:
    """Gives the number of a reference such as 18 apples. In Boeing 747 or 7 March, the words are part of the answer."""
    number = only_number(reference)
    if number is None:
        return None
    before, *after = re.split(r"(?=\d)|\\[dt]?frac", without_styles(reference), maxsplit=1)
    words = re.sub(rf"\b{_ANY_UNIT}|\b\w+illion\b", "", "".join(after), flags=re.IGNORECASE)
    return number if _BEFORE_A_NUMBER.fullmatch(before) and not _NAME.search(words) else None


def with_unit(quantity: str, response: str, reference: str) -> str:
    """Adds the unit that the response last gave this number, where the reference has a unit too."""
    number = only_number(quantity)
    if number is None or _unit_of(reference) is None or _unit_of(quantity) is not None:
        return quantity
    pairs = _NUMBER_WITH_UNIT.findall(without_styles(response))
    given = [unit for digits, unit in pairs if only_number(digits) == number]
    return f"{quantity} {given[-1]}" if given else quantity


def have_different_units(one: str, other: str) -> bool:
    return len({_unit_of(one), _unit_of(other)} - {None}) > 1


def _unit_of(quantity: str) -> str | None:
    found = _NUMBER_WITH_UNIT.search(without_styles(quantity))
    return next(unit for unit in _UNITS if re.fullmatch(unit, found[2], re.IGNORECASE)) if found else None
