"""Finds the part of a text that it offers as its answer."""

import itertools
import json
import re
from contextlib import suppress
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_LONGEST_BOX = 2000  # characters; without a limit, an answer that loops on an open box takes quadratic time
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
HASH_LINE = re.compile(r"(?:^|(?<=\s))####[ \t]*(\S[^\n]*)")  # GSM8K's last line, or a heading in Markdown
_ANSWER_FIELD = re.compile(r'[{,]\s*"(?:final[_ ]?)?answer"\s*:\s*', re.IGNORECASE)
_LEAD = (
    r"\b(?P<final>final )?(?:answer|(?:correct|right|best) (?:option|choice))\**"
    r"(?:\s+(?P<verb>is|would be|should be|must be)\b|\s*:)"
)
_STATEMENT = re.compile(rf"{_LEAD}[\s:*]*+(?!not\b)(?=\S)", re.IGNORECASE)
_EXPLANATION = re.compile(r"\n[\s#*]{0,9}(?:Explanation|Reasoning|Reason|Note|Check)\**:")
_ITEM_NUMBER = re.compile(r"(?:^|(?<=:))([ \t*]*+)(\d{1,3})[.)](?=\**[ \t]+\S)", re.MULTILINE)
_LAST_LINE = re.compile(r"(?:A|(?:Final )?Answer):\s*(.+)|.*\bthe answer is:? (.+?)\.?", re.IGNORECASE)
_OPEN_END = re.compile(rf"(?:{_LEAD}|\\boxed\{{|<answer>|####)[\s:*$(]*\Z", re.IGNORECASE)


class Statement(NamedTuple):
    """What follows "the answer is" or the like, up to the next such words or an explanation's heading."""

    text: str
    has_verb: bool  # "the answer is", and not "Answer:"
    may_open_working: bool  # a plain "Answer:", and not "Final answer:"

    @property
    def line(self) -> str:
        return self.text.partition("\n")[0].strip()


def delimited_answer(text: str) -> str | None:
    """Gives the answer that a response sets apart in a box, a tag or a field of JSON."""
    boxed = _boxed(text)
    return _answer_field(text) if boxed is None else boxed


def _answer_field(text: str) -> str | None:
    for field in reversed(list(_ANSWER_FIELD.finditer(text))):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, field.end())
            return value.strip() if isinstance(value, str) else text[field.end() : end]
    return None


def _boxed(text: str) -> str | None:
    """Gives what the last \\boxed{} holds, or else the last <answer> tag."""
    for box in reversed(list(_BOX.finditer(text))):
        if box[1]:
            return box[1]
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), box.end() + _LONGEST_BOX):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return text[box.end() : brace.start()].strip()
    tagged = _TAGGED.findall(text)
    return tagged[-1].strip() if tagged else None


def statements_in(text: str) -> list[Statement]:
    """Gives a text's statements of its answer, the last first."""
    statements = []
    end = len(text)
    for lead in reversed(list(_STATEMENT.finditer(text))):
        following = before_explanation(text[lead.end() : end]).strip()
        if following:
            has_verb = bool(lead["verb"])
            statements.append(Statement(following, has_verb, may_open_working=not has_verb and not lead["final"]))
        end = lead.start()
    return statements


def before_explanation(text: str) -> str:
    return _EXPLANATION.split(text, maxsplit=1)[0]


def without_numbering(text: str) -> str:
    """Puts bullets in place of the numbers of a list. A lone "1." counts only where it opens a later line."""
    numbers = list(_ITEM_NUMBER.finditer(text))
    counted = [match for before, match in itertools.pairwise(numbers) if int(match[2]) == int(before[2]) + 1]
    firsts = [match for match in numbers if match[2] == "1" and (counted or text[: match.start()].endswith("\n"))]
    starts = {match.start() for match in counted + firsts}
    return _ITEM_NUMBER.sub(lambda match: f"{match[1]}•" if match.start() in starts else match[0], text)


def continued(answer_prefix: str, response: str) -> str:
    """Puts the end of an answer prefix before the response, where that end announces the answer."""
    lead = _OPEN_END.search(answer_prefix)
    return lead[0] + response if lead else response


def final_answer(reference: str) -> str:
    """Gives the part of a worked reference that an answer must give."""
    earlier, _, last_line = reference.rstrip().rpartition("\n")
    hashed = HASH_LINE.search(last_line)
    if hashed is not None:
        return hashed[1]
    boxed = _boxed(reference)
    if boxed is not None:
        return boxed
    concluded = _LAST_LINE.fullmatch(last_line) if earlier else None
    return (concluded[1] or concluded[2]) if concluded else reference
