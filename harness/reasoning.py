"""Parts a model's reasoning from its answer, where tags in the text show it."""

import re
from dataclasses import dataclass

OPENING_TAG = re.compile(r"<think>|<thinking>|\[THINK\]")
CLOSING_TAG = re.compile(r"</think>|</thinking>|\[/THINK\]")
LEADING_TAG = re.compile(rf"\s*(?:{OPENING_TAG.pattern})")


@dataclass(frozen=True)
class ResponseParts:
    reasoning: str | None
    final_response: str
    reasoning_tokens: int | None  # None where a journal of an earlier release did not count them


def ends_inside_reasoning(text: str) -> bool:
    return bool(OPENING_TAG.search(CLOSING_TAG.split(text)[-1]))


def split_at_tags(text: str, opened: bool = False) -> tuple[str | None, str]:
    """Gives the reasoning and the answer. `opened` says that the prompt ended inside the reasoning.

    The first closing tag ends the reasoning, since an answer may quote one. Reasoning that is never closed leaves
    no answer.
    """
    leading = LEADING_TAG.match(text)
    start = leading.end() if leading else 0
    closing = CLOSING_TAG.search(text)
    if closing:
        return text[start : closing.start()].strip(), text[closing.end() :].lstrip()
    return (text[start:].strip(), "") if opened or leading else (None, text)
