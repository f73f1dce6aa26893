"""Parts a model's reasoning from its answer, where tags in the text show it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

TagPair = tuple[str, str]  # the opening tag and the closing one
TAG = re.compile(r"[<\[◁][^\s'\"<>\[\]◁▷]+[>\]▷]")
# What templates and response schemas call the reasoning of a message.
REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")

# Models mix these up, and write them after a few words too, so any of the closing tags ends reasoning anywhere.
_THINK = (("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))
_OTHERS = (
    ("<seed:think>", "</seed:think>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
)
_NAMES_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
# What a closing tag has, and what its opening tag has in that place.
_CLOSING_MARKS = (("/", ""), ("end", "start"), ("end", "begin"), ("END", "START"), ("END", "BEGIN"))


@dataclass(frozen=True)
class ResponseParts:
    reasoning: str | None
    final_response: str
    reasoning_tokens: int | None  # None where they were not counted


@dataclass(frozen=True)
class ReasoningTags:
    """The usual tags, and those that a model's tokenizer or template adds to them."""

    own: tuple[TagPair, ...] = ()

    @cached_property
    def pairs(self) -> tuple[TagPair, ...]:
        return tuple(dict.fromkeys((*_THINK, *_OTHERS, *self.own)))

    @cached_property
    def opening(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(opening) for opening, _ in self.pairs))

    @cached_property
    def closing(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(closing) for _, closing in self.pairs))

    @cached_property
    def leading(self) -> re.Pattern[str]:
        return re.compile(rf"\s*({self.opening.pattern})")

    @cached_property
    def longest(self) -> int:
        return max(len(closing) for _, closing in self.pairs)

    def end_of_reasoning(self, text: str, start: int = 0) -> re.Match[str] | None:
        """Finds the first tag from `start` on that closes the reasoning. Reasoning and answers may quote others."""
        return next((tag for tag in self.closing.finditer(text, start) if self._closes(tag)), None)

    def _closes(self, tag: re.Match[str]) -> bool:
        is_think = any(closing == tag[0] for _, closing in _THINK)
        openings = [opening for opening, closing in self.pairs if closing == tag[0]]
        leading = self.leading.match(tag.string)
        if leading:
            return leading[1] in openings or (is_think and leading[1] in dict(_THINK))
        # The prompt may have opened it. A pair in mid-text is a part of the answer.
        return is_think or not any(opening in tag.string[: tag.start()] for opening in openings)


USUAL_TAGS = ReasoningTags()


def paired(tags: Iterable[str]) -> list[TagPair]:
    """Finds the tags that open and close one thing, such as `<a>` and `</a>`, or `<|start_a|>` and `<|end_a|>`."""
    known = dict.fromkeys(filter(TAG.fullmatch, tags))
    pairs = ((tag.replace(old, new, 1), tag) for tag in known for old, new in _CLOSING_MARKS if old in tag)
    return [(opening, closing) for opening, closing in pairs if opening in known]


def names_reasoning(tag: str) -> bool:
    return bool(_NAMES_REASONING.search(tag))


def ends_inside_reasoning(text: str, tags: ReasoningTags = USUAL_TAGS) -> bool:
    return bool(tags.opening.search(tags.closing.split(text)[-1]))


def split_at_tags(text: str, opened: bool = False, tags: ReasoningTags = USUAL_TAGS) -> tuple[str | None, str]:
    """Returns the reasoning and the answer. Reasoning that is never closed leaves no answer.

    `opened` says that the prompt ended inside the reasoning.
    """
    leading = tags.leading.match(text)
    start = leading.end() if leading else 0
    closing = tags.end_of_reasoning(text)
    if closing:
        return text[start : closing.start()].strip(), text[closing.end() :].lstrip()
    return (text[start:].strip(), "") if opened or leading else (None, text)
