"""Finds the part of a text that it offers as its answer."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_LONGEST_BOX = 2000  # characters; without a limit, an answer that loops on an open box takes quadratic time
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
HASH_LINE = re.compile(r"(?:^|(?<=\s))####[ \t]*(\S[^\n]*)")  # GSM8K's last line, or a heading in Markdown
_LEAD = r"\b(?:answer|(?:correct|right|best) (?:option|choice))\**(?:\s+(?:is|would be|should be|must be)\b|\s*:)"
_SAID = re.compile(rf"{_LEAD}[\s:*]*+(?!not\b)(?=([^\n]+))", re.IGNORECASE)
_LAST_LINE = re.compile(r"(?:A|(?:Final )?Answer):\s*(.+)|.*\bthe answer is:? (.+?)\.?", re.IGNORECASE)
_OPEN_END = re.compile(rf"(?:{_LEAD}|\\boxed\{{|<answer>|####)[\s:*$(]*\Z", re.IGNORECASE)


def framed(text: str) -> str | None:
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


def said(text: str) -> list[str]:
    """Gives the rest of each line that says "the answer is" or the like, the last first."""
    return [line.strip() for line in reversed(_SAID.findall(text))]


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
    boxed = framed(reference)
    if boxed is not None:
        return boxed
    concluded = _LAST_LINE.fullmatch(last_line) if earlier else None
    return (concluded[1] or concluded[2]) if concluded else reference
