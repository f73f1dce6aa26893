"""One answer while it is made. It advances only when someone wants its next piece, so streaming needs no thread."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from harness.errors import InputError
from harness.records import FinishReason, Measures, Message
from harness.settings import ResolvedSettings
from harness.templates.template import History

if TYPE_CHECKING:
    from harness.drivers.dialogue import Dialogue


class ContextFullError(InputError):
    """The conversation leaves no room for an answer."""


@dataclass(frozen=True)
class ChatAnswer:
    response: str
    response_ids: list[int]  # with the end token, or those of the stop string; a server gives none
    finish_reason: FinishReason | Literal["interrupted"]
    context_tokens: int | None  # None where a server does not count them, as for `response_tokens`
    dropped_turns: int  # that `truncate` has dropped from the conversation so far
    measures: Measures
    reasoning: str | None
    final_response: str  # `response` without the reasoning
    response_tokens: int | None


@dataclass(frozen=True)
class ChatRequest:
    settings: ResolvedSettings
    history: History
    message: Message
    dialogue: "Dialogue | None"  # the history's tokens and cache, if the engine has left any
    keep: Callable[[ChatAnswer, "Dialogue | None"], None]  # gets the answer, unless the turn fails
    is_stopped: Callable[[], bool]


class Turn(ABC):
    """One answer while it is generated. Call its methods under its session's lock."""

    def __init__(self) -> None:
        self.reader = threading.current_thread()
        self.pieces: deque[str] = deque()  # made, and not yet read
        self.error: BaseException | None = None
        self.answer: ChatAnswer | None = None
        self.is_over = False

    def advance(self) -> None:
        """Takes one step. A failure is kept for the reader, who may be another thread."""
        try:
            self._step()
        except BaseException as error:
            self.error = error
            self.is_over = True
            if not isinstance(error, Exception):
                raise

    def end(self) -> None:
        """Keeps the answer as far as it has come. A turn that is stopped before its first token leaves no trace."""
        if not self.is_over:
            self.is_over = True
            self._close()

    @abstractmethod
    def _step(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...
