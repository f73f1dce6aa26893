"""Chats with a mock server."""

import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
from harness import InputError, RunError
from harness.cli import main
from tests.server.mock import TOO_LONG, Answer


@pytest.fixture
def model(server):
    return harness.ChatModel({"model": "server", "model.url": server.url, "model.name": "small"})


def test_a_session_sends_its_history_and_each_call_s_options(server, model):
    session = model.session("Be brief")
    assert session.chat("Hi") == ("You said: Hi", (3, 3))
    assert list(session.stream_chat("Again", temperature=0.5, max_new_tokens=9)) == ["You", " said:", " Again"]
    body = server.requests[1].body
    assert [message["content"] for message in body["messages"]] == ["Be brief", "Hi", "You said: Hi", "Again"]
    assert (body["temperature"], body["max_tokens"]) == (0.5, 9)


def test_an_option_that_the_server_would_drop_is_refused(server, model):
    with pytest.raises(InputError, match=r"sampling\.top_k cannot be applied"):
        model.chat("Hi", temperature=1, top_k=5)
    with pytest.raises(InputError, match="cache=sink cannot run on a server"):
        model.session().configure(["cache=sink"])
    assert not server.requests


def test_a_fault_leaves_the_conversation_as_it_was_and_a_stop_keeps_what_was_read(server, model):
    session = model.session()
    server.script = [Answer("Half an", cut=True), TOO_LONG]
    with pytest.raises(RunError, match="cut its stream"):
        session.chat("First")
    with pytest.raises(InputError, match="The prompt is too long"):
        session.chat("Second")
    for _ in session.stream_chat("Third"):
        session.stop()
    assert session.history == [("Third", "You")]
    assert (session.last.finish_reason, session.last.response_tokens) == ("interrupted", None)


def test_threads_are_answered_at_once(server, model):
    all_open = threading.Barrier(3, timeout=30)
    server.reply = lambda request: f"Number {all_open.wait()}"
    with ThreadPoolExecutor(3) as pool:
        replies = {response for response, _ in pool.map(model.chat, "abc")}
    assert replies == {"Number 0", "Number 1", "Number 2"}


def test_the_terminal_streams_reasoning_and_takes_commands(server, words, monkeypatch, capsys):
    server.script = [Answer("Hello", reasoning="A greeting")]
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n/set sampling.temperature=0.3\nAgain\n"))
    assert main(["chat", *words[:3]]) == 0
    printed = capsys.readouterr()
    assert printed.out == "<think>A greeting</think>Hello\nYou said: Again\n"
    assert "3 tokens" in printed.err
    body = server.requests[1].body
    assert (body["temperature"], body["messages"][1]["content"]) == (0.3, "Hello")


def test_an_answer_that_is_stopped_inside_reasoning_which_the_prompt_opened_has_no_final_response(server, tmp_path):
    template = tmp_path / "thinks.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think>' if add_generation_prompt }}")
    settings = {"model": "server", "model.url": server.url, "model.name": "small"}
    session = harness.ChatModel(settings | {"template": "jinja", "template.path": template}).session()
    server.script = [Answer("Perhaps so.</think>Yes")]
    for _ in session.stream_chat("Is it?"):
        session.stop()
    assert (session.last.reasoning, session.last.final_response) == ("Perhaps", "")
