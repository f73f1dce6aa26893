"""Reads the words and numbers of a text, as people and models write them."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_WORD_CHARACTER = "[0-9A-Za-z_\u00c0-\u024f\u0370-\u052f]"  # in the scripts that put spaces between words
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # each of these characters counts as a word
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp"
_TIMES_A_POWER = r" ?(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10(?:\^|\*\*)\{?(-?\d{1,3})(?!\d)\}?"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\w))?"
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# A dash after a word, a number or a bracket is a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\]%-])-\\?[$€£]?)?(?:(?<![\w.])|(?!\.))(?:(?P<whole>\d+) (?=\d{1,2}/\d))?"
    rf"(?P<top>{_DIGITS})(?:/(?P<bottom>\d+)(?![\d.,]?\d))?(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?:[a-fi-knp-ru-z]| ?π)(?![^\W\d])")  # the other letters are units too
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# These languages part thousands by a full stop.
_EUROPEAN = re.compile(r"\b(?:und|sind|ist|der|das|es|el|los|las|que|sono|não)\b")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:(?:(?:[ \u00a0\u2009\u202f]|\\,)\d{3})+|(?:\.\d{3}){2,})(?![\d/])")
# Each rewrites LaTeX or typography as `_NUMBER` reads it.
_SPELLINGS: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"\{,\}|,\\! ?", ","),
    (rf"(?<=\d){_TIMES_A_POWER}", r"e\1"),
    (rf"(?i)(?<=\d)(?:[ ~]|\\[ ,;])*+({'|'.join(_SCALES)})\b", lambda scale: f" {scale[1].lower()}"),
    (r"\^\{?\\circ\}?", "°"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    (r"(?<=[A-Za-z}])\^\{?-?\d\}?|(?<=[A-Za-z])(?:/|·| ?\\cdot ?)(?=[A-Za-z])", " "),  # as in m/s^2
)
_AROUND_A_NUMBER = re.compile(r"(?:[^\W\d]|[\s$€£%°.:*~]|\\[$%, ])*")
_CHANGES_A_NUMBER = re.compile(rf"\b(?:{FUNCTIONS}|pi|root|negative|minus|not|than)\b")
_MOST_WORDS = 4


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
    if re.match(_WORD_CHARACTER, wanted[0]):
        pattern = rf"(?<!{_WORD_CHARACTER}){pattern}"
    if wanted[0].isdigit():
        pattern = rf"(?<!\d[.,])(?<!\s-)(?<!^-){pattern}"
    if re.match(_WORD_CHARACTER, wanted[-1]):
        pattern += rf"(?!{_WORD_CHARACTER})"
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


def overlap_f1(given: Sequence[str], wanted: Sequence[str]) -> float:
    shared = sum((Counter(given) & Counter(wanted)).values())
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0


@lru_cache(maxsize=1024)
def only_number(text: str) -> Fraction | None:
    """The number that a text is, with its unit or a few words at most. 2k and 6\\pi are no such texts."""
    text = _plain(without_styles(text).strip())
    if len(text.split()) > _MOST_WORDS or "\n" in text or _CHANGES_A_NUMBER.search(text):
        return None
    match = _NUMBER.search(text)
    if match is None or text[: match.start()][-1:].isalpha() or _VARIABLE.match(text, match.end()):
        return None
    return _value(match) if _AROUND_A_NUMBER.fullmatch(text[: match.start()] + text[match.end() :]) else None


def without_styles(text: str) -> str:
    """Takes text out of \\text{} and the like."""
    count = 1
    while count:
        text, count = _STYLED.subn(r"\1", text)
    return text


def spelled_numbers(text: str) -> list[str]:
    return [match[0] for match in re.finditer(f"{_NUMBER.pattern}%?", _plain(text))]


def with_plain_digits(text: str) -> str:
    """Writes 1 200 and 1.200.000 without their gaps, and typographers' powers and minus signs as they are typed."""
    if _EUROPEAN.search(text):
        text = re.sub(r"(?<![\d.,])([1-9]\d{0,2})\.(\d{3})(?![.\d]\d|\d)", r"\1\2", text)
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_RAISED)}}}", text)
    return _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text))


def numbers_in(text: str) -> list[Fraction]:
    values = map(_value, _NUMBER.finditer(_plain(text)))
    return [value for value in values if value is not None]


@lru_cache(maxsize=1024)
def bare_number(text: str) -> Fraction | None:
    """The number, if the text is nothing else."""
    match = _NUMBER.fullmatch(_plain(text))
    return _value(match) if match else None


def _mark_or_space(symbol: re.Match[str]) -> str:
    """Keeps a combining mark, such as a vowel sign of Hindi, which \\w does not take for part of a word."""
    return symbol[0] if unicodedata.category(symbol[0]).startswith("M") else " "


def _plain(text: str) -> str:
    text = with_plain_digits(text)
    for spelling, plain in _SPELLINGS:
        text = re.sub(spelling, plain, text)
    return text


def _value(match: re.Match[str]) -> Fraction | None:
    def part(name: str) -> Fraction:
        return Fraction(Decimal((match[name] or "0").replace(",", "")))

    if match["bottom"] and not part("bottom"):
        return None
    value = (part("whole") + part("top") / (part("bottom") or 1)) * _SCALES.get(match["scale"], 1)
    return -value if match["minus"] else value
