"""A chat with a model on a server."""

from dataclasses import dataclass, replace
from typing import Self

from harness.commands.chat.setup import (
    ChatAnswer,
    ChatRequest,
    ChatSetup,
    ContextFullError,
    Turn,
    TurnLock,
    config_warnings,
    require_one_temperature,
)
from harness.config.single_config import Single
from harness.prompts.templates.selection import require_carried
from harness.prompts.templates.template import Template
from harness.providers.served.client import ServerClient
from harness.providers.served.dialogue import (
    ResponsePieces,
    ServedRules,
    overflow_warning,
    served_measures,
    shown_request,
)
from harness.providers.served.facts import client_for, mismatches, read_facts
from harness.providers.served.faults import PromptTooLongError
from harness.providers.served.replies import Chunk, Reply
from harness.providers.served.requests import Session
from harness.reasoning import split_at_tags
from harness.records import MESSAGE_ID, TurnKey
from harness.runner.provider import resolve_for_text
from harness.settings import RunSpec
from harness.views.terminal.progress import TerminalObserver


@dataclass(frozen=True)
class ServedSetup(ChatSetup):
    template: Template
    client: ServerClient
    session: Session

    @classmethod
    def open(cls, config: Single, observer: TerminalObserver) -> Self:
        rules = _rules(config, observer)
        client = client_for(rules.settings.model, observer.note)
        facts = read_facts(client, rules.endpoint)
        for warning in mismatches(facts, rules.endpoint):
            observer.note(warning)
        return cls(config.arguments, rules.settings, observer, rules.template, client, Session(facts.context))

    def changed(self, config: Single) -> Self:
        rules = _rules(config, self.observer)
        return replace(self, arguments=config.arguments, settings=rules.settings, template=rules.template)

    def session_lock(self) -> TurnLock:
        return TurnLock()  # sessions share nothing, so they are answered at once

    def require_usable(self, settings: RunSpec) -> None:
        if settings.template.system != self.settings.template.system:
            require_carried(self.template, settings.template.system)
        for warning in ServedRules(settings, self.template).warnings():
            self.observer.note(warning)

    def begin(self, request: ChatRequest) -> Turn:
        return _ServedTurn(self, request)


def _rules(config: Single, observer: TerminalObserver) -> ServedRules:
    require_one_temperature(config)
    settings, template = resolve_for_text(config.settings, observer.note)
    rules = ServedRules(settings, template)
    for warning in (*config_warnings(config, settings), *rules.warnings()):
        observer.note(warning)
    return rules


class _ServedTurn(Turn):
    """A step reads one chunk."""

    def __init__(self, setup: ServedSetup, request: ChatRequest) -> None:
        super().__init__()
        self._setup = setup
        self._request = request
        self._rules = ServedRules(request.settings, setup.template)
        number = len(request.history)
        key = TurnKey(MESSAGE_ID, number, 0)
        self._sent = self._rules.request(None, request.history, request.message, key, setup.session)
        if request.settings.runner.verbose:
            setup.observer.prompted(f"Turn {number}", shown_request(self._sent), 0)
        self._stream = setup.client.stream(self._sent.path, self._sent.body)
        self._chunks: list[Chunk] = []
        self._text = ResponsePieces()
        self._is_whole = False

    def _step(self) -> None:
        if self._request.is_stopped():
            self.end()
            return
        try:
            chunk = next(self._stream, None)
        except PromptTooLongError as error:
            raise ContextFullError(f"{error} The choices: a shorter message, or a lower max_new_tokens.") from None
        if chunk is None:
            self._is_whole = True
            self.end()
            return
        self._chunks.append(chunk)
        piece = self._text.add(chunk)
        if piece:
            self.pieces.append(piece)

    def _close(self) -> None:
        self._stream.close()  # which tells the server to stop
        reply = Reply.of(self._chunks)
        response = ResponsePieces().add(reply)
        reasoning, final = split_at_tags(response)
        answer = ChatAnswer(
            response=response,
            response_ids=[],
            finish_reason="interrupted",
            context_tokens=reply.prompt_tokens,
            dropped_turns=0,
            measures=served_measures(reply),
            reasoning=reasoning,
            final_response=final,
            response_tokens=reply.completion_tokens,
        )
        self.answer = self._finished(answer, reply) if self._is_whole else answer
        if self._is_whole or response:
            self._request.keep(self.answer, None)

    def _finished(self, answer: ChatAnswer, reply: Reply) -> ChatAnswer:
        observer = self._setup.observer
        whole = self._rules.answer(self._request.message, reply, self._setup.session.context)
        for surprise in self._rules.surprises(reply):
            observer.note(surprise)
        if whole.finish_reason == "overflow":
            observer.say(overflow_warning(self._setup.session.context))
        parts = whole.parts
        return replace(
            answer, finish_reason=whole.finish_reason, reasoning=parts.reasoning, final_response=parts.final_response
        )
