"""Answers that are a few words, or items in an order: brackets, numbers, or words that were to be sorted."""

import itertools
import re
import string
from collections.abc import Iterator
from functools import lru_cache

from harness.metrics.marks.commitments import SMALL_WORD, Passage, asserted, is_denied, sentences
from harness.metrics.parsing import MONTHS, bare, places_of, spaced, without_styles

_MOST_WORDS = 5
_MOST_UNSPACED = 12  # characters, in a script without spaces
_DAY_FIRST = re.compile(rf"\b(\d\d?) (?:of )?({MONTHS})\b", re.IGNORECASE)
_ARTICLE = re.compile(r"^(?:the|an?) (?=\S)", re.IGNORECASE)
_WORD = rf"(?!(?i:{SMALL_WORD})\b)[A-Za-z\u00c0-\u052f][\w']*"
_NAME = rf"(?=[A-Z\u00c0-\u00de\u0400-\u042f]){_WORD}"
# The word in front of a mention and the one behind it, where they belong to it. A noun's may be a verb, and does not.
_BESIDE_A_NAME = (re.compile(rf"\b({_NAME})[ -]$"), re.compile(rf"^[ -]({_NAME}|[IVX]+\b)"))
_BESIDE_A_NOUN = (
    re.compile(rf"(?:^|[.:] |\b(?i:an?|the|is|was|are) )({_WORD})[ -]$"),
    re.compile(rf"^[ -]({_WORD})(?=[.,;]|$)"),
)
_NEAR = 100  # characters
_ITEM = rf"(?:(?i:the|an?|maybe|perhaps|possibly) )?{_WORD}(?: {_WORD})?"
_GUESSES = re.compile(
    rf"(?:^|\b(?:is|was|be|either|maybe|perhaps):? ){_ITEM}(?:(?:, {_ITEM})*,? or {_ITEM}|(?:[,;] {_ITEM}){{2,}})$",
    re.IGNORECASE,
)
_REMARK = re.compile(r", (?:which|who|an?) [^,]* (?:of|with|to|from|near) [^,]*")
_ONLY_DENIES = re.compile(r"(?:\bnot|n't) (?!.*(?:[,;]| but ))")
_PREAMBLE = re.compile(r"(?:sure|okay|ok|well|hmm|certainly|of course|good question|let)\b|.*[:!]$", re.IGNORECASE)

_BRACKETS = re.compile(r"[()\[\]{}<>\s]+")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_NUMBERS = re.compile(rf"{_NUMBER.pattern}(?:(?:, ?| ){_NUMBER.pattern})+")
_AROUND_A_WORD = string.punctuation.replace("-", "") + "•“”"
_ONE_ITEM_LINES = re.compile(r"(?:^[-•* \t]*+[^\s:]+[ \t]*(?:\n+|\Z)){2,}", re.MULTILINE)


def is_short(reference: str) -> bool:
    """Tells a short answer, or a list of names, from a sentence, which can be right in other words."""
    words = reference.split()
    if re.search("[\u0e00-\u0e7f\u3040-\u9fff]", reference):
        return len(reference) <= _MOST_UNSPACED and reference[-1] not in "。\uff01\uff1f"
    if not words or "\n" in reference or (len(words) > 2 and re.search(r"[^\W\dA-Z]{3}[.!?]$|[!?]$", reference)):
        return False
    items = reference.split(", ")
    return len(words) <= _MOST_WORDS or all(len(item.split()) <= _MOST_WORDS and not item.islower() for item in items)


def normalised(text: str) -> str:
    return _ARTICLE.sub("", _plain(text)).casefold()


def read_text(passage: Passage, wanted: str, prompt: str) -> list[str]:
    """The reference where the passage offers it as a whole answer, and else what it offers in its place."""
    items = [_ARTICLE.sub("", item) for item in re.split(", | and " if ", " in wanted else "\n", _plain(wanted))]
    if _asks_why(prompt):  # so the reason is the answer
        passage = passage._replace(text=passage.text.replace(" because ", " as "))
    lines = sentences(passage.text)
    bullets = [line for line in lines if re.match(r"[-•*] ", line) and len(line.split()) <= _MOST_WORDS]
    if len(bullets) > len(items) and len(lines) <= len(bullets) + 1:
        return bullets
    said = list(passage.conclusions())[::-1]
    if passage.is_set_apart or len(lines) == 1 or (len(items) == 1 and _opens_with_answer(passage, wanted, prompt)):
        said = [asserted(passage.text if passage.is_set_apart else passage.opening)]
    said = [_REMARK.sub("", sentence) for sentence in map(_plain, said) if sentence]
    mentions = [(item, phrase) for item in items for phrase in _phrases(". ".join(said), item, items, prompt)]
    if all((item, [item]) in mentions for item in items):
        return [wanted]
    others = [phrase for item, phrase in mentions if phrase != [item]]
    if others:
        return others[-1]
    offered = next((one for one in said if not _PREAMBLE.match(one) and not _ONLY_DENIES.search(one)), "")
    return offered.split() if not offered or _GUESSES.search(offered) else [offered]


def is_named(text: str, wanted: str) -> bool:
    item = _ARTICLE.sub("", _plain(wanted))
    return any(len(phrase) > 1 or phrase == [item] for phrase in _phrases(_plain(text), item, [item], ""))


