"""Leaves out of a response what is not its answer to the question that it was asked."""

import re

from harness.metrics.marks.texts import is_short
from harness.metrics.stated import HASH_LINE, delimited_answer, statements_in
from harness.metrics.words import spaced

_LABELLED_QUESTION = re.compile(r"^(?:Question|Problem|Q)(?: \d+)?:\s*([^\n]*)", re.MULTILINE)
_ANSWERED_QUESTION = re.compile(r"^([^\n]*\?)\s*\n(?:Answer|A):", re.MULTILINE)
_HEADING = re.compile(r"^[#* ]*\w+(?: \w+)?\**:", re.MULTILINE)
_WRONG_ANSWER_CLAUSE = re.compile(
    r"\b(?:wrong|incorrect|mistaken|worst|tempting|misleading|another|(?:second|next)[ -]best)\**"
    r" (?:answer|option|choice)s?\** (?:is|are|would be)\b(?:(?![.!?;]\s|, (?:but|so|and|while)\b)[^\n])*",
    re.IGNORECASE,
)


def without_digressions(response: str, prompt: str) -> str:
    """Drops a next question that a base model runs on into, and each clause that names a wrong answer."""
    return _WRONG_ANSWER_CLAUSE.sub("", _before_next_question(response, prompt))


def _before_next_question(response: str, prompt: str) -> str:
    labelled = _LABELLED_QUESTION.search(response)
    question = labelled or _ANSWERED_QUESTION.search(response)
    if question is None:
        return response
    before = response[: question.start()].strip()
    has_answered = statements_in(before) or delimited_answer(before) or HASH_LINE.search(before.rpartition("\n")[2])
    if has_answered and labelled:
        return before
    # A model may also repeat its own question, or lead up to it with "Given:" or "Sure!".
    is_repeated = spaced(question[1]) in spaced(prompt)
    if not before or is_repeated or before.endswith((":", "!")):
        return response
    if labelled:
        return response if _HEADING.search(before) else before
    return before if is_short(before) else response
