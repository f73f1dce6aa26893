"""Drives `task=generate` on a server: a request for every turn of every prompt."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError
from harness.prompts.templates.template import PLAIN_TEMPLATES, Template
from harness.providers.served.client import Ended
from harness.providers.served.dialogue import (
    ServedAnswer,
    ServedRules,
    overflow_warning,
    served_measures,
    shown_request,
)
from harness.providers.served.faults import PromptTooLongError
from harness.providers.served.replies import Reply
from harness.providers.served.requests import ServerRequest, Session
from harness.reasoning import ResponseParts
from harness.records import Message, Prompt, ServerReport, TurnRecord
from harness.runner.driver import Driver, TurnRequest, sampling_for
from harness.schema import replaced
from harness.settings import RunSpec
from harness.wording import Note

# One conversation. It yields each turn with its request, and is sent what came of that.
ServedScript = Generator[tuple[TurnRequest, ServerRequest], Ended, None]

_NO_REPLY = Reply.of([])
_NO_ANSWER = ServedAnswer("", ResponseParts(None, "", 0), "overflow")


@dataclass
class ServedHooks:
    """What a conversation may use while it runs."""

    record: Callable[[TurnRecord], None]
    note: Note
    journalled: Mapping[int, Sequence[TurnRecord]]
    session: Session
    has_met_long_prompt: bool = False  # the server's words are quoted only for the first


class ServedDriver(Driver):
    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template) -> None:
        super().__init__(spec, prompts, template)
        self.rules = ServedRules(spec, template)
        self._rehearse()

    def scripts(self, hooks: ServedHooks) -> Iterator[ServedScript]:
        return (self._converse(index, hooks) for index in range(self.conversation_count))

    def hardware(self) -> dict[str, Any]:
        return {"server_url": self.spec.model.url}

    def first_prompt(self) -> tuple[str, int | None]:
        turn = self.conversations.requests(0)[0]
        prompt = turn.prompt
        rules = self._rules_for(prompt)
        return shown_request(rules.request(prompt.system, prompt.history, turn.message, turn.key, Session())), None

    def _rules_for(self, prompt: Prompt) -> ServedRules:
        if prompt.ends_at_newline:
            raise InputError(
                f"The prompt {prompt.id} is answered up to a newline token, as LongBench asks, and a server cannot "
                "be told that. Leave its subset out, or use a local model."
            )
        settings = replaced(self.spec, sampling=sampling_for(self.spec.sampling, prompt))
        return ServedRules(settings, PLAIN_TEMPLATES["raw"] if prompt.is_untemplated else self.template)

    def _rehearse(self) -> None:
        """Makes one request of each kind and sends none, so that what cannot be sent is refused before the first."""
        kinds_seen = set()
        for index in range(0, self.conversation_count, self.spec.sampling.samples):
            for number, turn in enumerate(self.conversations.requests(index)):
                prompt = turn.prompt
                has_history = bool(number or prompt.history)
                has_prefix = bool(turn.message.answer_prefix)
                kind = (prompt.is_untemplated, prompt.ends_at_newline, prompt.max_new_tokens, has_prefix, has_history)
                if kind not in kinds_seen:
                    kinds_seen.add(kind)
                    history = [(Message("Hello"), "Hello")] if has_history else []
                    self._rules_for(prompt).request(prompt.system, history, turn.message, turn.key, Session())

    def _converse(self, index: int, hooks: ServedHooks) -> ServedScript:
        """Runs one conversation. Journalled turns are taken from their text, and the rest are asked."""
        turns = self.conversations.requests(index)
        first = turns[0].prompt
        history = list(first.history)
        has_overflowed = False
        for turn, record in itertools.zip_longest(turns, hooks.journalled.get(index, ())):
            if record is None:
                rules = self._rules_for(turn.prompt)
                request = rules.request(first.system, history, turn.message, turn.key, hooks.session)
                ended = None if has_overflowed else (yield turn, request)
                record = _record(turn, rules, ended, hooks)
                hooks.record(record)
            elif turn is None or (record.key, record.prompt) != (turn.key, turn.message.whole):
                raise InputError(
                    f"The journal's turn {record.turn} of prompt {record.prompt_id} does not follow from the turns "
                    "before it, so it was edited. Run it into a new folder."
                )
            has_overflowed |= record.finish_reason == "overflow"
            history.append((turn.message, record.answer_prefix + record.response))


def _record(turn: TurnRequest, rules: ServedRules, ended: Ended | None, hooks: ServedHooks) -> TurnRecord:
    """Makes a turn's record, or raises its request's fault. A prompt that is too long is recorded as overflow.

    `ended` is None if no request was sent, since an earlier turn overflowed.
    """
    reply = _NO_REPLY
    answer = _NO_ANSWER
    measures = served_measures(reply)
    if ended is not None and isinstance(ended.outcome, Reply):
        reply = ended.outcome
        answer = rules.answer(turn.message, reply, hooks.session.context)
        measures = served_measures(reply, ended.share_s, ended.at_once)
        for surprise in rules.surprises(reply):
            hooks.note(surprise)
        if answer.finish_reason == "overflow":
            hooks.note(overflow_warning(hooks.session.context))
    elif ended is not None and isinstance(ended.outcome, PromptTooLongError):
        if not hooks.has_met_long_prompt:
            hooks.note(f"Warning: {turn.key} is recorded as overflow, as are any others like it. {ended.outcome}")
        hooks.has_met_long_prompt = True
    elif ended is not None and isinstance(ended.outcome, Exception):
        raise ended.outcome
    response_tokens = 0 if reply is _NO_REPLY else reply.completion_tokens
    report = ServerReport(reply.model, reply.fingerprint, reply.prompt_tokens, response_tokens)
    sampling = rules.settings.sampling
    return turn.text_record(sampling, answer.response, answer.finish_reason, measures, answer.parts, report)
