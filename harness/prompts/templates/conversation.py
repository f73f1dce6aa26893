"""A conversation as the model sees it: one stream of token ids."""

import copy
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from harness.errors import InputError
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.template import MARKER, History, Template
from harness.records import Message, PromptSpan, first_difference
from harness.settings import TemplateSettings

# A check takes two renderings, so turns leave several at a time.
_FEWEST_TURNS_TO_CHECK = 4

# Most turns drop one or two old ones, and a search would cost them more than it saves.
_DROPS_BEFORE_SEARCH = 2
# Stands in for an empty message, which Mistral's templates refuse, in text that the model never sees.
_SHORTEST_TEXT = "."

_MOST_SPLIT_TOKENS = 8  # a character has up to four bytes, and a token may hold parts of two characters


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
        self._history: list[tuple[Message, str]] = []
        self._inserted: History = ()  # recorded turns that the next message brings into the stream
        self.insert(history)
        self._asked = Message("")
        self._excerpt = _Excerpt()
        self._rendered = ""  # the last turn's context as text
        self._rendered_turns: History = ()  # the earlier turns in that text
        self._context_ids: list[int] = []  # never changed in place, so copies share it
        self._answer_ids: list[int] = []
        self._answer_in_stream = ""
        self._unencoded = ""  # the end of the last answer, where a stop string cut inside a token
        self._frame: tuple[int, tuple[int, ...]] | None = None  # the template's head and tail, as a span has them
        self.dropped_turns = 0
        self.rewrites_history = False  # the template would have changed turns that the stream keeps as they were
        self.lost_characters = False  # a message had some that the tokenizer lacks

    @property
    def has_history(self) -> bool:
        return bool(self._history or self._inserted)

    @property
    def answers_in_mid_text(self) -> bool:
        """Whether the answer to the last message goes on with its text, and so is decoded with its first space."""
        return self._template.is_continued(self._asked) and not self._encoder.for_encoder

    def copy(self) -> Self:
        other = copy.copy(self)
        other._history = list(self._history)
        return other

    def insert(self, turns: History) -> None:
        """Puts recorded turns before the next message."""
        remembered = ((asked, self._template.remembered(answer, "")) for asked, answer in turns)
        self._inserted = [*self._inserted, *remembered]

    def ask(self, message: Message, most_tokens: int | None = None) -> Context:
        """The oldest turns are dropped while the context is longer than `most_tokens`."""
        self._asked = message
        self.lost_characters |= self._encoder.loses_characters(message.whole)
        suffix = self._encoder.suffix if self._encoder.for_encoder and not self._template.owns_special_tokens else []
        inserted = len(self._inserted)
        self._history += self._inserted
        self._inserted = ()
        if most_tokens is not None and not self._rendered:
            # A given history may be far too long, and some templates, such as Gemma 4's, take quadratic time.
            self._drop(self._turns_that_must_go(most_tokens - len(suffix)))
        appends = (self._context_ids or self._answer_ids) and self._settings.history != "render"
        context = self._appended(inserted) if appends else self._encoded_whole()
        if most_tokens is not None:
            context = self._truncated(context, most_tokens - len(suffix))
        self._context_ids = context.ids
        self._answer_ids = []
        return Context(context.ids + suffix, kept_tokens=0) if self._encoder.for_encoder else context

    def record(self, answer: str, answer_ids: list[int], unencoded: str = "", final: str | None = None) -> None:
        """Adds the answer, which `answer_ids` and then `unencoded` spell. The template closes it, not its end token.

        `final` goes into the history in its place.
        """
        space = "" if self.answers_in_mid_text else self._encoder.dropped_space(answer_ids)
        prefix = self._prefix()
        said = answer if final is None else final
        if prefix:
            remembered = self._template.remembered(prefix + space + said, "")
        else:
            remembered = self._template.remembered(said, space)
        self._history.append((self._asked, remembered))
        self._answer_in_stream = prefix + space + answer
        self._answer_ids = self._answer_ids + answer_ids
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
        self._excerpt = _Excerpt()
        self._rendered = self._render(self._history)
        self._rendered_turns = list(self._history)
        return self._context(self._rendered, self._encode_start)

    def _truncated(self, context: Context, most_tokens: int) -> Context:
        """Drops the fewest of the oldest turns that leave a context which fits."""
        drops = 0
        while len(context.ids) > most_tokens and self._history:
            drops += 1
            count = max(1, self._turns_that_must_go(most_tokens)) if drops == _DROPS_BEFORE_SEARCH + 1 else 1
            self._drop(count)
            context = self._encoded_whole()
        return context

    def _drop(self, turns: int) -> None:
        del self._history[:turns]
        self.dropped_turns += turns

    def _turns_that_must_go(self, most_tokens: int) -> int:
        """A number of turns such that dropping fewer cannot be enough.

        A context may grow when a turn is dropped, since its opening can depend on the first turns that are left.
        So the bisection is over a lower bound, which has the shortest turns in their place.
        """
        edge_turns = self._template.edge_turns

        def may_fit(dropped: int) -> bool:
            opening = [(Message(_SHORTEST_TEXT), _SHORTEST_TEXT)] * edge_turns
            text = self._render([*opening, *self._history[dropped + 2 * edge_turns :]])
            return len(self._encode_start(text)) <= most_tokens

        # The newest turns are doubled until they do not fit, so that far more than fit are never rendered.
        droppable = max(0, len(self._history) - 2 * edge_turns)
        enough = droppable
        while enough:
            kept = droppable - enough
            fewer = max(0, droppable - (2 * kept + 1))
            if not may_fit(fewer):
                return bisect_left(range(droppable), True, fewer + 1, enough, key=may_fit)
            enough = fewer
        return 0

    def _prefix(self) -> str:
        return self._template.spaced_prefix(self._rendered, self._asked.answer_prefix)

    def _context(self, text: str, encode: Callable[[str], list[int]]) -> Context:
        """Encodes the text, which ends with the assistant's header, and the answer prefix."""
        message = self._asked
        if message.context_end is None:
            return Context(encode(text + self._prefix()), 0)
        # The template may change the message's spacing, so it is asked what follows the context.
        marked = replace(message, text=MARKER + message.text[message.context_end :])
        following = self._template.render(self._settings.system, [], marked).partition(MARKER)[2]
        cut = len(text) - (first_difference(text[::-1], following[::-1]) or 0)
        head = encode(text[:cut])
        if message.is_split:
            ids = head + self._encoder.continuation(text[cut:] + self._prefix())
            return Context(ids, 0, len(head))
        ids = encode(text + self._prefix())
        return Context(ids, 0, self._encoder.tokens_covering(head, ids))

    def _appended(self, inserted: int) -> Context:
        """The last so many turns of the history are `inserted`, and not yet in the stream."""
        streamed = self._history[: len(self._history) - inserted]
        recorded = self._history[len(streamed) :]
        self._excerpt = self._excerpt.shortened(streamed, self._render, self._template)
        history = _filled(self._excerpt.turns(streamed))
        *earlier, (last_message, _) = history
        if earlier != self._rendered_turns:
            self._rendered = self._template.render(self._settings.system, earlier, last_message)
        rendered = self._render([*history, *recorded])
        marker = MARKER
        while marker in rendered:
            marker += "x"
        before, found, added = self._render([*earlier, (last_message, marker), *recorded]).partition(marker)
        if not found:
            raise InputError(
                f"The template {self._template.name} leaves out earlier answers, so turns cannot be appended. "
                "Use template.history=render."
            )
        _, last_answer = streamed[-1]
        if not rendered.endswith(added):  # what the answer says changes the text after it
            starts = (before + answer for answer in (history[-1][1], history[-1][1].strip()))
            added = next((rendered.removeprefix(start) for start in starts if rendered.startswith(start)), added)
        changes_answer = bool(last_answer) and rendered != self._rendered + self._answer_in_stream + added
        self.rewrites_history |= changes_answer or before.rstrip() != self._rendered.rstrip()
        self._rendered = rendered
        self._rendered_turns = [*history, *recorded]
        new = self._context(self._unencoded + added, self._encoder.continuation)
        kept = len(self._context_ids) + len(self._answer_ids)
        question_start = None if new.question_start is None else kept + new.question_start
        return Context(self._context_ids + (self._answer_ids + new.ids), kept, question_start)


