"""A chat with a model on a server."""

from harness.commands.chat.setup import ChatAnswer, ChatRequest, ChatSetup, ContextFullError, Turn
from harness.config.single_config import Single
from harness.prompts.templates.template import Template
from harness.providers.served.client import ServerClient
from harness.providers.served.dialogue import ResponsePieces, ServedRules, overflow_warning, served_measures
from harness.providers.served.facts import check_server
from harness.providers.served.faults import PromptTooLongError
from harness.providers.served.replies import Chunk, Reply
from harness.providers.served.requests import Endpoint, Session
from harness.records import MESSAGE_ID, TurnKey
from harness.runner.provider import resolve_for_text
from harness.settings import RunSpec, Settings
from harness.views.terminal.progress import TerminalObserver


class ServedSetup(ChatSetup):
    def __init__(self, config: Single, observer: TerminalObserver) -> None:
        super().__init__(config, observer)
        endpoint = Endpoint.of(self.spec.model)
        self.client = ServerClient.of(endpoint, observer.note)
        self.session = Session(check_server(self.client, endpoint, observer.note).context)

    def require_usable(self, spec: RunSpec) -> None:
        super().require_usable(spec)
        self._check(spec, self._template)

    def begin(self, request: ChatRequest) -> Turn:
        return _ServedTurn(request, self, ServedRules(request.spec, self._template))

    def _resolve(self, asked: Settings) -> tuple[RunSpec, Template]:
        spec, template = resolve_for_text(asked, self.observer.note)
        self._check(spec, template)
        return spec, template

    def _check(self, spec: RunSpec, template: Template) -> None:
        for warning in ServedRules(spec, template).warnings():
            self.observer.note(warning)


class _ServedTurn(Turn):
    """A step reads one chunk."""

    def __init__(self, request: ChatRequest, setup: ServedSetup, rules: ServedRules) -> None:
        super().__init__(request, setup.observer)
        self._rules = rules
        self._context = setup.session.context
        key = TurnKey(MESSAGE_ID, len(request.history), 0)
        sent = rules.request(None, request.history, request.message, key, setup.session)
        if request.spec.runner.verbose:
            self._show_prompt(sent.text, 0)
        self._stream = setup.client.stream(sent.path, sent.body)
        self._chunks: list[Chunk] = []
        self._text = ResponsePieces()
        self._is_whole = False

    def _step(self) -> None:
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
        answer = self._rules.answer(self._request.message, reply, self._context)
        if self._is_whole:
            for surprise in self._rules.surprises(reply):
                self._observer.note(surprise)
            if answer.finish_reason == "overflow":
                self._observer.say(overflow_warning(self._context))
        self.answer = ChatAnswer(
            response=answer.response,
            response_ids=[],
            finish_reason=answer.finish_reason if self._is_whole else "interrupted",
            context_tokens=reply.prompt_tokens,
            dropped_turns=0,
            measures=served_measures(reply),
            reasoning=answer.parts.reasoning,
            final_response=answer.parts.final_response,
            response_tokens=reply.completion_tokens,
        )
        if self._is_whole or answer.response:
            self._request.keep(self.answer, None)
