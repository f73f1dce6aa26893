"""A model that is loaded once and asked many times."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from harness.commands.chat.session import Reply, Session, Stream, checked_text
from harness.commands.chat.setup import ChatSetup
from harness.config.compose import arguments_from
from harness.config.single_config import compose_chat
from harness.errors import InputError
from harness.prompts.templates.template import History
from harness.records import Message
from harness.settings import RunSpec
from harness.settings.sampling import CallOptions
from harness.views.terminal.progress import TerminalObserver

Pairs = Sequence[Sequence[str]]


class ChatModel:
    """A model to chat with. Calls from several threads are safe: a local model takes them in turns, a step each."""

    def __init__(
        self,
        settings: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        trust_code: bool = False,
    ) -> None:
        """Loads the model.

        `settings` are groups and keys with their values, or command-line overrides. They win over `config`.
        """
        if isinstance(settings, str | os.PathLike):
            raise InputError(f"The settings must be a mapping, such as {{'model.name': {str(settings)!r}}}, or a list.")
        arguments = arguments_from(settings or (), None if config is None else Path(config), trust_code)
        self._setup = ChatSetup.load(compose_chat(arguments), TerminalObserver())

    @property
    def settings(self) -> RunSpec:
        """The settings, with the commit, device, dtype and template resolved."""
        return self._setup.settings

    def chat(
        self,
        query: str,
        history: Pairs | None = None,
        system: str | None = None,
        input: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Reply:
        """Gives `(response, (prompt_tokens, response_tokens))`. `history` holds earlier `(query, response)` pairs."""
        return Session(self._setup, system, _as_history(history)).chat(query, None, input, **options)

    def stream_chat(
        self,
        query: str,
        history: Pairs | None = None,
        system: str | None = None,
        input: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream:
        """Yields pieces of new text, which join to the response of `chat`. Leaving the loop stops the work."""
        return Session(self._setup, system, _as_history(history)).stream_chat(query, None, input, **options)

    def session(self, system: str | None = None) -> Session:
        return Session(self._setup, system)


def _as_history(pairs: Pairs | None) -> History:
    wrong = InputError("history must be a list of (query, response) pairs.")
    if not isinstance(pairs, list | tuple | None):
        raise wrong
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs or ()):
        raise wrong
    return [
        (Message(checked_text(query, "A query in history")), checked_text(response, "A response in history"))
        for query, response in pairs or ()
    ]
