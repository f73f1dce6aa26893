"""Answers that are the letter of a choice, or a verdict on a closed question, such as yes or no."""

import itertools
import re
import string
from functools import lru_cache

from harness.metrics.marks.commitments import Passage, asserted, is_denied
from harness.metrics.marks.texts import is_named, normalised
from harness.metrics.parsing import without_styles

_LISTED = re.compile(r"^[ \t*-]*\(?([A-Z])[).:]\**[ \t]+(\S[^\n]*)", re.MULTILINE)
_REVIEWED = re.compile(r"^[ \t*#\d.-]*(?:Option )?\(?([A-Z])[).:][^\n]*", re.MULTILINE)
_APPROVED = re.compile(
    r"(?:\bis(?: the)?|[:\u2013\u2014-]) \**(?:correct|right|best|answer|yes)\b|[✓✔✅]", re.IGNORECASE
)
# A letter after a noun is part of a name, as in "vitamin C". "A cat" and "I think" name no choice either.
_LETTER = re.compile(
    r"(?:^|(?<=[^A-Za-z'\\.\s\d°-])|(?<=[^A-Za-z\d] )|(?i:\b(?:is|be|s|so|or|and|not|nor|than|with|only|both|either"
    r"|thus|hence|therefore|\w+ly|options?|choices?|letter|answer|choose|pick|select|say"
    r"|leaves|leaving|gives|es|est|ist|la|adalah) ))"
    r"(?P<capital>[A-Z])(?![A-Za-z\d'\u2019+#-]|\.\w)(?!(?<=[AI]) (?!is\b|because\b|since\b|or\b|and\b)[A-Za-z])"
    r"|\((?P<small>[a-z])\)"
)
_ALONE = re.compile(r"\W*([A-Za-z])(?:\W*$|\) )")
_OPENS = re.compile(r"\W*(?:(?i:option|choice|letter)\W+)?")
_AND_ANOTHER = re.compile(r"(?:[\s().,/&*]|or|and|option)*", re.IGNORECASE)
_CHOOSES = re.compile(
    r"(?i:\b(?:so|therefore|thus|hence|correct|right|best|better|closest|most|only|answer|choose|pick|select|leaves)\b)"
    r"|^\W*\(?[A-Z][).]|^\W*[A-Z]\W*$|(?:\*\*|\bis:? \W*)(?i:option )?\(?[A-Z]\b"
)

# A response that has one word of a group often has another too.
_VERDICTS = (("yes", "no", "maybe"), ("true", "false"), ("valid", "invalid"), ("positive", "negative", "neutral"))
_SAME = {"yes": "true", "no": "false", "true": "yes", "false": "no"}  # BoolQ asks for yes or no, and labels by true
_ONLY_ALONE = ("no", "maybe")  # these have other uses, as in "no doubt" and "maybe later"
_GOES_ON = re.compile(
    r"-\w|[ \t]+(?!(?:because|since|as|and|but|so|is|it|he|she|they|we|i|you|the|there|this|not)\b)\w"
)


@lru_cache(maxsize=1)
def shown_choices(prompt: str) -> dict[str, str]:
    """The last lettered list of a prompt, by letter."""
    choices: dict[str, str] = {}
    for letter, text in _LISTED.findall(prompt):
        if letter == "A":
            choices = {}
        if letter == string.ascii_uppercase[len(choices) % 26]:
            choices[letter] = text.strip()
    return choices if len(choices) > 1 else {}


def without_review(response: str) -> str:
    """Drops the lines that go through the choices in their order, but for one that approves of its choice."""
    lines = list(_REVIEWED.finditer(response))
    steps = [ord(later[1]) - ord(earlier[1]) for earlier, later in itertools.pairwise(lines)]
    reviewed = {line.start() for place, line in enumerate(lines) if 1 in steps[max(0, place - 1) : place + 1]}
    explained = response.find("\nExplanation")

    def kept(line: re.Match[str]) -> str:
        if line.start() not in reviewed or line.start() < explained:
            return line[0]
        return f"So {line[1]}." if _APPROVED.search(line[0]) else ""

    return _REVIEWED.sub(kept, response)


