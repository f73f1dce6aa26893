"""A run that meets a fault says what it was, keeps its finished turns, and gives no key away."""

import re

import pytest

import harness
from harness import InputError
from harness.cli import main
from tests.server.mock import (
    EMPTY,
    FILTERED_PROMPT,
    HTML,
    NO_CREDIT,
    TOO_LONG,
    Answer,
    MockServer,
    Silence,
    Status,
    echo,
)

KEY = "sk-a1b2c3d4e5f6g7h8"


def failing_at(prompt, fault):
    return lambda request: fault if request.prompt == prompt else echo(request)


def saved_bytes(out):
    return b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("fault", "message", "kept"),
    [
        (Answer("Half an", cut=True), "cut its stream", 5),
        (EMPTY, "an empty reply", 5),
        (Answer("Half an", finish_reason="abort"), "broke an answer off, for the reason 'abort'", 5),
        (HTML, "a page of HTML", 3),
        (Status(401), "wants a key", 3),
        (Status(500, "Oops", retry_after="0"), "500: Oops. Gave up after 7 attempts", 3),
        (Silence(), "did not answer for 1 s", 3),
        (Answer("Hello", model="large"), "began on small", 3),
    ],
)
@pytest.mark.usefixtures("no_table_files")
def test_a_fault_is_named_and_resume_asks_only_for_what_is_missing(server, served, fault, message, kept):
    server.reply = failing_at("b two", fault)
    failed = served("runner.batch_size=1", *(["model.timeout_s=1"] if isinstance(fault, Silence) else []))
    assert (failed.summary["status"].item(), len(failed.turns)) == ("failed", kept)
    assert message in failed.summary["error"].item()
    server.reply = echo
    server.requests.clear()
    results = harness.resume(failed.path, [f"model.url={server.url}", "model.timeout_s=60"])
    assert len(server.requests) == 6 - kept
    assert list(results.turns["response"]) == [f"You said: {name} {turn}" for name in "abc" for turn in ("one", "two")]


def test_requests_that_are_open_when_one_fails_are_kept(server, served):
    server.reply = lambda request: HTML if request.prompt == "a one" else Answer("Late", delay_s=0.1)
    results = served("runner.batch_size=3")
    kept = {request.prompt for request in server.requests} - {"a one"}
    assert set(results.turns["prompt"]) == kept >= {"b one", "c one"}


def test_a_busy_server_costs_no_turn(server, served):
    server.script = [Status(status, retry_after="0") for status in (408, 429, 500, 503)]
    results = served()
    assert (results.summary["status"].item(), len(results.turns), len(server.requests)) == ("done", 6, 10)


@pytest.mark.usefixtures("no_table_files")
def test_a_server_that_keeps_failing_is_not_sent_every_prompt(server, served):
    server.reply = lambda request: Status(400, "Unknown parameter")
    results = served("runner.batch_size=1", "sampling.samples=10")
    assert "Unknown parameter. In all, 5 requests failed" in results.summary["error"].item()
    server.reply = lambda request: HTML
    assert set(served("runner.batch_size=1", "sampling.max_new_tokens=1,2,3").summary["status"]) == {"failed"}
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (NO_CREDIT, "no credit left"),
        (Status(404, "The model does not exist"), "Check model.url, model.name and model.server"),
        (Status(400, "top_p is out of range"), "model.fields.top_p=null"),
    ],
)
@pytest.mark.usefixtures("no_table_files")
def test_a_refusal_that_cannot_pass_stops_the_sweep(server, served, refusal, message):
    server.reply = lambda request: refusal
    summary = served("runner.batch_size=1", "sampling.max_new_tokens=1,2").summary
    assert (list(summary["status"]), len(server.requests)) == (["failed"] * 2, 1)
    assert message in summary["error"][0]


@pytest.mark.usefixtures("no_table_files")
def test_a_reasoning_model_s_first_refusal_names_all_the_keys_to_type(server, words, served, tmp_path, capsys):
    server.kind = "openai_reasoning"
    typed = ["runner.batch_size=1", "sampling.max_new_tokens=900", "prompts.limit=1"]
    assert (main([*words, *typed, f"out={tmp_path}/out"]), len(server.requests)) == (1, 1)
    keys = list(dict.fromkeys(re.findall(r"(?:sampling|model\.fields)\.\w+=\w+", capsys.readouterr().err)))
    results = served(*typed, *keys, kind=server.kind)
    assert (list(results.turns["temperature"]), results.runs[0].manifest.notes) == ([1, 1], [])
    assert server.requests[-1].body["max_completion_tokens"] == 900

    keys.remove("sampling.temperature=1")
    assert "although the tables show 0" in served(*typed, *keys, kind=server.kind).runs[0].manifest.notes[0]


