"""A conversation that keeps its cache between turns."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from harness.commands.chat.setup import ChatAnswer, ChatRequest, ChatSetup, Turn
from harness.config.single_config import change_chat
from harness.errors import InputError, RunError
from harness.prompts.templates.template import History
from harness.records import Message
from harness.runner.notices import unread_warnings
from harness.settings import RunSpec, SamplingSettings, Settings
from harness.settings.keys import DEFAULTS, unread_keys
from harness.settings.sampling import CallOptions
from harness.settings.validation import validated
from harness.wording import suggest

if TYPE_CHECKING:
    from harness.providers.local.dialogue import Dialogue


# ~ The settings of one call, laid over those that the model was configured with.


_LENGTH_LIMITS = ("max_new_tokens", "max_length")


class UnknownKeywordError(InputError, TypeError):
    """A TypeError too, as for any function."""


def with_options(settings: RunSpec, options: Mapping[str, Any]) -> RunSpec:
    if "history" in options:
        raise UnknownKeywordError("A session takes no history: it keeps its own.")
    for name in options:
        if name not in CallOptions.__annotations__:
            raise UnknownKeywordError(
                f"There is no setting {name} for a call. {suggest(name, CallOptions.__annotations__)}"
            )
    given = {name: _plain(value) for name, value in options.items() if value is not None}
    do_sample = given.pop("do_sample", None)
    seed = given.pop("seed", settings.seed)
    if not isinstance(do_sample, bool | None):
        raise InputError(f"do_sample={do_sample!r} is not valid: it must be true or false.")

    values = settings.sampling.model_dump()
    if given.keys() & _LENGTH_LIMITS:
        values |= dict.fromkeys(_LENGTH_LIMITS)
    if do_sample and not values["temperature"]:
        values["temperature"] = 1.0
    sampling = validated(SamplingSettings, values | given, "sampling")
    if isinstance(sampling.temperature, str):
        raise InputError(f"temperature={sampling.temperature!r} is not valid in a chat: it must be a number.")
    if do_sample is False:
        sampling = sampling.model_copy(update={"temperature": 0.0})
    return validated(
        RunSpec, {name: getattr(settings, name) for name in RunSpec.model_fields} | {"sampling": sampling, "seed": seed}
    )


def option_warnings(settings: Settings, options: Mapping[str, Any]) -> Iterator[str]:
    """Warns of the options that have no effect. They must already be applied to `settings`."""
    if options.get("do_sample") is False and options.get("temperature"):
        yield "Warning: do_sample=False makes the answer greedy, whatever the temperature."
    if options.get("do_sample") and not settings.sampling.temperature:
        yield "Warning: temperature=0 makes the answer greedy, although do_sample=True."
    values = {name if name == "seed" else f"sampling.{name}": value for name, value in options.items()}
    unread = [key for key in unread_keys(settings.sampling) if values.get(key) not in (None, DEFAULTS[key])]
    yield from unread_warnings(unread)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


# The counts are None only where a server gives none.
Reply = tuple[str, tuple[int | None, int | None]]
Stream = Generator[str, None, None]


@dataclass(frozen=True)
class _Request:
    message: Message
    system: str | None
    options: CallOptions
    stops_before: int


class Session:
    """A conversation with a model. A turn that raises leaves it as it was."""

    def __init__(self, setup: ChatSetup, system: str | None = None, history: History = ()) -> None:
        self._setup = setup
        self._turns = list(history)
        self._settings = _usable(setup, _with_system(setup.settings, system))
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
        return self._settings

    def chat(
        self, query: str, system: str | None = None, input: str | None = None, **options: Unpack[CallOptions]
    ) -> Reply:
        """Gives the response, with the tokens of the whole conversation before it and its own.

        A `system` prompt holds from this turn on.
        """
        with self._turn(self._request(query, system, input, options)) as turn:
            for _ in self._pieces(turn):
                pass
        assert turn.answer is not None
        return turn.answer.response, (turn.answer.context_tokens, turn.answer.response_tokens)

    def stream_chat(
        self, query: str, system: str | None = None, input: str | None = None, **options: Unpack[CallOptions]
    ) -> Stream:
        """Yields pieces of new text. If the loop is left, the conversation keeps the text that was yielded."""
        return self._stream(self._request(query, system, input, options))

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
            before = self.settings
            config = change_chat(self._setup.arguments, overrides)
            setup = self._setup.changed(config)
            system = None if "template.system" in config.named_keys else before.template.system
            self._settings = _usable(setup, _with_system(setup.settings, system))
            self._setup = setup
            if self.settings.template != before.template:
                self._dialogue = None
            elif self._dialogue is not None and self.settings.cache != before.cache:
                self._dialogue.cache = None

    def _request(self, query: str, system: str | None, input: str | None, options: CallOptions) -> _Request:
        message = Message(checked_text(query, "query"), None if input is None else checked_text(input, "input"))
        request = _Request(message, system, options, self._stops)
        # Checked now, although a stream begins only when it is read.
        for warning in option_warnings(self._settings_for(request), options):
            self._setup.observer.note(warning)
        return request

    def _settings_for(self, request: _Request) -> RunSpec:
        return _usable(self._setup, with_options(_with_system(self.settings, request.system), request.options))

    def _stream(self, request: _Request) -> Stream:
        with self._turn(request) as turn, closing(self._pieces(turn)) as pieces:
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
    def _turn(self, request: _Request) -> Iterator[Turn]:
        with self._alone():
            turn = self._open = self._begin(request)
        try:
            yield turn
        finally:
            with self._lock:
                turn.end()
                if self._open is turn:
                    self._open = None

    def _begin(self, request: _Request) -> Turn:
        settings = self._settings_for(request)
        earlier = self._dialogue if settings.template == self.settings.template else None

        def keep(answer: ChatAnswer, dialogue: "Dialogue | None") -> None:
            self._turns.append((request.message, answer.response))
            self._settings = _with_system(self.settings, request.system)
            self._dialogue = dialogue
            self.last = answer

        def is_stopped() -> bool:
            return self._stops != request.stops_before

        turn = self._setup.begin(ChatRequest(settings, tuple(self._turns), request.message, earlier, keep, is_stopped))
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


def checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be text, and is {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} holds half of a character, or bytes that are not UTF-8.") from None
    return text


def _usable(setup: ChatSetup, settings: RunSpec) -> RunSpec:
    setup.require_usable(settings)
    return settings


def _with_system(settings: RunSpec, system: str | None) -> RunSpec:
    if system is None:
        return settings
    template = settings.template.model_copy(update={"system": checked_text(system, "system")})
    return settings.model_copy(update={"template": template})
