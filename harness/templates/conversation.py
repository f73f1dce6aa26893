"""A conversation as the model sees it: one stream of token ids."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from harness.errors import InputError
from harness.records import Message, PromptSpan, first_difference
from harness.settings import TemplateSettings
from harness.templates.encoding import Encoder
from harness.templates.template import MARKER, History, Template


@dataclass(frozen=True)
class Context:
    """The stream up to where an answer begins."""

    ids: list[int]
    kept_tokens: int  # how many of the ids carry over from the last turn's stream
    question_start: int | None = None  # where the message's own context ends, if it has one


class Conversation:
    """A conversation as one stream of token ids. Call `ask`, then `record`, for each turn."""

    def __init__(self, template: Template, settings: TemplateSettings, encoder: Encoder, history: History = ()) -> None:
        """`history` holds earlier turns as text."""
        self._template = template
        self._settings = settings
        self._encoder = encoder
        self._history: list[tuple[Message, str]] = [
            (asked, template.remembered(answer, "")) for asked, answer in history
        ]
        self._asked = Message("")
        self._rendered = ""  # the last turn's context, as text
        self._stream: list[int] = []
        self._answer_in_stream = ""
        self._unencoded = ""  # the end of the last answer, where a stop string cut inside a token
        self._frame: tuple[int, tuple[int, ...]] | None = None  # the template's head and tail, as a span has them
        self.dropped_turns = 0
        self.rewrites_history = False  # the template would have changed turns that the stream keeps as they were
        self.lost_characters = False  # a message had some that the tokenizer lacks

    @property
    def has_history(self) -> bool:
        return bool(self._history)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._history = list(self._history)
        twin._stream = list(self._stream)
        return twin

    def ask(self, message: Message, most_tokens: int | None = None) -> Context:
        """Gives the context for `message`. The oldest turns are dropped while it is longer than `most_tokens`."""
        self._asked = message
        self.lost_characters |= self._encoder.loses_characters(message.whole)
        suffix = self._encoder.suffix if self._encoder.for_encoder and not self._template.owns_special_tokens else []
        appends = self._stream and self._settings.history == "append"
        context = self._appended() if appends else self._encoded_whole()
        while most_tokens is not None and len(context.ids) + len(suffix) > most_tokens and self._history:
            del self._history[0]
            self.dropped_turns += 1
            context = self._encoded_whole()
        self._stream = list(context.ids)
        return Context(context.ids + suffix, kept_tokens=0) if self._encoder.for_encoder else context

    def record(self, answer: str, answer_ids: list[int], unencoded: str = "", final: str | None = None) -> None:
        """Adds the answer, which `answer_ids` and then `unencoded` spell. The template closes it, not its end token.

        `final` goes into the history in its place.
        """
        space = self._encoder.dropped_space(answer_ids)
        prefix = self._prefix()
        said = answer if final is None else final
        remembered = self._template.remembered(*((prefix + space + said, "") if prefix else (said, space)))
        self._history.append((self._asked, remembered))
        self._answer_in_stream = prefix + space + answer
        self._stream += answer_ids
        self._unencoded = unencoded

    def span_of(self, context: Context) -> PromptSpan:
        """Describes the prompt that was last asked."""
        if self._frame is None:
            marked = Message(MARKER, self._asked.input and MARKER)
            head, *_, tail = self._template.render(self._settings.system, [], marked).split(MARKER)
            self._frame = (len(self._encode_start(head)), tuple(self._encoder.plain(tail)))
        return PromptSpan(context.kept_tokens, len(context.ids), context.question_start, *self._frame)

    def _encode_start(self, text: str) -> list[int]:
        return self._encoder.plain(text) if self._template.owns_special_tokens else self._encoder.opening(text)

    def _render(self, history: History) -> str:
        return self._template.render(self._settings.system, history, self._asked)

    def _encoded_whole(self) -> Context:
        self._rendered = self._render(self._history)
        return self._context([], self._rendered, self._encode_start)

    def _prefix(self) -> str:
        return self._template.spaced_prefix(self._rendered, self._asked.answer_prefix)

    def _context(self, stream: list[int], text: str, encode: Callable[[str], list[int]]) -> Context:
        """Adds the text, which ends with the assistant's header, and the answer prefix to the stream."""
        message = self._asked
        if message.context_end is None:
            return Context(stream + encode(text + self._prefix()), len(stream))
        # The template may change the message's spacing, so it is asked what follows the context.
        marked = replace(message, text=MARKER + message.text[message.context_end :])
        following = self._template.render(self._settings.system, [], marked).partition(MARKER)[2]
        cut = len(text) - (first_difference(text[::-1], following[::-1]) or 0)
        head = encode(text[:cut])
        if message.is_split:
            ids = head + self._encoder.continuation(text[cut:] + self._prefix())
            return Context(stream + ids, len(stream), len(stream) + len(head))
        ids = encode(text + self._prefix())
        return Context(stream + ids, len(stream), len(stream) + self._encoder.tokens_covering(head, ids))

    def _appended(self) -> Context:
        *earlier, (last_message, last_answer) = self._history
        rendered = self._render(self._history)
        marker = MARKER
        while marker in rendered:
            marker += "x"
        before, found, added = self._render([*earlier, (last_message, marker)]).partition(marker)
        if not found:
            raise InputError(
                f"The template {self._template.name} leaves out earlier answers, so turns cannot be appended. "
                "Use template.history=render."
            )
        # An empty answer is passed over: FastChat renders it as a turn that is still open.
        changes_answer = bool(last_answer) and rendered != self._rendered + self._answer_in_stream + added
        self.rewrites_history |= changes_answer or before.rstrip() != self._rendered.rstrip()
        self._rendered = rendered
        return self._context(self._stream, self._unencoded + added, self._encoder.continuation)
