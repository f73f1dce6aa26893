"""Answers that are a few words."""

import re

from harness.metrics.numbers import without_styles
from harness.metrics.stated import delimited_answer, statements_in
from harness.metrics.words import MONTHS, bare, places_of, spaced

_MOST_WORDS = 5
_MOST_UNSPACED = 12  # characters, in a script without spaces
_DENIAL = re.compile(
    r"(?:\bnot|\bcannot|n['\N{RIGHT SINGLE QUOTATION MARK}]t|\bnever|\bneither|\bnor|\brather than|\binstead of)\**"
    r"(?: (?:in|a|an|the|be|option|choice|(?!only)\w+ly))* [^\w.,;:!?\n]*\Z",
    re.IGNORECASE,
)
_LONGEST_DENIAL = 40  # characters
_LIST_ITEM = re.compile(r"(?:1[.)]|[-•]) ")
_DAY_FIRST = re.compile(rf"\b(\d\d?) (?:of )?({MONTHS})\b", re.IGNORECASE)
_ARTICLE = re.compile(r"^(?:the|an?) (?=\S)", re.IGNORECASE)


def is_short(reference: str) -> bool:
    """Tells a short answer from a sentence, which can be right in other words."""
    words = reference.split()
    if not words or "\n" in reference or len(words) > _MOST_WORDS:
        return False
    if re.search("[\u0e00-\u0e7f\u3040-\u9fff]", reference):
        return len(reference) <= _MOST_UNSPACED and reference[-1] not in "。\uff01\uff1f"
    return len(words) < 3 or not re.search(r"[^\W\dA-Z]{3}[.!?]$|[!?]$", reference)


def answering_part(response: str) -> str:
    """Gives the part of a response that is to hold its answer."""
    stated = delimited_answer(response)
    if stated is not None:
        return without_styles(stated)
    statement = next(iter(statements_in(response)), None)
    if statement is None:
        return response
    words = len(statement.line.split())
    is_sentence = words > _MOST_WORDS or (words > 2 and statement.line.endswith((".", "!", "?")))
    goes_on = statement.line.endswith(":") or _LIST_ITEM.match(statement.line)
    return statement.text if goes_on or (is_sentence and statement.may_open_working) else statement.line


def extract(response: str) -> str | None:
    return bare(answering_part(response)) or None


def normalised(text: str) -> str:
    return _ARTICLE.sub("", bare(text)).casefold()


def affirms(text: str, wanted: str) -> bool:
    """Tells whether a text has these words, other than straight after "not". A date may be in either order."""
    wanted = _ARTICLE.sub("", bare(wanted))
    text = spaced(text)
    return _holds(text, wanted) or _holds(_month_first(text), _month_first(wanted))


def is_denied(text: str, place: int) -> bool:
    return bool(_DENIAL.search(text[max(0, place - _LONGEST_DENIAL) : place]))


def _holds(text: str, wanted: str) -> bool:
    return any(not is_denied(text, place) for place in places_of(wanted, text))


def _month_first(text: str) -> str:
    """Writes "7th of March, 1973" as "March 7 1973". Other commas between words go too."""
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|,(?= )", "", text)
    return _DAY_FIRST.sub(r"\2 \1", text)
