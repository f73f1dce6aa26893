"""What a chat needs of a provider: a model with the settings that its sessions start from, and its turns."""

import copy
import pkgutil
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from harness.config.single_config import Single
from harness.errors import InputError
from harness.prompts.templates.selection import require_carried
from harness.prompts.templates.template import History, Template
from harness.records import FinishReason, Measures, Message
from harness.runner.notices import unread_warnings
from harness.schema import dotted
from harness.settings import RunSpec, Settings
from harness.settings.keys import DEFAULTS, unread_keys
from harness.settings.providers import provider_kind
from harness.settings.sampling import MT_BENCH
from harness.views.terminal.progress import TerminalObserver

if TYPE_CHECKING:
    from harness.providers.local.dialogue import Dialogue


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
    spec: RunSpec
    history: History
    message: Message
    dialogue: "Dialogue | None"  # the history's tokens and cache, if the engine has left any
    keep: Callable[[ChatAnswer, "Dialogue | None"], None]  # gets the answer, unless the turn fails
    is_stopped: Callable[[], bool]


class Turn(ABC):
    """One answer while it is generated. Call its methods under its session's lock.

    It advances only when someone wants its next piece, so streaming needs no thread.
    """

    def __init__(self, request: ChatRequest, observer: TerminalObserver) -> None:
        self._request = request
        self._observer = observer
        self.reader = threading.current_thread()
        self.pieces: deque[str] = deque()  # made, and not yet read
        self.error: BaseException | None = None
        self.answer: ChatAnswer | None = None
        self.is_over = False

    def advance(self) -> None:
        """Takes one step. A failure is kept for the reader, who may be another thread."""
        try:
            if self._request.is_stopped():
                self.end()
            else:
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

    def _show_prompt(self, text: str, earlier_tokens: int) -> None:
        self._observer.prompted(f"Turn {len(self._request.history)}", text, earlier_tokens)

    @abstractmethod
    def _step(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...


class ChatSetup(ABC):
    """A provider's subclass opens its model as it is made."""

    def __init__(self, config: Single, observer: TerminalObserver) -> None:
        self.observer = observer
        self._configure(config)

    @staticmethod
    def load(config: Single, observer: TerminalObserver) -> "ChatSetup":
        server = config.settings.model.server
        name = provider_kind(server).chat
        if name is None:
            raise InputError(f"model.server={server} cannot chat.")
        setup: type[ChatSetup] = pkgutil.resolve_name(name)
        return setup(config, observer)

    def changed(self, config: Single) -> Self:
        """A setup with other settings, on the same model."""
        other = copy.copy(self)
        other._configure(config)
        return other

    def session_lock(self) -> TurnLock:
        """The lock that a session holds for each step, and never while its caller reads a piece.

        Sessions that share nothing each have their own, and are answered at once.
        """
        return TurnLock()

    def require_usable(self, spec: RunSpec) -> None:
        """Checks the settings of one call, which may differ in sampling, seed and system prompt."""
        if spec.template.system != self.spec.template.system:
            require_carried(self._template, spec.template.system)

    @abstractmethod
    def begin(self, request: ChatRequest) -> Turn:
        """Call it under the session's lock."""

    @abstractmethod
    def _resolve(self, asked: Settings) -> tuple[RunSpec, Template]:
        """Fills in what the settings leave to the model, and refuses or warns of what does not suit it."""

    def _configure(self, config: Single) -> None:
        if config.settings.sampling.temperature == MT_BENCH:
            raise InputError(
                "sampling=mt_bench goes by a prompt's category, and a chat has none. Set sampling.temperature."
            )
        self.arguments = config.arguments
        self.spec, self._template = self._resolve(config.settings)
        if "template.date" in config.named_keys and config.settings.template.date and not self.spec.template.date:
            raise InputError("template.date does not apply: the template prints no date.")
        for note in (*config.notes, *unread_warnings(_unread_keys(self.spec, config.named_keys))):
            self.observer.note(note)


def _unread_keys(spec: RunSpec, named_keys: Collection[str]) -> list[str]:
    """The keys that the user set to no effect."""
    values = dotted(spec.as_tree())
    unread = [key for key in unread_keys(spec.sampling) if key in named_keys and values[key] != DEFAULTS[key]]
    return [key for key in unread if not (key == "seed" and spec.reads_seed)]
