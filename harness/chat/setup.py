"""Chat's part of the seam between the engine and a server: a model with the settings that its sessions start from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from harness.chat.lock import TurnLock
from harness.chat.turn import ChatRequest, Turn
from harness.config.compose import Arguments
from harness.config.single_config import Single
from harness.errors import InputError
from harness.planning.unread_keys import unread_warnings
from harness.settings import ResolvedSettings, dotted
from harness.settings.keys import DEFAULTS, unread_keys
from harness.settings.sampling import MT_BENCH
from harness.terminal.progress import TerminalObserver


@dataclass(frozen=True)
class ChatSetup(ABC):
    arguments: Arguments
    settings: ResolvedSettings
    observer: TerminalObserver

    @staticmethod
    def load(config: Single, observer: TerminalObserver) -> "ChatSetup":
        # Each is imported when it is needed, so that a chat with a server loads no torch.
        if config.settings.model.server is not None:
            from harness.chat.served import ServedSetup

            return ServedSetup.connect(config, observer)
        from harness.chat.local import LocalSetup

        return LocalSetup.open(config, observer)

    @abstractmethod
    def changed(self, config: Single) -> Self:
        """Gives a setup with other settings, on the same model."""

    @abstractmethod
    def session_lock(self) -> TurnLock:
        """Gives the lock that a session holds for each step, and never while its caller reads a piece."""

    @abstractmethod
    def require_usable(self, settings: ResolvedSettings) -> None:
        """Checks the settings of one call, which may differ in sampling, seed and system prompt."""

    @abstractmethod
    def begin(self, request: ChatRequest) -> Turn:
        """Call it under the session's lock."""


def require_one_temperature(config: Single) -> None:
    if config.settings.sampling.temperature == MT_BENCH:
        raise InputError(
            "sampling=mt_bench goes by a prompt's category, and a chat has none. Set sampling.temperature."
        )


def config_warnings(config: Single, settings: ResolvedSettings) -> Iterator[str]:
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
