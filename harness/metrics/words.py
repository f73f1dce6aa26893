"""Compares texts word by word."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_WORD = "[0-9A-Za-z_\u00c0-\u024f\u0370-\u052f]"  # in the scripts that put spaces between words
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # each of these characters counts as a word
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def spaced(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def bare(text: str) -> str:
    """Strips the quotes, emphasis and full stop around a text. Other marks may be the answer's own, as in -5 or C++."""
    text = spaced(text)
    return text.lstrip("\"'`*“ ").rstrip("\"'`*”.!。 ") or text


def places_of(wanted: str, text: str) -> list[int]:
    """Finds whole words or a whole number in a text: 4 is not in 42, 4.5 or -4."""
    if not wanted:
        return []
    pattern = re.escape(wanted)
    if re.match(_WORD, wanted[0]):
        pattern = rf"(?<!{_WORD}){pattern}"
    if wanted[0].isdigit():
        pattern = rf"(?<!\d[.,])(?<!\s-)(?<!^-){pattern}"
    if re.match(_WORD, wanted[-1]):
        pattern += rf"(?!{_WORD})"
    if wanted[-1].isdigit():
        pattern += r"(?![.,]\d)"
    flags = re.IGNORECASE if len(wanted) > 1 else 0  # the choice A is not the word a
    return [match.start() for match in re.finditer(pattern, text, flags)]


def squad_words(text: str) -> list[str]:
    """Splits a text as SQuAD's script does: in lower case, without punctuation or articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def rouge_words(text: str) -> list[str]:
    """Splits a text as rouge-score does, but keeps the letters of every script."""
    text = re.sub(r"[^\w\s]|_", _mark_or_space, spaced(text).lower())
    return re.findall(rf"[{_UNSPACED}]|\w[^\s{_UNSPACED}]*", text)


def _mark_or_space(symbol: re.Match[str]) -> str:
    """Keeps a combining mark, such as a vowel sign of Hindi, which \\w does not take for part of a word."""
    return symbol[0] if unicodedata.category(symbol[0]).startswith("M") else " "


def overlap_f1(given: Sequence[str], wanted: Sequence[str]) -> float:
    shared = sum((Counter(given) & Counter(wanted)).values())
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0
