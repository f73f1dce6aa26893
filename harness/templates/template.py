"""What every template offers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.records import Message

History = Sequence[tuple[Message, str]]
# (system prompt or None for the template's own, earlier turns, new message) -> text that ends where the answer begins
Render = Callable[[str | None, History, Message], str]

# Stands in for a message's text, to see what a template writes around it.
MARKER = "Qz7markerXk9"
# A local template looks at no more than so many turns at each end of a history.
EDGE_TURNS = 4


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
    render_finished: Callable[[Message, str], str] | None = None
    # It writes each turn from that turn, its neighbours and the conversation's ends alone, and numbers no turn.
    # Leaving out turns from the middle of a history then changes nothing in the text of the others.
    is_local: bool = False

    def edges(self, history: History) -> History:
        """Gives the turns that decide how the text of this history ends."""
        if self.is_local and len(history) > 2 * EDGE_TURNS:
            return [*history[:EDGE_TURNS], *history[-EDGE_TURNS:]]
        return history

    def header(self) -> str:
        """Gives what it writes between the user's message and the answer."""
        return self.render(None, [], Message(MARKER)).rpartition(MARKER)[2]

    def spaced_prefix(self, rendered: str, prefix: str) -> str:
        """Gives an answer prefix, with a space before it where it would otherwise run into a plain header."""
        needs_space = prefix[:1].isalnum() and re.search(r"[\w:?.!]\Z", rendered[-1:]) and not self.source
        return f" {prefix}" if needs_space else prefix

    def remembered(self, answer: str, dropped_space: str) -> str:
        """Gives an answer as it goes into the history."""
        if self.strips_answers:
            return answer.strip()
        # A Jinja template expects a message as decoded; raw text has nothing else to part it from the prompt.
        return answer if self.source else dropped_space + answer
