"""A client for one OpenAI-style server, on the official `openai` package, and a pool of its open requests."""

import json
import os
import queue
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Self, TypeVar

import httpx2

from harness.errors import InputError, first_line, require_extra
from harness.files.secrets import add_key_variable, without_secrets
from harness.providers.served import faults
from harness.providers.served.faults import (
    BusyError,
    FilteredError,
    PromptTooLongError,
    RefusedFieldError,
    ServerError,
    UnusableServerError,
)
from harness.providers.served.replies import FILTERED, Chunk, Reply
from harness.providers.served.requests import OLLAMA_CHAT, Endpoint, ServerRequest
from harness.settings.model import RETRIES, TIMEOUT_S, checked_url, is_loopback, require_variable_name
from harness.wording import Note, counted

# Servers' words for an ending that asking again would not change. Any other, such as "abort", leaves it unfinished.
_FINISH_REASONS = frozenset({"stop", "eos", "eos_token", "end_turn", "stop_sequence", "length", FILTERED})
_CONNECT_TIMEOUT_S = 10.0
_FIRST_WAIT_S = 0.5
_LONGEST_BACKOFF_S = 30.0
_LONGEST_ASKED_WAIT_S = 120.0
# The package adds headers from the environment, which were meant for OpenAI and not for this address.
_SENT_HEADERS = frozenset(
    {"accept", "accept-encoding", "connection", "content-length", "content-type", "host", "user-agent"}
)

Owner = TypeVar("Owner")  # of a request in a pool


