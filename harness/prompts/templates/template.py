"""What every template offers, the templates that are a few lines of plain text, and that of a server."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property

from harness.errors import InputError
from harness.reasoning import TAG, ReasoningTags, TagPair, names_reasoning, paired
from harness.records import Message

History = Sequence[tuple[Message, str]]
# (system prompt or None for the template's own, earlier turns, new message) -> text that ends where the answer begins
Render = Callable[[str | None, History, Message], str]

# Stands in for a message's text, to see what a template writes around it.
MARKER = "Qz7markerXk9"
# Templates treat the first and last messages apart, and look at a message's neighbours.
USUAL_EDGE_TURNS = 4
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # all that gpt-oss's template writes of an earlier answer
_CONTROL_TAG = re.compile(r"<[^<>\s]{2,}>")  # not Yuan's `<n>`, which is its newline

# The two preambles that Alpaca models were trained on.
_ALPACA_TASK = "Below is an instruction that describes a task"
_ALPACA_INPUT = ", paired with an input that provides further context"
_ALPACA_REQUEST = ". Write a response that appropriately completes the request."


@dataclass(frozen=True)
class Reach:
    """What a template can carry from a turn to one far away: whether it holds one of `words`, and its neighbours."""

    neighbours: int = 0  # turns on each side
    words: frozenset[str] = frozenset()

    def includes(self, history: History, turn: int) -> bool:
        nearby = history[max(0, turn - self.neighbours) : turn + self.neighbours + 1]
        return any(word in asked.whole or word in answer for word in self.words for asked, answer in nearby)


@dataclass(frozen=True)
class Template:
    name: str
    render: Render
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    strips_answers: bool = False  # it writes the space around an answer itself
    owns_special_tokens: bool = False  # the tokenizer adds none to its text
    source: str | None = None  # Jinja text
    # Renders one message and its answer as a whole conversation, where that may end otherwise than a turn inside one.
    # Its third argument is reasoning, which is given apart from the answer.
    render_finished: Callable[[Message, str, str | None], str] | None = None
    # How many turns at each end of a history it may tell apart by their place. These are always rendered.
    edge_turns: int = USUAL_EDGE_TURNS
    reach: Reach | None = field(default_factory=Reach)  # None where any turn may change any later one

    def header(self) -> str:
        """What it writes between the user's message and the answer."""
        return self.render(None, [], Message(MARKER)).rpartition(MARKER)[2]

    def closings(self) -> list[str]:
        """What it writes after an answer: inside a conversation, and then at the end of one."""
        return [text.partition(MARKER)[2].lstrip() for text in (self._after(MARKER), self._finished(MARKER, None))]

    @cached_property
    def reasoning_tags(self) -> ReasoningTags:
        """Its own are those that it names after reasoning, cuts out of earlier answers, or writes around reasoning."""
        tags = TAG.findall(self.source or "")
        # It may know only the closing tag, at which it cuts an earlier answer.
        written = paired([*tags, *(tag.replace("/", "", 1) for tag in tags)])
        found = [pair for pair in written if names_reasoning(pair[0]) or self._cuts_out(pair)]
        return ReasoningTags((*found, *self._tags_around_reasoning()))

    def drops_reasoning(self) -> bool:
        """Tells whether it shows an earlier answer without the reasoning that led to it."""
        return any(map(self._cuts_out, self.reasoning_tags.pairs)) or _FINAL_CHANNEL + MARKER in self._after(MARKER)

    def is_continued(self, message: Message) -> bool:
        """Tells whether the answer goes on with a text, so that its first space belongs to it and not to a header."""
        return self.name == "raw" or bool(message.answer_prefix)

    def spaced_prefix(self, rendered: str, prefix: str) -> str:
        """Puts a space before an answer prefix that would otherwise run into a plain header."""
        needs_space = prefix[:1].isalnum() and re.search(r"[\w:?.!]\Z", rendered[-1:]) and not self.source
        return f" {prefix}" if needs_space else prefix

    def remembered(self, answer: str, dropped_space: str) -> str:
        """An answer as it goes into the history."""
        if self.strips_answers:
            return answer.strip()
        # A Jinja template expects a message as decoded; raw text has nothing else to part it from the prompt.
        return answer if self.source else dropped_space + answer

    def _after(self, answer: str) -> str:
        """Renders the turn after an answer. A template for single turns gives nothing."""
        hello = Message("Hello")
        with suppress(InputError):
            return self.render(None, [(hello, answer)], hello)
        return ""

    def _finished(self, answer: str, reasoning: str | None) -> str:
        with suppress(InputError):
            return self.render_finished(Message("Hello"), answer, reasoning) if self.render_finished else ""
        return ""

    def _cuts_out(self, pair: TagPair) -> bool:
        text = self._after(f"{pair[0]}\n{MARKER}a\n{pair[1]}\n\n{MARKER}b")
        return f"{MARKER}b" in text and f"{MARKER}a" not in text

    def _tags_around_reasoning(self) -> list[TagPair]:
        text = self._finished(f"{MARKER}b", f"{MARKER}a")
        found = re.search(rf"({TAG.pattern})\s*{MARKER}a\s*({TAG.pattern}).*{MARKER}b", text, re.DOTALL)
        # Tags that come more than once frame every message, as gpt-oss's do.
        return [(found[1], found[2])] if found and text.count(found[1]) == text.count(found[2]) == 1 else []


