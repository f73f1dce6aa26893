"""Tells the kinds of reference apart, and marks a response by the rules of its kind."""

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from harness.metrics.marks.choices import read_choice, read_verdict, shown_choices, verdicts_like, without_review
from harness.metrics.marks.commitments import Reader, before_run_on, committed, final_answer, prose_words
from harness.metrics.marks.quantities import are_equal, read_quantity, reference_number, with_unit
from harness.metrics.marks.texts import is_sequence, is_short, items_of, normalised, read_sequence, read_text
from harness.metrics.parsing import without_styles

AnswerKind = Literal["choice", "number", "mathematics", "sequence", "text"]

_LATEX = re.compile(r"\\[a-zA-Z]+|\^|_\{|\$.+\$|[√π]|\bsqrt\(")
_FORMULA = re.compile(
    r"(?!.*[a-z]{2})"  # it has no word
    r"(?![-\d. ]*\d -?\d[-\d. ]*$)"  # and is no row of numbers
    r"(?=.*\w)[-\da-z .,+*/=()\[\]<>_|]+(?<=[\w)\]])"
)
_DATE_OR_SPAN = re.compile(r"\d+([-/.])\d+\1\d.*|\d+-\d+")
_ASKS_FOR_A_SET = re.compile(r"\$|\b(?:[Ss]olve|roots|solutions|zeros|values of)\b")
_LONGEST_FORMULA = 300  # characters


class Mark(NamedTuple):
    extracted: str | None = None  # None where the response gives no answer of this kind, or several
    correct: bool | None = None  # None where no reference can be marked
    kind: AnswerKind | None = None


def mark(response: str, references: Sequence[str], prompt: str = "", is_cut: bool = False) -> Mark:
    """Marks a response against each reference. Any of them is right. `is_cut` says that a length limit ended it."""
    marks = []
    for wanted, kind in (_wanted(reference, prompt) for reference in references):
        if kind is not None:
            answer = _answer(response, wanted, kind, prompt, is_cut)
            marks.append(Mark(answer, answer is not None and same_answer(kind, wanted, answer), kind))
    return max(marks, key=lambda found: (found.correct, found.extracted is not None), default=Mark())


def is_markable(references: Sequence[str], prompt: str = "") -> bool:
    return any(_wanted(reference, prompt)[1] for reference in references)


def same_answer(kind: AnswerKind | None, one: str, other: str) -> bool:
    if kind in ("number", "mathematics"):
        return are_equal(one, other)
    if kind == "sequence":
        return items_of(one) == items_of(other)
    return one == other if kind == "choice" else normalised(one) == normalised(other)


def _answer(response: str, wanted: str, kind: AnswerKind, prompt: str, is_cut: bool) -> str | None:
    """The one answer that a response commits to. Several values are one answer only where a list is wanted."""
    response, values = _committed(response, "" if kind == "number" else wanted, kind, prompt, is_cut)
    if values and kind == "mathematics" and re.search(r",|\\pm|\bor\b", wanted):
        return ", ".join(values)
    if not values or not all(same_answer(kind, values[0], value) for value in values[1:]):
        return None
    return with_unit(values[0], response, wanted) if kind == "number" else values[0]


# Runs often agree, a number is read alike for each reference, and a long prompt's answers are marked together.
@lru_cache(maxsize=128)
def _committed(response: str, wanted: str, kind: AnswerKind, prompt: str, is_cut: bool) -> tuple[str, Sequence[str]]:
    read = _reader(wanted, kind, prompt)
    response = before_run_on(response, read)
    return response, committed(without_review(response) if kind == "choice" else response, prompt, read, is_cut)


def _reader(wanted: str, kind: AnswerKind, prompt: str) -> Reader:
    if kind == "choice":
        return partial(read_choice, choices=shown_choices(prompt))
    if kind == "sequence":
        return partial(read_sequence, wanted=wanted)
    if kind != "text":
        return partial(read_quantity, prompt=prompt, formula=wanted if kind == "mathematics" else None)
    group = verdicts_like(wanted)
    if group:
        return partial(read_verdict, group=group)
    return partial(read_text, wanted=wanted, prompt=prompt)


def _wanted(reference: str, prompt: str) -> tuple[str, AnswerKind | None]:
    """What a reference comes to, and its kind. Long prose has none."""
    wanted, kind = _by_form(reference, False)
    if (wanted, kind) != _by_form(reference, True) and _ASKS_FOR_A_SET.search(prompt):
        wanted, kind = _by_form(reference, True)
    if kind in ("text", None) and is_sequence(wanted, prompt):
        return wanted, "sequence"
    return wanted, kind


@lru_cache(maxsize=2**16)
def _by_form(reference: str, asks_for_a_set: bool) -> tuple[str, AnswerKind | None]:
    answer = final_answer(reference).strip()
    plain = without_styles(answer).strip()
    letter = re.fullmatch(r"\(([A-Za-z])\)|([A-Z])[).]?", plain)
    if letter:
        return (letter[1] or letter[2]).upper(), "choice"
    if reference_number(answer) is not None:
        return answer, "number"
    if _is_mathematics(plain, asks_for_a_set):
        return answer, "mathematics"
    return plain, "text" if is_short(plain) else None


def _is_mathematics(text: str, asks_for_a_set: bool) -> bool:
    if len(text) > _LONGEST_FORMULA or _DATE_OR_SPAN.fullmatch(text):
        return False
    if _LATEX.search(text):
        return prose_words(text) <= 2
    # To math-verify a bare list is a set, but outside mathematics its order may be the point.
    is_bare_list = "," in text and text[0] not in "(["
    return len(text) > 1 and bool(_FORMULA.fullmatch(text)) and (asks_for_a_set or not is_bare_list)
