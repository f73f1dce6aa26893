"""Chat's part of the seam between the engine and a server: a model with the settings that its sessions start from."""

import pkgutil
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from harness.config.compose import Arguments
from harness.config.single_config import Single
from harness.errors import InputError
from harness.prompts.templates.template import History
from harness.records import FinishReason, Measures, Message
from harness.runner.notices import unread_warnings
from harness.schema import dotted
from harness.settings import RunSpec
from harness.settings.keys import DEFAULTS, unread_keys
from harness.settings.providers import provider_kind
from harness.settings.sampling import MT_BENCH
from harness.views.terminal.progress import TerminalObserver

if TYPE_CHECKING:
    from harness.providers.local.dialogue import Dialogue


# ~ A lock that threads take in turn.


class TurnLock:
    """A fair, re-entrant lock.

    A plain one would go straight back to the thread that let go of it, and a long answer would starve the rest.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._gate = threading.RLock()

    def __enter__(self) -> None:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            self._lock.acquire()
            return
        with self._gate:  # held by whoever is next
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


# ~ One answer while it is made. It advances only when someone wants its next piece, so streaming needs no thread.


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
    settings: RunSpec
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


@dataclass(frozen=True)
class ChatSetup(ABC):
    arguments: Arguments
    settings: RunSpec
    observer: TerminalObserver

    @staticmethod
    def load(config: Single, observer: TerminalObserver) -> "ChatSetup":
        model = config.settings.model
        name = provider_kind(model.server).chat
        if name is None:
            raise InputError(f"model.server={model.server} cannot chat.")
        setup: type[ChatSetup] = pkgutil.resolve_name(name)
        return setup.open(config, observer)

    @classmethod
    @abstractmethod
    def open(cls, config: Single, observer: TerminalObserver) -> Self: ...

    @abstractmethod
    def changed(self, config: Single) -> Self:
        """Gives a setup with other settings, on the same model."""

    @abstractmethod
    def session_lock(self) -> TurnLock:
        """Gives the lock that a session holds for each step, and never while its caller reads a piece."""

    @abstractmethod
    def require_usable(self, settings: RunSpec) -> None:
        """Checks the settings of one call, which may differ in sampling, seed and system prompt."""

    @abstractmethod
    def begin(self, request: ChatRequest) -> Turn:
        """Call it under the session's lock."""


def require_one_temperature(config: Single) -> None:
    if config.settings.sampling.temperature == MT_BENCH:
        raise InputError(
            "sampling=mt_bench goes by a prompt's category, and a chat has none. Set sampling.temperature."
        )


def config_warnings(config: Single, settings: RunSpec) -> Iterator[str]:
    """Warns of the keys that have no effect once the settings are resolved, or refuses them."""
    if "template.date" in config.named_keys and config.settings.template.date and not settings.template.date:
        raise InputError("template.date does not apply: the template prints no date.")
    values = dotted(settings.as_tree())
    unread = [
        key for key in unread_keys(settings.sampling) if key in config.named_keys and values[key] != DEFAULTS[key]
    ]
    if values.get("cache.seed") == settings.seed:
        unread = [key for key in unread if key != "seed"]
    yield from config.notes
    yield from unread_warnings(unread)