def test_a_content_filter_ends_its_turn_and_is_not_asked_again(server, served):
    server.script = [Answer("Half an", finish_reason="content_filter"), FILTERED_PROMPT]
    results = served("runner.batch_size=1", "prompts.limit=2")
    assert list(results.turns["finish_reason"]) == ["content_filter"] * 2 + ["eos"] * 2
    assert (list(results.turns["response"][:2]), results.summary["status"].item()) == (["Half an", ""], "done")
    assert "by its content filter" in results.runs[0].manifest.notes[0]
    harness.resume(results.path, [f"model.url={server.url}"])
    assert len(server.requests) == 4


def test_a_prompt_that_is_too_long_overflows_and_spares_the_others(server, served):
    server.reply = failing_at("b one", TOO_LONG)
    results = served()
    assert list(results.turns["finish_reason"]) == ["eos", "eos", "overflow", "overflow", "eos", "eos"]
    assert len(server.requests) == 5
    assert "prompt b, turn 0 is recorded as overflow" in results.runs[0].manifest.notes[0]
    assert "maximum context length is 64 tokens" in results.runs[0].manifest.notes[0]
    assert results.summary["length"].item() == 4


def test_an_answer_that_is_empty_or_ignores_the_limits_is_warned_of(server, served):
    server.script = ["", "One two STOP three"]
    notes = " ".join(served("sampling.max_new_tokens=3", "sampling.stop=STOP").runs[0].manifest.notes)
    assert all(words in notes for words in ("is empty", "more tokens than", "wrote a stop string"))


def test_a_server_that_has_stopped_leaves_no_folder(words, tmp_path, capsys):
    with MockServer() as stopped:
        pass
    assert main([*words, f"model.url={stopped.url}", f"out={tmp_path}/out"]) == 1
    assert f"{stopped.url} cannot be reached" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_key_is_sent_and_never_saved_or_printed(server, words, tmp_path, monkeypatch, capsys):
    command = [*words, "model.api_key_env=MY_VARIABLE", f"out={tmp_path}/out"]
    monkeypatch.setenv("MY_VARIABLE", KEY)
    server.key = "another"
    assert main(command) == 1
    server.key = KEY
    server.reply = failing_at("c two", Status(400, f"Bad header: Bearer {KEY}"))
    assert main(command) == 1
    assert main([*words, f"model.api_key_env={KEY}"]) == 2
    assert main([*words, f"model.url={server.url.replace('//', f'//me:{KEY}@')}"]) == 2
    printed = "".join(capsys.readouterr())
    assert "refused the key in MY_VARIABLE" in printed
    assert "Bad header: Bearer [MY_VARIABLE]" in printed
    assert KEY not in printed
    assert KEY.encode() not in saved_bytes(tmp_path / "out")


def test_a_folder_sends_nothing_to_its_address_without_the_user_s_word(server, served, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_VARIABLE", KEY)
    monkeypatch.chdir(tmp_path)
    saved = served("model.api_key_env=MY_VARIABLE", "prompts.limit=1")
    config = saved.runs[0].config_file
    swept = tmp_path / "swept.yaml"
    swept.write_text(f"model: server\nmodel.name: small\nhydra.sweeper.params.model.url: {server.url},{server.url}/\n")
    server.requests.clear()
    server.looks.clear()
    url = f"model.url={server.url}"
    for attempt in (
        lambda: harness.rerun(saved.path),
        lambda: harness.resume(saved.path),
        lambda: harness.verify(saved.path),
        lambda: harness.run(config=config),
        lambda: harness.run(config=swept),
        lambda: harness.ChatModel(config=config),
        lambda: harness.rerun(saved.path, ["model.api_key_env=null"]),
    ):
        with pytest.raises(InputError, match=f"would send the prompts.* to {server.url}"):
            attempt()
    with pytest.raises(InputError, match=r"type model\.api_key_env=MY_VARIABLE yourself"):
        harness.rerun(saved.path, [url])
    assert server.requests == server.looks == []

    harness.rerun(saved.path, [url, "model.api_key_env=null"])
    assert not any("authorization" in request.headers for request in (*server.requests, *server.looks))
    assert harness.verify(saved.path, trust_code=True).verdict == "identical"
    assert server.requests[-1].headers["authorization"] == f"Bearer {KEY}"


def test_a_folder_s_prompts_can_be_rerun_on_a_local_model_without_asking_its_server(server, served, tiny_folder):
    saved = served("prompts.limit=1", "sampling.max_new_tokens=4")
    local = ["model=distilgpt2", f"model.name={tiny_folder}", f"out={saved.path}_local"]
    assert len(harness.rerun(saved.path, local).tokens) > 0
    assert len(server.requests) == 2
