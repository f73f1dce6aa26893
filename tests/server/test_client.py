"""The client against a mock server: its replies, its retries, and the message for each fault."""

import datetime
import email.utils
import json
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import InputError
from harness.providers.served.client import ServerClient
from harness.providers.served.faults import BusyError, PromptTooLongError, RefusedFieldError, ServerError
from harness.providers.served.replies import Chunk, Reply
from harness.providers.served.requests import CHAT, COMPLETIONS, OLLAMA_CHAT
from tests.server.mock import EMPTY, HTML, TOO_LONG, Answer, MockServer, Raw, Silence, Status

KEY = "sk-a1b2c3d4e5f6g7h8"
HELLO = [{"role": "user", "content": "Hello there"}]


def chat(client, **fields):
    return Reply.of(list(client.stream(CHAT, {"model": "small", "messages": HELLO, **fields})))


def complete(client, prompt):
    return Reply.of(list(client.stream(COMPLETIONS, {"model": "small", "prompt": prompt})))


def client_with_waits(url, **options):
    """Gives a client that lists its waits and does not sit them out."""
    client = ServerClient(url, **options)
    waits = []
    client._closed.wait = waits.append
    return client, waits


def test_a_chat_and_a_completion_give_text_counts_and_the_servers_names(server):
    client = ServerClient(server.url)
    reply = chat(client, temperature=0, top_k=-1)
    assert (reply.text, reply.finish_reason) == ("You said: Hello there", "stop")
    assert (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) == (2, 4, None)
    assert (reply.model, reply.fingerprint) == ("small", "mock-1")
    assert server.requests[0].body == {
        **{"model": "small", "messages": HELLO, "temperature": 0, "top_k": -1},
        **{"stream": True, "stream_options": {"include_usage": True}},
    }
    assert complete(client, "a\u2028b\x85é").text == "You said: a\u2028b\x85é"
    assert [request.path for request in server.requests] == ["/v1/chat/completions", "/v1/completions"]


def test_threads_share_a_client_and_each_gets_its_own_reply(server):
    client = ServerClient(server.url)
    prompts = [f"number {number}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda prompt: complete(client, prompt).text, prompts))
    assert replies == [f"You said: {prompt}" for prompt in prompts]


def test_times_run_from_the_first_text_to_the_finish():
    chunks = [Chunk(0.1), Chunk(0.5, "a"), Chunk(1.0, "b c"), Chunk(2.5, finish_reason="stop")]
    reply = Reply.of([*chunks, Chunk(9.0, completion_tokens=5)])
    assert (reply.ttft_s, reply.latency_s, reply.decode_tokens_per_s) == (0.5, 2.5, 2.0)
    assert Reply.of([*chunks, Chunk(9.0, completion_tokens=105, reasoning_tokens=100)]).decode_tokens_per_s == 2.0
    assert Reply.of(chunks).decode_tokens_per_s is None
    in_one_chunk = [Chunk(0.5, "a b c"), Chunk(0.501, finish_reason="stop", completion_tokens=4)]
    assert Reply.of(in_one_chunk).decode_tokens_per_s is None


def test_a_server_that_does_not_stream_gives_no_time_to_first_token(server):
    whole = {"choices": [{"message": {"content": "Hi \ud83d"}, "finish_reason": "stop"}]}
    server.script = [Raw(json.dumps(whole, indent=1), "application/json")]
    reply = chat(ServerClient(server.url))
    assert (reply.text, reply.ttft_s, reply.completion_tokens) == ("Hi \ufffd", None, None)


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503])
def test_transient_statuses_are_retried_with_growing_waits(server, status):
    server.script = [Status(status)] * 3
    client, waits = client_with_waits(server.url)
    assert chat(client).text == "You said: Hello there"
    assert len(waits) == 3
    assert 0 < waits[0] < waits[1] < waits[2] <= 2


def test_retry_after_is_honoured_in_seconds_and_as_a_date(server):
    soon = email.utils.format_datetime(datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=100))
    server.script = [Status(429, retry_after="7"), Status(503, retry_after=soon)]
    client, waits = client_with_waits(server.url)
    chat(client)
    assert waits[0] == 7
    assert 40 < waits[1] <= 100