def leading_tag(text: str) -> str | None:
    """The tag, such as `</s>`, that a text begins with."""
    tag = _CONTROL_TAG.match(text)
    return tag.group() if tag else None


@cache
def closing_tag(template: Template) -> str | None:
    """A tag such as `</s>` that the template writes after an answer. The model may not end at it by itself.

    That of a last answer comes first, since gpt-oss closes an earlier one with the tag that also ends its reasoning.
    """
    tags = map(leading_tag, reversed(template.closings()))
    return next(filter(None, tags), None)


def as_messages(system: str | None, history: History, message: Message) -> list[dict[str, str]]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    for asked, answer in history:
        messages += [{"role": "user", "content": asked.whole}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": message.whole}]


def _raw(system: str | None, history: History, message: Message) -> str:
    return "".join(asked.whole + answer for asked, answer in history) + message.whole


def _user_assistant(system: str | None, history: History, message: Message) -> str:
    earlier = "".join(f"USER: {asked.whole}\nASSISTANT: {answer} \n\n" for asked, answer in history)
    # No space after the last colon: tokenizers join it to the answer's first word.
    return f"{_paragraph(system)}{earlier}USER: {message.whole}\nASSISTANT:"


def _alpaca(system: str | None, history: History, message: Message) -> str:
    if system is None:
        first = history[0][0] if history else message
        system = _ALPACA_TASK + (_ALPACA_INPUT if first.input else "") + _ALPACA_REQUEST
    earlier = "".join(f"{_alpaca_question(asked)}{answer}\n\n" for asked, answer in history)
    return _paragraph(system) + earlier + _alpaca_question(message)


def _alpaca_question(message: Message) -> str:
    given = f"### Input:\n{message.input}\n\n" if message.input else ""
    return f"### Instruction:\n{message.text}\n\n{given}### Response:\n"


def _paragraph(text: str | None) -> str:
    return f"{text}\n\n" if text else ""


def _as_transcript(system: str | None, history: History, message: Message) -> str:
    return "\n".join(f"{said['role']}: {said['content']}" for said in as_messages(system, history, message))


PLAIN_TEMPLATES = {
    "raw": Template("raw", _raw),
    "user_assistant": Template("user_assistant", _user_assistant, ("\nUSER:",), strips_answers=True),
    "alpaca": Template("alpaca", _alpaca, ("\n### Instruction:",), strips_answers=True),
}
# The server is sent messages, and renders them by itself.
SERVER_TEMPLATE = Template("server", _as_transcript)
