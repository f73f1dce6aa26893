"""Tells the kinds of reference apart, and marks a response by the rules of its kind."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from harness.metrics.marks import choices, quantities, sequences, texts, verdicts
from harness.metrics.marks.digressions import without_digressions
from harness.metrics.marks.expressions import prose_words
from harness.metrics.marks.units import reference_number, with_unit
from harness.metrics.numbers import without_styles
from harness.metrics.stated import final_answer

AnswerKind = Literal["choice", "number", "mathematics", "sequence", "text"]

_LATEX = re.compile(r"\\[a-zA-Z]+|\^|_\{|\$.+\$|[√π]|\bsqrt\(")
_FORMULA = re.compile(r"(?!.*[a-z]{2})(?![-\d. ]*\d -?\d[-\d. ]*$)(?=.*\w)[-\da-z .,+*/=()\[\]<>_|]+(?<=[\w)\]])")
_DATE_OR_SPAN = re.compile(r"\d+([-/.])\d+\1\d.*|\d+-\d+")
_LONGEST_FORMULA = 300  # characters


class Mark(NamedTuple):
    extracted: str | None = None  # None where the response gives no answer of this kind
    correct: bool | None = None  # None where no reference can be marked
    kind: AnswerKind | None = None


def mark(response: str, references: Sequence[str], prompt: str = "") -> Mark:
    """Marks a response against each reference. Any of them is right."""
    response = without_digressions(response, prompt)
    marks = []
    for reference in references:
        wanted, kind = _wanted(reference, prompt)
        if kind is not None:
            marks.append(Mark(*_marked(kind, response, wanted, prompt), kind))
    return next((found for found in marks if found.correct), marks[0] if marks else Mark())


def is_markable(references: Sequence[str], prompt: str = "") -> bool:
    return any(_wanted(reference, prompt)[1] for reference in references)


def same_answer(kind: AnswerKind | None, one: str, other: str) -> bool:
    """Tells whether two extracted answers are one vote."""
    if kind in ("number", "mathematics"):
        return quantities.are_equal(one, other)
    return texts.normalised(one) == texts.normalised(other)


def _marked(kind: AnswerKind, response: str, wanted: str, prompt: str) -> tuple[str | None, bool]:
    if kind == "choice":
        letter = choices.extract(response, prompt)
        return letter, letter == wanted
    if kind == "sequence":
        items = sequences.extract(response, wanted)
        return items, items is not None and sequences.is_right(items, wanted)
    if kind == "text":
        group = verdicts.group_of(wanted)
        text = texts.extract(response) if group is None else verdicts.extract(response, group)
        return text, text is not None and texts.affirms(text, wanted)
    quantity = quantities.extract(response, prompt, wanted if kind == "mathematics" else None)
    if quantity is None:
        return None, False
    quantity = with_unit(quantity, response, wanted)
    return quantity, quantities.are_equal(wanted, quantity)


def _wanted(reference: str, prompt: str) -> tuple[str, AnswerKind | None]:
    """Gives what a reference comes to, and its kind. Long prose has none."""
    wanted, kind = _by_form(reference, "$" in prompt)
    if kind in ("text", None) and sequences.is_sequence(wanted, prompt):
        return wanted, "sequence"
    return wanted, kind


@lru_cache(maxsize=2**16)
def _by_form(reference: str, prompt_has_latex: bool) -> tuple[str, AnswerKind | None]:
    answer = final_answer(reference).strip()
    plain = without_styles(answer).strip()
    letter = re.fullmatch(r"\(([A-Za-z])\)|([A-Z])[).]?", plain)
    if letter:
        return (letter[1] or letter[2]).upper(), "choice"
    if reference_number(answer) is not None:
        return answer, "number"
    if _is_mathematics(plain, prompt_has_latex):
        return answer, "mathematics"
    return plain, "text" if texts.is_short(plain) else None


def _is_mathematics(text: str, prompt_has_latex: bool) -> bool:
    if len(text) > _LONGEST_FORMULA or _DATE_OR_SPAN.fullmatch(text):
        return False
    if _LATEX.search(text):
        return prose_words(text) <= 2
    # To math-verify a bare list is a set, but outside mathematics its order may be the point.
    is_bare_list = "," in text and text[0] not in "(["
    return len(text) > 1 and bool(_FORMULA.fullmatch(text)) and (prompt_has_latex or not is_bare_list)
