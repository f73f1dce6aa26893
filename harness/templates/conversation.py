"""A conversation as the model sees it: one stream of token ids."""

import copy
from dataclasses import dataclass
from typing import Self

from harness.errors import InputError
from harness.records import Message
from harness.settings import TemplateSettings
from harness.templates.encoding import Encoder
from harness.templates.template import MARKER, History, Template


@dataclass(frozen=True)
class Context:
    """The stream up to where an answer begins."""

    ids: list[int]
    kept_tokens: int  # how many of the ids carry over from the last turn's stream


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
        self.dropped_turns = 0
        self.rewrites_history = False  # the template would have changed turns that the stream keeps as they were
        self.lost_characters = False  # a message had some that the tokenizer lacks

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

    def record(self, answer: str, answer_ids: list[int], unencoded: str = "") -> None:
        """Adds the answer, which `answer_ids` and then `unencoded` spell. The template closes it, not its end token."""
        space = self._encoder.dropped_space(answer_ids)
        self._history.append((self._asked, self._template.remembered(answer, space)))
        self._answer_in_stream = space + answer
        self._stream += answer_ids
        self._unencoded = unencoded

    def _render(self, history: History) -> str:
        return self._template.render(self._settings.system, history, self._asked)

    def _encoded_whole(self) -> Context:
        self._rendered = self._render(self._history)
        encode = self._encoder.plain if self._template.owns_special_tokens else self._encoder.opening
        return Context(encode(self._rendered), kept_tokens=0)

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
        return Context(self._stream + self._encoder.continuation(self._unencoded + added), len(self._stream))
