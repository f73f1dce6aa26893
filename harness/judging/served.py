"""A judge behind an OpenAI-style server."""

import json
import threading
from collections import deque
from collections.abc import Sequence

from harness.judging.judge import Fault, JudgeReply, Keep
from harness.judging.protocol import JudgePrompt
from harness.judging.settings import GROUP, JudgeSettings
from harness.server.client import ServerClient
from harness.server.faults import BusyError, ServerError, UnusableServerError
from harness.settings.model import RETRIES, TIMEOUT_S
from harness.wording import Note

# One prompt may make a server fail again and again. So many in a row mean that the server itself is at fault.
_MOST_FAILURES_IN_A_ROW = 24


class ServedJudge:
    def __init__(self, settings: JudgeSettings, note: Note) -> None:
        self._settings = settings
        self._note = note
        fields = {"temperature": 0, "max_tokens": settings.max_new_tokens, **settings.fields}
        self._fields = {name: value for name, value in fields.items() if value is not None}
        # Without the address, since a server that is started again often has another port.
        self.identity = json.dumps(["server", settings.name, self._fields], sort_keys=True, default=str)

    def ask(self, prompts: Sequence[JudgePrompt], at_once: int, keep: Keep) -> None:
        settings = self._settings
        requests = _Requests(prompts, keep)
        client = ServerClient(
            str(settings.url),
            settings.api_key_env,
            group=GROUP,
            timeout_s=settings.timeout_s or TIMEOUT_S,
            retries=RETRIES if settings.retries is None else settings.retries,
            note=self._note,
        )
        # Daemons, since a pool's threads would hold up Ctrl-C until their replies came.
        threads = [
            threading.Thread(target=self._work, args=(client, requests), daemon=True)
            for _ in range(min(at_once, len(prompts)))
        ]
        with client:
            try:
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            finally:
                requests.close()
        if requests.error is not None:
            raise requests.error

    def _work(self, client: ServerClient, requests: "_Requests") -> None:
        try:
            for prompt in iter(requests.take, None):
                requests.finish(prompt, self._reply(client, prompt))
        except BaseException as error:
            requests.stop(error)

    def _reply(self, client: ServerClient, prompt: JudgePrompt) -> JudgeReply | ServerError:
        messages = [{"role": "system", "content": prompt.system}] if prompt.system else []
        messages.append({"role": "user", "content": prompt.user})
        try:
            reply = client.chat(self._settings.name, messages, **self._fields)
        except ServerError as error:
            if isinstance(error, UnusableServerError) and not isinstance(error, BusyError):
                raise
            return error
        return JudgeReply(reply.text, reply.finish_reason == "length", reply.model)


class _Requests:
    """Hands the prompts out to the threads. After a stop, those that are under way still have their replies kept."""

    def __init__(self, prompts: Sequence[JudgePrompt], keep: Keep) -> None:
        self._waiting = deque(prompts)
        self._keep = keep
        self._lock = threading.Lock()
        self._failures_in_a_row = 0
        self._is_closed = False
        self.error: BaseException | None = None

    def take(self) -> JudgePrompt | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def finish(self, prompt: JudgePrompt, outcome: JudgeReply | ServerError) -> None:
        with self._lock:
            if self._is_closed:
                return
            if isinstance(outcome, JudgeReply):
                self._failures_in_a_row = 0
                self._keep(prompt, outcome)
                return
            self._keep(prompt, Fault(str(outcome)))
            if isinstance(outcome, BusyError):
                self._failures_in_a_row += 1
            if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW and self._waiting:
                raise outcome

    def stop(self, error: BaseException) -> None:
        with self._lock:
            self._waiting.clear()
            self.error = self.error or error

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._is_closed = True
