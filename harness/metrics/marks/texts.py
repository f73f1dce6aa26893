"""Answers that are a few words."""

import re

from harness.metrics.numbers import without_styles
from harness.metrics.stated import framed, said
from harness.metrics.words import bare, places_of, spaced

_MOST_WORDS = 5
_MOST_UNSPACED = 12  # characters, in a script without spaces
# The answers to a closed question. A response that has one of them often has the other too.
_VERDICTS = (("yes", "no", "maybe"), ("true", "false"), ("valid", "invalid"), ("positive", "negative", "neutral"))
_DENIAL = re.compile(r"(?:\bnot|n't|\bnever|\brather than|\binstead of)(?: (?:in|a|an|the|be))* \W*$")
_ARTICLE = re.compile(r"^(?:the|an?) (?=\S)", re.IGNORECASE)


def is_short(reference: str) -> bool:
    """Tells a short answer from a sentence, which can be right in other words."""
    words = reference.split()
    if not words or "\n" in reference or len(words) > _MOST_WORDS:
        return False
    if re.search("[\u0e00-\u0e7f\u3040-\u9fff]", reference):
        return len(reference) <= _MOST_UNSPACED and reference[-1] not in "。\uff01\uff1f"
    return len(words) < 3 or not re.search(r"[^\W\dA-Z]{3}[.!?]$|[!?]$", reference)


def extract(response: str, wanted: str) -> str | None:
    stated = framed(response)
    text = next(iter(said(response)), response) if stated is None else without_styles(stated)
    verdicts = next((group for group in _VERDICTS if normalised(wanted) in group), None)
    if verdicts is None:
        return bare(text) or None
    given = [(place, verdict) for verdict in verdicts for place in _affirmed(text, verdict)]
    if not given:
        return None
    # A verdict opens a response, or else closes it.
    opens = not re.search(r"\w", spaced(text)[: min(given)[0]])
    return min(given)[1] if opens else max(given)[1]


def normalised(text: str) -> str:
    return _ARTICLE.sub("", bare(text)).casefold()


def affirms(text: str, wanted: str) -> bool:
    """Tells whether a text has these words, other than straight after "not"."""
    return bool(_affirmed(text, _ARTICLE.sub("", bare(wanted))))


def _affirmed(text: str, wanted: str) -> list[int]:
    text = spaced(text)
    return [place for place in places_of(wanted, text) if not _DENIAL.search(text[max(0, place - 30) : place].lower())]