@lru_cache(maxsize=16)
def is_sequence(reference: str, prompt: str) -> bool:
    """Words are a sequence where the prompt has them side by side, but only in another order."""
    if _BRACKETS.fullmatch(reference) or _NUMBERS.fullmatch(reference):
        return True
    items = _words(reference)
    words = _words(prompt) if len(items) > 1 and "\n" not in reference else []
    windows = [words[start : start + len(items)] for start, word in enumerate(words) if word in items]
    return items not in windows and sorted(items) in map(sorted, windows)


def read_sequence(passage: Passage, wanted: str) -> list[str]:
    """The last run of such items that is as long as the reference, or else the longest."""
    items = items_of(wanted)
    form = _BRACKETS if _BRACKETS.fullmatch(wanted) else _NUMBER if _NUMBERS.fullmatch(wanted) else None
    text = _ONE_ITEM_LINES.sub(lambda lines: " ".join(lines[0].split()) + "\n", "\n".join(sentences(passage.body)))
    runs: list[tuple[int, bool, int, list[str]]] = []  # its length, whether it ends its clause, its place, its items
    for clause in re.split(r"[.:!?]\**(?:\s|$)|\n", text):
        tokens = _brackets(clause) if form is _BRACKETS else _words(clause)
        tokens = [token for token in tokens if token not in ("and", "or") or token in items]
        end = 0
        matches = [bool(form.fullmatch(token)) if form else token in items for token in tokens]
        for are_items, group in itertools.groupby(matches):
            start, end = end, end + len(list(group))
            if are_items:
                run = tokens[start:end] if form else tokens[start:]  # the model may have added words to the list
                runs.append((min(end - start, len(items)), end == len(tokens), len(runs), run))
    return [(", " if "," in wanted else " ").join(max(runs)[-1])] if runs else []


def items_of(sequence: str) -> list[str]:
    return _brackets(sequence) if _BRACKETS.fullmatch(sequence.replace(",", "")) else _words(sequence)


@lru_cache(maxsize=1)
def _asks_why(prompt: str) -> bool:
    return bool(re.search(r"\b[Ww]hy\b", prompt))


def _opens_with_answer(passage: Passage, wanted: str, prompt: str) -> bool:
    """Tells whether the first sentence settles it, as "Bergen" and "The capital is Bergen" do."""
    opening = _plain(asserted(passage.opening))
    is_bare = len(opening.split()) <= _MOST_WORDS and not re.search(rf"\b{SMALL_WORD}\b", normalised(opening))
    named = re.search(rf"\b(?:is|was|by) (?:the )?({_NAME}(?: {_NAME})*)$", opening)
    has_new_name = named is not None and not wanted.islower() and named[1] not in prompt
    return bool(opening) and not _PREAMBLE.match(passage.opening) and (passage.is_final or is_bare or has_new_name)


def _phrases(text: str, item: str, items: list[str], prompt: str) -> Iterator[list[str]]:
    """Yields each mention of an item with the words that belong to it, or with the other guesses that it stands among.

    A word of the prompt adds nothing, as in "the River Severn" for "Which river?".
    """
    for start in places_of(item, text):
        if is_denied(text, start, start + len(item)):
            continue
        end = start + len(item)
        before = text[max(0, start - _NEAR) : start]
        after = text[end : end + _NEAR]
        is_name = not text[start:end].islower() and not item.islower()
        front, back = _BESIDE_A_NAME if is_name else _BESIDE_A_NOUN
        words = [*front.findall(before), item, *back.findall(after)]
        phrase = " ".join(word for word in words if word is item or not places_of(word, prompt))
        rivals = _rivals(before, after, _NAME if is_name else _WORD)
        yield [phrase, *(rival for rival in rivals if not places_of(rival, ", ".join(items)))]


def _rivals(before: str, after: str, word: str) -> list[str]:
    """The others in the list that a mention stands in. One comma makes no list, as in "Oslo, Norway"."""
    other = rf"(?:maybe |perhaps )?(?:the |an? )?\b{word}(?: {word})?"
    joint = "(?:,? or |/|[,;] |,? and )" if word is _NAME else "(?:,? or |/|[,;] )"
    ends = "" if word is _NAME else "(?=[.,;]|$)"
    earlier = re.search(rf"(?:{other}{joint})+(?:maybe |perhaps )?(?:the |an? )?$", before)
    later = re.match(rf"(?:{joint}{other})+{ends}", after)
    around = "".join(match[0] for match in (earlier, later) if match)
    return re.findall(other, around) if re.search(r" or | and |/|[,;].*[,;]", around) else []


def _plain(text: str) -> str:
    """Drops emphasis and quotes, and writes "7th of March, 1973" as "March 7 1973"."""
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|,(?= \d{4}\b| and )|\*\*|[\"“”]", "", spaced(without_styles(text)))
    return _DAY_FIRST.sub(r"\2 \1", bare(text))


def _words(text: str) -> list[str]:
    words = (word.strip(_AROUND_A_WORD) for word in re.split(r"[\s,]+", text.casefold()))
    return [word for word in words if word.strip("-")]


def _brackets(text: str) -> list[str]:
    """Splits a text into words and single brackets. A bracket that touches a word is part of that word."""
    tokens = re.sub(r"[`*\"'\\$,]", " ", text).split()
    return [part for token in tokens for part in (token if _BRACKETS.fullmatch(token) else [token])]