def test_retries_are_bounded_in_number_and_in_wait(server):
    server.script = [Status(503, "Loading model")] * 3 + [Status(429, retry_after="3600")]
    client, waits = client_with_waits(server.url, retries=2)
    with pytest.raises(BusyError, match=r"503: Loading model\. Gave up after 3 attempts"):
        chat(client)
    with pytest.raises(BusyError, match="a wait of 3,600 s"):
        chat(client)
    assert (len(server.requests), len(waits)) == (4, 2)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Answer("Half an", cut=True), "cut its stream"),
        (Raw('data: {"choices": [{"delta": {"content": "Half"}}]}\n\ndata: [DONE]\n\n'), "cut its stream"),
        (Raw('data: {"choices": [{"delta": {"cont'), "cut its stream"),
        (Answer("Half an", finish_reason="abort"), "broke an answer off, for the reason 'abort'"),
        (EMPTY, "an empty reply"),
        (Raw("data: [DONE]\n\n"), "an empty reply"),
        (Raw("{}", "application/json"), "an empty reply"),
        (HTML, "a page of HTML"),
        (Raw(HTML.body, "text/html", 404), "404: a page of HTML. Check model.url"),
        (Raw("It works!", "text/plain"), "no answer: It works!"),
        (Raw('data: {"choices": 3}\n\n'), "no answer"),
        (Raw('data: {"error": {"message": "The \\u001b[2Jengine died"}}\n\n'), r"an error .*: The \[2Jengine died"),
        (Raw('data: {"error": {"code": 500, "message": "Context size exceeded"}}\n\n'), "^The server .* an error"),
        (Status(400, "Unknown parameter: top_k"), "400: Unknown parameter: top_k"),
        (Raw("", code=307, headers={"Location": "/v2"}), "redirects to /v2"),
        (Silence(), r"did not answer for 0.2 s.*model\.timeout_s"),
        (Silence(pings=True), "did not answer for 0.2 s"),
    ],
)
def test_each_fault_has_its_message_and_is_not_retried(server, fault, message):
    server.script = [fault]
    with pytest.raises(ServerError, match=message):
        chat(ServerClient(server.url, timeout_s=0.2 if isinstance(fault, Silence) else 60))
    assert len(server.requests) == 1


@pytest.mark.parametrize("fault", [TOO_LONG, Raw('data: {"error": {"message": "Context size exceeded"}}\n\n')])
def test_a_prompt_that_is_too_long_is_told_apart(server, fault):
    server.script = [fault]
    with pytest.raises(PromptTooLongError, match="The prompt is too long"):
        chat(ServerClient(server.url))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Answer("Half an", cut=True), "cut its stream"),
        (Raw('{"message": {"content": "Half"}, "done": false}\n'), "cut its stream"),
        (Raw('{"message": {"content": "Half"}}\n{"error": "The runner died"}\n'), "an error .*: The runner died"),
        (HTML, "a page of HTML"),
    ],
)
def test_each_fault_of_ollama_s_stream_has_its_message(server, fault, message):
    server.script = [fault]
    with pytest.raises(ServerError, match=message):
        list(ServerClient(server.url).stream(OLLAMA_CHAT, {"model": "small", "messages": HELLO}))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("llama.cpp", "repeat_last_n", -1),
        ("vllm", "temperature", 2.5),
        ("vllm", "stop", list("abcde")),
        ("sglang", "repetition_penalty", 3),
        ("openai", "top_k", 5),
        ("openai_reasoning", "stop", ["END"]),
    ],
)
def test_a_field_that_a_server_refuses_is_named(server, kind, name, value):
    server.kind = kind
    with pytest.raises(RefusedFieldError, match=rf"model\.fields\.{name}=null"):
        chat(ServerClient(server.url), **{name: value})


def test_a_server_that_has_stopped_is_named():
    with MockServer() as server:
        client = ServerClient(server.url, group="judge")
    with pytest.raises(ServerError, match=rf"{server.url} cannot be reached.*judge\.url"):
        chat(client)


def test_no_error_shows_the_key_although_the_server_echoes_it(server, monkeypatch):
    monkeypatch.setenv("MY_VARIABLE", KEY)
    client = ServerClient(server.url, "MY_VARIABLE")
    server.script = [Status(401, f"Bad key {KEY}"), Status(400, f"Bad header {KEY}"), Raw(f"Got {KEY}", "text/plain")]
    for message in ("refused the key in MY_VARIABLE", r"Bad header \[MY_VARIABLE\]", r"Got \[MY_VARIABLE\]"):
        with pytest.raises(ServerError, match=message) as caught:
            chat(client)
        assert KEY not in "".join(traceback.format_exception(caught.value))
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"


def test_nothing_is_taken_from_openais_own_variables(server, monkeypatch):
    with MockServer() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, KEY)
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Secret: {KEY}")
        server.key = "another"
        with pytest.raises(ServerError, match=r"wants a key.*model\.api_key_env"):
            chat(ServerClient(server.url))
        with pytest.raises(InputError, match="There is no default"):
            ServerClient("")
    assert "authorization" not in server.requests[0].headers
    assert KEY not in str(server.requests)
    assert not other.requests


@pytest.mark.parametrize(
    ("ending", "variable", "message"),
    [
        ("/chat/completions", None, r"must end in /v1. Did you mean http://127.0.0.1:\d+/v1\?"),
        (f"?key={KEY}", None, "a login or a query"),
        ("", KEY, "never the key itself"),
        ("", "hf_a1b2c3d4e5f6g7h8", "variable of that name is empty or not set"),
        ("", "NO_SUCH_VARIABLE", "NO_SUCH_VARIABLE is empty or not set"),
    ],
)
def test_a_bad_address_or_variable_is_refused_without_showing_a_key(server, ending, variable, message):
    with pytest.raises(InputError, match=message) as caught:
        ServerClient(server.url + ending, variable)
    assert "a1b2c3" not in str(caught.value)