def cut_middle(message: Message, conversation: Conversation, encoder: Encoder, longest: int) -> tuple[Message, int]:
    """Shortens a message as LongBench does, to its first and last tokens, until its context is at most `longest`.

    The number of tokens that were cut comes with it. Where earlier turns leave it no room, it stays whole.
    """
    surplus = len(conversation.copy().ask(message).ids) - longest
    if surplus <= 0:
        return message, 0
    ids = encoder.plain(message.whole)
    half = (len(ids) - surplus) // 2
    while half > 0:
        start = _whole_characters(ids[:half], encoder, is_start=True)
        end = _whole_characters(ids[-half:], encoder, is_start=False)
        shorter = _joined(message, encoder.as_text(start), encoder.as_text(end))
        # Text that is decoded and encoded again may have a few tokens more.
        surplus = len(conversation.copy().ask(shorter).ids) - longest
        if surplus <= 0:
            return shorter, len(ids) - len(start) - len(end)
        half -= (surplus + 1) // 2
    if not conversation.has_history:
        raise InputError(
            f"runner.on_overflow=cut_middle must cut a prompt to {max(longest, 0)} tokens, which leaves nothing of "
            "its message. That length is the model's context less the answer's limit, or runner.cut_to if that is "
            "less. Lower sampling.max_new_tokens, or raise runner.cut_to."
        )
    return message, 0