class ServerClient:
    """Sends requests to one address and to no other. Several threads may use it at once."""

    def __init__(
        self,
        url: str,
        api_key_env: str | None = None,
        *,
        group: str = "model",
        timeout_s: float = TIMEOUT_S,
        retries: int = RETRIES,
        note: Note | None = None,
    ) -> None:
        """Sends nothing yet. Without `api_key_env`, no key is ever sent.

        Error messages name the keys of `group`, such as model.url. `note` is told of retries, on the requesting thread.
        """
        self.url = checked_url(url, group)
        self._server = f"The server at {self.url}"
        self._api_key_env = api_key_env
        self._key = _read_key(api_key_env, group)
        self._group = group
        self._timeout_s = timeout_s
        self._retries = retries
        self._note = note
        self._has_answered = False
        self._closed = threading.Event()
        require_openai()
        import openai

        is_local = is_loopback(self.url)
        http_client = httpx2.Client(
            follow_redirects=False,
            trust_env=not is_local,  # through a proxy, localhost would be the proxy's machine
            verify=_loopback_tls() if is_local else True,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            event_hooks={"request": [self._set_headers]},
        )
        self._openai = openai.OpenAI(
            base_url=self.url,
            api_key="unused",  # or it would read OPENAI_API_KEY
            timeout=httpx2.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
            max_retries=0,  # its own retries would count towards our times, and repeat a request that timed out
            http_client=http_client,
        )

    @classmethod
    def of(cls, endpoint: Endpoint, note: Note) -> Self:
        return cls(
            endpoint.url,
            endpoint.api_key_env,
            group=endpoint.group,
            timeout_s=endpoint.timeout_s,
            retries=endpoint.retries,
            note=note,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Frees the connections. Requests that other threads have open end with an error."""
        self._closed.set()
        self._openai.close()

    def stream(self, path: str, body: Mapping[str, Any]) -> Generator[Chunk, None, None]:
        """Yields a reply's chunks, and raises ServerError unless it is whole. Closing it ends the request."""
        began = time.perf_counter()
        try:
            yield from self._stream(path, body)
        except FilteredError:  # some servers end the answer for this reason, and others send an error
            yield Chunk(time.perf_counter() - began, finish_reason=FILTERED)

    def _stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Chunk]:
        is_ollama = path == OLLAMA_CHAT
        if is_ollama:
            response, sent = self._open(self._beside_v1(path), {**body, "stream": True})
        else:
            response, sent = self._open(path, {**body, "stream": True, "stream_options": {"include_usage": True}})
        is_empty = True
        finish_reason = None
        with closing(response):
            for data, is_streamed in self._json_lines(response) if is_ollama else self._events(response):
                chunk = self._chunk(data, time.perf_counter() - sent, is_streamed, is_ollama)
                is_empty &= not (chunk.text or chunk.reasoning or chunk.finish_reason)
                finish_reason = chunk.finish_reason or finish_reason
                yield chunk
        if is_empty:
            raise ServerError(f"{self._server} sent an empty reply. Look at its log.")
        if finish_reason is None:
            raise self._cut()
        if finish_reason not in _FINISH_REASONS:
            raise ServerError(f"{self._server} broke an answer off, for the reason {self._quoted(finish_reason)!r}.")

    def get(self, path: str, *, beside_v1: bool = False) -> Any:
        """The JSON at a path below /v1 or beside it, or None if the server has none there."""
        try:
            response, _ = self._open(self._beside_v1(path) if beside_v1 else path, None)
            with closing(response):
                return json.loads(b"\n".join(self._lines(response)))
        except UnusableServerError:
            raise
        except (ServerError, ValueError):
            return None

    def _beside_v1(self, path: str) -> str:
        return self.url.removesuffix("/v1") + path

    def _set_headers(self, request: httpx2.Request) -> None:
        for name in set(request.headers) - _SENT_HEADERS:
            del request.headers[name]
        if self._key is not None:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _open(self, path: str, body: Mapping[str, Any] | None) -> tuple[httpx2.Response, float]:
        """Returns the response, with the time at which the attempt that got it was sent."""
        attempts = 0
        while not self._closed.is_set():
            attempts += 1
            sent = time.perf_counter()
            try:
                return self._attempt(path, body), sent
            except BusyError as busy:
                self._wait(busy, attempts)
        raise ServerError(f"The request to {self.url} was withdrawn.")

    def _wait(self, busy: BusyError, attempts: int) -> None:
        if attempts > self._retries:
            raise BusyError(f"{busy} Gave up after {counted(attempts, 'attempt')}.") from None
        if busy.wait_s is not None and busy.wait_s > _LONGEST_ASKED_WAIT_S:
            raise BusyError(f"{busy} It asks for a wait of {busy.wait_s:,.0f} s. Go on after that.") from None
        if self._note is not None:
            self._note(f"Warning: {self.url} is busy or failing, so requests are sent again after a wait.")
        # Jitter keeps the requests that failed together from coming back together.
        backoff_s = min(_FIRST_WAIT_S * 2 ** min(attempts - 1, 10), _LONGEST_BACKOFF_S) * random.uniform(0.75, 1)
        self._closed.wait(backoff_s if busy.wait_s is None else busy.wait_s)

    def _attempt(self, path: str, body: Mapping[str, Any] | None) -> httpx2.Response:
        import openai

        fault: ServerError
        try:
            if body is None:
                response: Any = self._openai.get(path, cast_to=httpx2.Response)
            else:
                response = self._openai.post(path, body=body, cast_to=httpx2.Response, stream=True)
        except openai.APIStatusError as error:
            self._has_answered = True
            fault = self._refusal(error.response, body)
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            fault = self._unreachable(error.__cause__ if isinstance(error, openai.APIError) else error)
        else:
            self._has_answered = True
            assert isinstance(response, httpx2.Response)
            return response
        raise fault  # outside the handlers, since the library's error may quote the key

    def _unreachable(self, cause: BaseException | None) -> ServerError:
        if isinstance(cause, httpx2.ReadTimeout | httpx2.WriteTimeout):
            return self._silent()
        reason = self._quoted(first_line(cause)) if cause else "no connection"
        message = f"{self._server} cannot be reached: {reason}. Check that it is running, and check {self._group}.url."
        # A server that has answered before may be restarting, or may have closed an idle connection.
        return BusyError(message) if self._has_answered else UnusableServerError(message)

    def _refusal(self, response: httpx2.Response, body: Mapping[str, Any] | None) -> ServerError:
        is_post = body is not None
        status = response.status_code
        said = f"{self._server} answered {status}: {self._quoted(response.text)}."
        if status == 401 or (status == 403 and is_post):
            return self._wrong_key(status)
        if status == 413 or (status in (400, 422) and faults.says_too_long(response.text)):
            return PromptTooLongError(f"The prompt is too long. {said}")
        if status == 402 or faults.says_no_credit(response.text):
            return UnusableServerError(f"{said} The account has no credit left, so no more requests are sent.")
        if body is not None and status in (400, 422):
            if faults.says_filtered(response.text):
                return FilteredError(said)
            field = faults.refused_field(response.text, body)
            if field is not None:
                return RefusedFieldError(f"{said}\n{faults.field_advice(field, response.text, body, self._group)}")
        # A GET for a page that the server lacks may fail with any status. Only 503, "still loading", is retried.
        if faults.is_transient(status) and (is_post or status == 503):
            return BusyError(said, faults.asked_wait_s(response.headers))
        if response.is_redirect:
            target = self._quoted(response.headers.get("location", ""))
            return UnusableServerError(
                f"{self._server} redirects to {target}. Requests go only to the address in {self._group}.url."
            )
        if status in (404, 405) and is_post:
            return UnusableServerError(f"{said} Check {self._group}.url, {self._group}.name and {self._group}.server.")
        return ServerError(said)

    def _wrong_key(self, status: int) -> ServerError:
        """The server's own words are left out, since they often show a part of the key."""
        if self._key is None:
            return UnusableServerError(
                f"{self._server} wants a key (status {status}). Put it in an environment variable, and name that "
                f"variable by {self._group}.api_key_env."
            )
        return UnusableServerError(
            f"{self._server} refused the key in {self._api_key_env} (status {status}). "
            "Check the key, and that it may use this model."
        )

    def _silent(self) -> ServerError:
        return UnusableServerError(
            f"{self._server} did not answer for {self._timeout_s:g} s, so the request timed out. "
            f"If it is only slow, raise {self._group}.timeout_s, or send fewer requests at once."
        )

    def _cut(self) -> ServerError:
        return ServerError(f"{self._server} cut its stream before the answer was finished. That answer is not kept.")

    def _lines(self, response: httpx2.Response) -> Iterator[bytes]:
        """Splits the body at newline bytes. Splitting text would also break at a Unicode line separator."""
        rest = b""
        try:
            for data in response.iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                yield from lines
        except httpx2.TimeoutException:
            raise self._silent() from None
        except httpx2.HTTPError:
            raise self._cut() from None
        yield rest

    def _events(self, response: httpx2.Response) -> Iterator[tuple[bytes, bool]]:
        """Yields the data of each server-sent event with True, or a whole body that is not a stream with False.

        The package's own reader takes HTML for an empty stream, and waits for ever on a server that only pings.
        """
        body_lines = []
        has_events = False
        heard = time.perf_counter()
        for line in self._lines(response):
            field, _, data = line.partition(b":")
            if field in (b"data", b"error") and data.strip():
                has_events = True
                if data.strip() != b"[DONE]":
                    yield (data if field == b"data" else b'{"error": %s}' % data), True
                heard = time.perf_counter()
            elif time.perf_counter() - heard > self._timeout_s:
                raise self._silent()
            elif field.strip() and not has_events:
                body_lines.append(line)
        if body_lines and not has_events:
            yield b"\n".join(body_lines), False

    def _json_lines(self, response: httpx2.Response) -> Iterator[tuple[bytes, bool]]:
        return ((line, True) for line in self._lines(response) if line.strip())

    def _chunk(self, data: bytes, at_s: float, is_streamed: bool, is_ollama: bool) -> Chunk:
        text = data.decode(errors="replace")
        if faults.is_html(text):
            raise UnusableServerError(
                f"{self._server} sent a page of HTML in place of an answer. "
                f"Check that {self._group}.url is the address of its API, and not of a login page or a proxy."
            )
        try:
            event = json.loads(text)
            is_error = isinstance(event, dict) and (event.get("error") or event.get("object") == "error")
            if not is_error:
                return Chunk.of_ollama(event, at_s) if is_ollama else Chunk.of(event, at_s, is_streamed)
        except ValueError as error:
            if is_streamed and isinstance(error, json.JSONDecodeError):
                raise self._cut() from None
            raise ServerError(f"{self._server} sent a reply that is no answer: {self._quoted(text)}") from None
        said = f"{self._server} sent an error in place of an answer: {self._quoted(text)}."
        # With a status of 500, llama.cpp says the same of a context that other requests have filled.
        if faults.says_too_long(text) and not re.search(r'"code":\s*5\d\d', text):
            raise PromptTooLongError(f"The prompt is too long. {said}")
        if faults.says_no_credit(text):
            raise UnusableServerError(said)
        raise FilteredError(said) if faults.says_filtered(text) else ServerError(said)

    def _quoted(self, body: str) -> str:
        """A server's words without the key, however short, or any other secret that it may have echoed."""
        body = without_secrets(body)
        if self._key is None:
            return faults.server_words(body)
        hidden = f"[{self._api_key_env}]"
        # Before the words are cut short, and again once JSON's escapes are undone.
        return faults.server_words(body.replace(self._key, hidden)).replace(self._key, hidden)


