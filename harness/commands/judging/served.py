"""A judge behind an OpenAI-style server."""

import json
import re
from collections import deque
from collections.abc import Sequence
from urllib.parse import urlsplit

from harness.commands.judging.protocol import Fault, JudgePrompt, JudgeReply, Keep
from harness.commands.judging.settings import GROUP, JudgeSettings
from harness.files.text import text_sha256
from harness.prompts.templates.template import as_messages
from harness.providers.served.client import RequestPool, ServerClient
from harness.providers.served.facts import check_server
from harness.providers.served.faults import BusyError, PromptTooLongError, ServerError, UnusableServerError
from harness.providers.served.replies import FILTERED, Reply
from harness.providers.served.requests import ServerRequest, Session, sampling_fields
from harness.records import Message
from harness.settings import SamplingSettings
from harness.settings.model import is_loopback
from harness.wording import Note

# One prompt may make a server fail again and again. So many in a row mean that the server itself is at fault.
_MOST_FAILURES_IN_A_ROW = 24
# A refusal need not name its cause. After so many, and no reply at all, it is unlikely to lie in the prompts.
_MOST_REFUSALS_BEFORE_A_REPLY = 5
_WITHHELD = "The server's content filter withheld this reply."


class ServedJudge:
    is_pinned = False

    def __init__(self, settings: JudgeSettings, note: Note) -> None:
        self._max_new_tokens = settings.max_new_tokens
        self._note = note
        self._endpoint = settings.endpoint
        self._url = self._endpoint.url
        self._session = Session()
        self._has_replied = False
        is_openai = settings.server == "openai"
        # OpenAI's defaults are neutral, so it gets FastChat's request.
        self._sampling = {"temperature": 0} if is_openai else sampling_fields(SamplingSettings(), settings.server)
        fields = {"temperature": 0, "max_tokens": settings.max_new_tokens, **settings.fields}
        chosen = {name: value for name, value in fields.items() if value is not None}
        self.identity = json.dumps(["server" if is_openai else settings.server, settings.name, chosen], sort_keys=True)
        self.address_sha256: str | None = text_sha256(self._url)

    def weights_sha256(self) -> str | None:
        with ServerClient.of(self._endpoint, self._note) as client:
            facts = check_server(client, self._endpoint, self._note)
        self._session = Session(facts.context)
        if facts.weights is None:
            return None
        # Without the port, which a restart often changes. On another host, the same path may hold other weights.
        host = "localhost" if is_loopback(self._url) else urlsplit(self._url).hostname
        return text_sha256(json.dumps([host, facts.kind, facts.weights_path, facts.weights]))

    def ask(self, prompts: Sequence[JudgePrompt], at_once: int, keep: Keep) -> None:
        """After a fatal error no more requests are sent, but those that are open still have their replies kept."""
        waiting = deque(prompts)
        failures_in_a_row = 0
        refusals: list[ServerError] = []
        fatal: Exception | None = None
        pool = RequestPool[JudgePrompt](self._endpoint, self._note)
        with pool.client:
            while True:
                is_refused = len(refusals) >= _MOST_REFUSALS_BEFORE_A_REPLY and not self._has_replied
                while waiting and fatal is None and not is_refused and pool.open_requests < at_once:
                    prompt = waiting.popleft()
                    pool.submit(prompt, self._request(prompt))
                if not pool.open_requests:
                    break
                prompt, ended = pool.next_ended()
                outcome = ended.outcome
                if isinstance(outcome, Reply):
                    failures_in_a_row = 0
                    self._has_replied = True
                    text = _WITHHELD if outcome.finish_reason == FILTERED else outcome.text
                    is_cut = outcome.finish_reason == "length"
                    keep(prompt, JudgeReply(text, is_cut, outcome.model, outcome.fingerprint))
                elif isinstance(outcome, BusyError):
                    failures_in_a_row += 1
                    keep(prompt, self._fault(outcome))
                    if failures_in_a_row >= _MOST_FAILURES_IN_A_ROW and waiting:
                        fatal = fatal or outcome
                elif isinstance(outcome, ServerError) and not isinstance(outcome, UnusableServerError):
                    keep(prompt, self._fault(outcome))
                    if not isinstance(outcome, PromptTooLongError):
                        refusals.append(outcome)
                else:
                    fatal = fatal or outcome
        if fatal is not None:
            raise fatal
        if waiting:
            raise UnusableServerError(f"No request got a reply. {refusals[0]}")

    def _fault(self, error: ServerError) -> Fault:
        """A fault is saved with the scores, so it loses the address, which the server's own words may hold too."""
        host = re.escape(urlsplit(self._url).hostname or "")
        address = rf"{re.escape(self._url)}|(?:https?://)?(?<![\w.-])\[?{host}\]?(?::\d+)?(?![\w-]|\.\w)"
        return Fault(re.sub(address, f"{GROUP}.url", str(error), flags=re.IGNORECASE))

    def _request(self, prompt: JudgePrompt) -> ServerRequest:
        messages = as_messages(prompt.system or None, (), Message(prompt.user))
        return self._endpoint.request({"messages": messages}, self._sampling, self._max_new_tokens, self._session)