@dataclass(frozen=True)
class _Excerpt:
    """The turns that decide how the text of a history ends: some early ones, and all from `recent_start` on.

    Rendering only these keeps a late turn as cheap as an early one.
    """

    early: History = ()
    recent_start: int = 0

    def turns(self, history: History) -> History:
        return [*self.early, *history[self.recent_start :]]

    def shortened(self, history: History, render: Callable[[History], str], template: Template) -> "_Excerpt":
        """Leaves out the turns before the last `edge_turns`, except those within the template's reach.

        A rendering confirms that the last turns are written the same without them. That alone finds the FastChat
        templates that number their turns, since they have no source to read.
        """
        start = max(self.recent_start, template.edge_turns)
        end = len(history) - template.edge_turns
        if template.reach is None or end - start < _FEWEST_TURNS_TO_CHECK:
            return self
        early = [*self.early, *history[self.recent_start : start]]
        with_middle = [*early, *history[start:end]]
        without_middle = [
            *early,
            *(history[turn] for turn in range(start, end) if template.reach.includes(history, turn)),
        ]
        asked, answer = history[end]
        recent = [(asked, answer + MARKER), *history[end + 1 :]]

        def ending(early: History) -> str:
            return render(_filled([*early, *recent])).split(MARKER, 1)[-1]

        middle_matters = ending(with_middle) != ending(without_middle)
        return _Excerpt(with_middle if middle_matters else without_middle, end)


def _filled(history: History) -> History:
    return [(asked, answer or _SHORTEST_TEXT) for asked, answer in history]


def _whole_characters(ids: list[int], encoder: Encoder, is_start: bool) -> list[int]:
    """Drops the tokens of a character that the cut has split. SentencePiece would garble its neighbours too."""
    for dropped in range(min(_MOST_SPLIT_TOKENS + 1, len(ids))):
        kept = ids[: len(ids) - dropped] if is_start else ids[dropped:]
        text = encoder.as_text(kept)
        if (text[-1:] if is_start else text[:1]) != "\N{REPLACEMENT CHARACTER}":
            return kept
    return ids


def _joined(message: Message, start: str, end: str) -> Message:
    context_end = message.context_end
    if context_end is not None and context_end > len(start):
        context_end = len(start) + max(0, len(end) - (len(message.whole) - context_end))
    return replace(message, text=start + end, input=None, context_end=context_end)