@dataclass(frozen=True)
class Ended:
    """What came of a request."""

    outcome: Reply | Exception
    share_s: float  # its time, with each moment shared out evenly among the requests that were open
    at_once: float  # the mean number of those


class RequestPool(Generic[Owner]):
    """Keeps several requests open at once. One thread calls its methods, and `note` and `on_chunk` run on that one.

    Each request has a daemon thread, so that Ctrl-C waits for no server.
    """

    def __init__(self, endpoint: Endpoint, note: Note, on_chunk: Callable[[Chunk], None] | None = None) -> None:
        self._events: queue.SimpleQueue[tuple[Owner, Ended] | Chunk | str] = queue.SimpleQueue()
        self._note = note
        self._on_chunk = on_chunk
        self._load = _Load()
        self.client = ServerClient.of(endpoint, self._events.put)
        self.open_requests = 0

    def submit(self, owner: Owner, request: ServerRequest) -> None:
        self.open_requests += 1
        threading.Thread(target=self._ask, args=(owner, request), daemon=True).start()

    def next_ended(self) -> tuple[Owner, Ended]:
        """Waits for a request to end, and passes on the notes and chunks that come meanwhile."""
        while not isinstance(event := self._events.get(), tuple):
            if isinstance(event, str):
                self._note(event)
            elif self._on_chunk:
                self._on_chunk(event)
        self.open_requests -= 1
        return event

    def _ask(self, owner: Owner, request: ServerRequest) -> None:
        began = self._load.change(1)
        outcome: Reply | Exception
        try:
            chunks = []
            for chunk in self.client.stream(request.path, request.body):
                chunks.append(chunk)
                if self._on_chunk:
                    self._events.put(chunk)
            outcome = Reply.of(chunks)
        except Exception as error:  # the thread that waits for events deals with it
            outcome = error
        ended = self._load.change(-1)
        seconds = ended.clock_s - began.clock_s
        at_once = round((ended.open_s - began.open_s) / seconds, 2) if seconds else 1.0
        self._events.put((owner, Ended(outcome, ended.share_s - began.share_s, at_once)))


