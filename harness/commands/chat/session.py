"""Chat in Python: a model that is loaded once, and its conversations, which keep their caches between turns."""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from harness.commands.chat.setup import ChatAnswer, ChatRequest, ChatSetup, Turn
from harness.config.compose import arguments_from
from harness.config.single_config import change_chat, compose_chat
from harness.errors import InputError, RunError
from harness.prompts.templates.template import History
from harness.records import Message
from harness.runner.notices import unread_warnings
from harness.schema import replaced
from harness.settings import RunSpec, SamplingSettings
from harness.settings.keys import DEFAULTS, unread_keys
from harness.settings.sampling import CallOptions
from harness.settings.validation import validated
from harness.views.terminal.progress import TerminalObserver
from harness.wording import suggest

if TYPE_CHECKING:
    from harness.providers.local.dialogue import Dialogue


_LENGTH_LIMITS = ("max_new_tokens", "max_length")

# The counts are None only where a server gives none.
Reply = tuple[str, tuple[int | None, int | None]]
Stream = Generator[str, None, None]
Pairs = Sequence[Sequence[str]]


class UnknownKeywordError(InputError, TypeError):
    """A TypeError too, as for any function."""


class Session:
    """A conversation with a model. A turn that raises leaves it as it was."""

    def __init__(self, setup: ChatSetup, system: str | None = None, history: History = ()) -> None:
        self._setup = setup
        self._turns = list(history)
        self._spec = _with_system(setup.spec, system)
        setup.require_usable(self._spec)
        self._lock = setup.session_lock()
        self._dialogue: Dialogue | None = None  # made from `_turns` when it is needed
        self._open: Turn | None = None
        self._stops = 0  # calls of stop()
        self.last: ChatAnswer | None = None

    @property
    def history(self) -> list[tuple[str, str]]:
        return [(message.whole, response) for message, response in self._turns]

    @property
    def settings(self) -> RunSpec:
        return self._spec

    def chat(
        self, query: str, system: str | None = None, input: str | None = None, **options: Unpack[CallOptions]
    ) -> Reply:
        """Returns the response, with the tokens of the whole conversation before it and its own.

        A `system` prompt holds from this turn on.
        """
        with self._turn(self._prepare(query, system, input, options)) as turn:
            for _ in self._pieces(turn):
                pass
        assert turn.answer is not None
        return turn.answer.response, (turn.answer.context_tokens, turn.answer.response_tokens)

    def stream_chat(
        self, query: str, system: str | None = None, input: str | None = None, **options: Unpack[CallOptions]
    ) -> Stream:
        """Yields pieces of new text. If the loop is left, the conversation keeps the text that was yielded."""
        return self._stream(self._prepare(query, system, input, options))

    def stop(self) -> None:
        """Ends the answers asked for so far, after the present step. Any thread or signal handler may call it."""
        self._stops += 1

    def reset(self) -> None:
        """Forgets the turns, and keeps the system prompt."""
        with self._alone():
            self._turns = []
            self._dialogue = None
            self.last = None

    def configure(self, overrides: Sequence[str]) -> None:
        """Changes settings for the turns to come, in the command line's grammar. The model stays as it is."""
        with self._alone():
            before = self._spec
            config = change_chat(self._setup.arguments, overrides)
            setup = self._setup.changed(config)
            spec = _with_system(setup.spec, None if "template.system" in config.named_keys else before.template.system)
            setup.require_usable(spec)
            self._setup = setup
            self._spec = spec
            if spec.template != before.template:
                self._dialogue = None
            elif self._dialogue is not None and spec.cache != before.cache:
                self._dialogue.cache = None

    def _prepare(self, query: str, system: str | None, input: str | None, options: CallOptions) -> Callable[[], Turn]:
        """Checks a call at once, although a stream begins only when it is read. Returns what begins its turn."""
        message = Message(_checked_text(query, "query"), None if input is None else _checked_text(input, "input"))
        begin = partial(self._begin, message, system, options, self._stops)
        for warning in _option_warnings(self._spec_for(system, options), options):
            self._setup.observer.note(warning)
        return begin

    def _spec_for(self, system: str | None, options: CallOptions) -> RunSpec:
        spec = _with_options(_with_system(self._spec, system), options)
        self._setup.require_usable(spec)
        return spec

    def _stream(self, begin: Callable[[], Turn]) -> Stream:
        with self._turn(begin) as turn, closing(self._pieces(turn)) as pieces:
            yield from pieces

    def _pieces(self, turn: Turn) -> Stream:
        while turn.pieces or not turn.is_over:
            with self._lock:
                turn.reader = threading.current_thread()
                if not (turn.pieces or turn.is_over):
                    turn.advance()
                piece = turn.pieces.popleft() if turn.pieces else ""
            if piece:
                yield piece
        with self._lock:  # another thread may be in the middle of ending it
            if turn.error is not None:
                raise turn.error

    @contextmanager
    def _turn(self, begin: Callable[[], Turn]) -> Iterator[Turn]:
        with self._alone():
            turn = self._open = begin()
        try:
            yield turn
        finally:
            with self._lock:
                turn.end()
                if self._open is turn:
                    self._open = None

    def _begin(self, message: Message, system: str | None, options: CallOptions, stops_before: int) -> Turn:
        spec = self._spec_for(system, options)
        earlier = self._dialogue if spec.template == self._spec.template else None

        def keep(answer: ChatAnswer, dialogue: "Dialogue | None") -> None:
            self._turns.append((message, answer.response))
            self._spec = _with_system(self._spec, system)
            self._dialogue = dialogue
            self.last = answer

        request = ChatRequest(spec, tuple(self._turns), message, earlier, keep, lambda: self._stops != stops_before)
        turn = self._setup.begin(request)
        if self._dialogue is not None:
            self._dialogue.cache = None  # the turn has it now, and one that fails leaves it in no known state
        return turn

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Holds the lock once no answer is open. This thread's own is cut short, and another thread's is finished."""
        while True:
            with self._lock:
                turn = self._open
                if turn is None or turn.is_over:
                    yield
                    return
                if turn.reader is threading.current_thread():
                    turn.end()
                    turn.error = RunError("This answer was cut short by a later call on its session.")
                else:
                    turn.advance()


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
        return self._setup.spec

    def chat(
        self,
        query: str,
        history: Pairs | None = None,
        system: str | None = None,
        input: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Reply:
        """Returns `(response, (prompt_tokens, response_tokens))`. `history` holds earlier `(query, response)` pairs."""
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


def _with_options(spec: RunSpec, options: Mapping[str, Any]) -> RunSpec:
    """Lays the settings of one call over the configured ones."""
    if "history" in options:
        raise UnknownKeywordError("A session takes no history: it keeps its own.")
    for name in options:
        if name not in CallOptions.__annotations__:
            raise UnknownKeywordError(
                f"There is no setting {name} for a call. {suggest(name, CallOptions.__annotations__)}"
            )
    given = {name: _plain(value) for name, value in options.items() if value is not None}
    do_sample = given.pop("do_sample", None)
    seed = given.pop("seed", spec.seed)
    if not isinstance(do_sample, bool | None):
        raise InputError(f"do_sample={do_sample!r} is not valid: it must be true or false.")

    values = spec.sampling.model_dump()
    if given.keys() & _LENGTH_LIMITS:
        values |= dict.fromkeys(_LENGTH_LIMITS)
    if do_sample and not values["temperature"]:
        values["temperature"] = 1.0
    sampling = validated(SamplingSettings, values | given, "sampling")
    if isinstance(sampling.temperature, str):
        raise InputError(f"temperature={sampling.temperature!r} is not valid in a chat: it must be a number.")
    if do_sample is False:
        sampling = replaced(sampling, temperature=0.0)
    groups = {name: getattr(spec, name) for name in RunSpec.model_fields}
    return validated(RunSpec, groups | {"sampling": sampling, "seed": seed})


def _option_warnings(spec: RunSpec, options: Mapping[str, Any]) -> Iterator[str]:
    """Warns of the options that have no effect. They must already be applied to `spec`."""
    if options.get("do_sample") is False and options.get("temperature"):
        yield "Warning: do_sample=False makes the answer greedy, whatever the temperature."
    if options.get("do_sample") and not spec.sampling.temperature:
        yield "Warning: temperature=0 makes the answer greedy, although do_sample=True."
    values = {name if name == "seed" else f"sampling.{name}": value for name, value in options.items()}
    unread = [key for key in unread_keys(spec.sampling) if values.get(key) not in (None, DEFAULTS[key])]
    yield from unread_warnings(unread)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _with_system(spec: RunSpec, system: str | None) -> RunSpec:
    if system is None:
        return spec
    return replaced(spec, template=replaced(spec.template, system=_checked_text(system, "system")))


def _as_history(pairs: Pairs | None) -> History:
    is_list = isinstance(pairs, list | tuple | None)
    if not (is_list and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs or ())):
        raise InputError("history must be a list of (query, response) pairs.")
    return [
        (Message(_checked_text(query, "A query in history")), _checked_text(response, "A response in history"))
        for query, response in pairs or ()
    ]


def _checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be text, and is {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} holds half of a character, or bytes that are not UTF-8.") from None
    return text