def read_choice(passage: Passage, choices: dict[str, str]) -> list[str]:
    """The letters that open a passage, or those of its last sentence that chooses, or else all that it names."""
    opening = without_styles(passage.opening)
    equal = [letter for letter, choice in choices.items() if normalised(choice) == normalised(opening)]
    letters = _leading(opening, choices)
    is_bare = letters and len(opening.split()) <= len(letters) + len(choices.get(letters[0], "").split())
    if letters and (passage.is_set_apart or passage.is_final or is_bare):
        return letters
    if equal or passage.is_set_apart:
        return equal or _named(opening.rpartition("=")[2], choices)
    stated = _named(asserted(opening), choices) if passage.is_final else []
    if stated:
        return stated
    named: list[str] = []
    for place, sentence in enumerate(map(without_styles, passage.conclusions())):
        letters = _named(sentence, choices)
        # A choice's words come up all through the working, so they choose only in the last sentence.
        is_decisive = _LETTER.search(sentence) or not place
        ends_in_one = any(normalised(sentence).endswith(normalised(choice)) for choice in choices.values())
        if letters and is_decisive and (_CHOOSES.search(sentence) or (ends_in_one and not place)):
            return letters
        named += letters
    return named


def verdicts_like(reference: str) -> tuple[str, ...] | None:
    return next((group for group in _VERDICTS if normalised(reference) in group), None)


def read_verdict(passage: Passage, group: tuple[str, ...]) -> list[str]:
    """The verdict that opens a passage, or else its last. One that ends its clause goes before any other."""
    verdict = rf"\b(?:{'|'.join(group)})\b"
    either = rf"{verdict}(?:\W{{0,2}}(?: or | and |/)\W{{0,2}}{verdict})+"
    if re.fullmatch(rf"\W*{either}\W*", passage.opening.lower()):
        return list(group)
    first = re.match(r"\W*([a-z]+)", passage.opening.lower())
    if first and _SAME.get(first[1]) in group and not _GOES_ON.match(first.string, first.end()):
        return [_SAME[first[1]]]
    alone: list[str] = []
    others: list[str] = []
    for place, sentence in enumerate((passage.opening, *passage.conclusions())):
        text = re.sub(either, "_", without_styles(sentence).lower())
        for match in reversed(list(re.finditer(verdict, text))):
            found = match[0]
            if is_denied(text, match.start()):
                if len(group) > 2:
                    continue
                found = group[1 - group.index(found)]
            goes_on = _GOES_ON.match(text, match.end())
            if not place and not goes_on and re.fullmatch(r"\W*(?:not )?", text[: match.start()]):
                return [found]
            if place and not (goes_on and found in _ONLY_ALONE):
                (others if goes_on else alone).append(found)
    return (alone or others)[:1]


def _letters(text: str, choices: dict[str, str]) -> list[tuple[str, int, int]]:
    """Each letter of a choice that a text does not rule out, with its start and end."""
    found = []
    for match in _LETTER.finditer(text):
        start, end = match.span("capital" if match["capital"] else "small")
        letter = text[start:end].upper()
        if (letter in choices or not choices) and not is_denied(text, start, end):
            found.append((letter, start, end))
    return found


def _leading(text: str, choices: dict[str, str]) -> list[str]:
    """The letter that opens a text, with those that are listed straight after it."""
    alone = _ALONE.match(text)
    if alone and alone[1].islower() and (alone[1].upper() in choices or not choices):
        return [alone[1].upper()]
    leading: list[str] = []
    place = 0
    for letter, start, end in _letters(text, choices):
        between = text[place:start].replace(choices.get(leading[-1], ""), "") if leading else text[:start]
        if not (_AND_ANOTHER if leading else _OPENS).fullmatch(between):
            break
        leading.append(letter)
        place = end
    return leading


def _named(text: str, choices: dict[str, str]) -> list[str]:
    letters = _leading(text, choices) or [letter for letter, _, _ in _letters(text, choices)]
    if letters or _LETTER.search(text):
        return list(dict.fromkeys(letters))
    return [letter for letter, choice in choices.items() if is_named(text, choice)]