@dataclass(frozen=True)
class _Totals:
    clock_s: float = 0.0
    open_s: float = 0.0  # the time, summed over the open requests
    share_s: float = 0.0  # the time, divided by their number


class _Load:
    """Running totals over the open requests. A request's figures are the totals at its end less those at its start."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = 0
        self._totals = _Totals()

    def change(self, requests: int) -> _Totals:
        with self._lock:
            now = time.perf_counter()
            last = self._totals
            passed = now - last.clock_s if self._open else 0.0
            self._totals = _Totals(now, last.open_s + passed * self._open, last.share_s + passed / max(1, self._open))
            self._open += requests
            return self._totals


def require_openai() -> None:
    require_extra("openai", "server", "Asking a server")


def _read_key(api_key_env: str | None, group: str) -> str | None:
    if api_key_env is None:
        return None
    require_variable_name(api_key_env, group)
    add_key_variable(api_key_env)
    key = os.environ.get(api_key_env, "").strip()
    if not key:
        # A name in mixed case is more likely to be a key that was typed in its place.
        variable = api_key_env if api_key_env.isupper() else "of that name"
        raise InputError(
            f"{group}.api_key_env names where the key is, and the environment variable {variable} is empty or not set."
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {api_key_env} holds a line break or another character that no key has.")
    return key


@cache
def _loopback_tls() -> ssl.SSLContext:
    """Made once, since reading the certificates takes longer than a short run's requests."""
    return httpx2.create_ssl_context(trust_env=False)
