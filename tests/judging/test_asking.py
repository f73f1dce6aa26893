"""What is sent to a judge's server, and what is kept when something goes wrong."""

import os
import signal
import threading
import time

import pytest

import harness
from harness import InputError, RunError
from harness.store.layout import verdicts_lock
from tests.judging.conftest import by_quality, read_lines, set_answers
from tests.server.mock import FILTERED_PROMPT, NO_CREDIT, TOO_LONG, Answer, Silence, Status

KEY = "sk-a-key-that-is-only-for-tests"
REPLAYED = 3  # saved requests, which show that the judge is the same


def saved(folder):
    return sum(file.read_bytes().count(b"\n") for file in folder.glob("runs/*/verdicts.jsonl"))


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.usefixtures("no_table_files")
def test_each_verdict_is_journalled_with_its_prompt_and_is_reused(folder, server, keys):
    results = harness.judge(folder, keys)
    assert len(server.requests) == 48
    record = next(
        one for one in read_lines(results.runs[0].path / "verdicts.jsonl") if one["prompt_id"] == "3" and one["turn"]
    )
    assert record["system"] == "Be single-v1-multi-turn."
    assert record["prompt"] == "Question 3? full 0: quality 5 Go on. full 1: quality 5"
    assert record["explanation"] == "It is as good as it says. [[5]]"

    assert harness.judge(folder, keys).judge.equals(results.judge)
    assert (len(server.requests), saved(folder)) == (48 + REPLAYED, 48)


@pytest.mark.usefixtures("no_table_files")
def test_equal_answers_are_asked_once_and_a_changed_one_again(folder, server, keys):
    runs = harness.load(folder).runs
    for run in runs:
        set_answers(run, lambda name, turn: "quality 7")
    assert list(harness.judge(folder, keys).summary["judge_wise_1"]) == [7, 7, 7]
    assert (len(server.requests), saved(folder)) == (16, 48)

    set_answers(runs[0], lambda name, turn: "quality 3" if (name, turn) == ("0", 1) else "quality 7")
    assert list(harness.judge(folder, keys).summary["judge_wise_1"]) == [6.75, 7, 7]
    assert len(server.requests) == 17 + REPLAYED
    assert harness.judge(folder, keys, max_new_tokens=99, dry_run=True).requests == 17
    assert harness.judge(folder, keys, label="again", dry_run=True).requests == 17


def test_a_dry_run_counts_the_requests_and_sends_and_writes_nothing(folder, server, keys, cli):
    before = files_of(folder)
    status, printed, _ = cli("judge", folder, *keys, "judge.mode=pairwise", "--dry-run")
    assert status == 0
    assert "32 pairs in both orders" in printed
    assert "64 requests to send" in printed
    assert "Question 0? sink 0: quality 6 VERSUS Question 0? full 0: quality 5" in printed
    assert (server.requests, server.looks, files_of(folder)) == ([], [], before)

    harness.judge(folder, keys, mode="pairwise")
    assert len(server.requests) == 64
    plan = harness.judge(folder, keys, mode="pairwise", dry_run=True)
    assert (plan.requests, plan.saved) == (0, 64)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=lambda stop: stop.name)
@pytest.mark.usefixtures("no_table_files")
def test_a_judge_that_is_killed_loses_no_verdict_and_asks_none_twice(folder, server, keys, start, stop):
    # The first request hangs, and the verdicts that come after it must not wait for it.
    server.script = [Silence()]
    answered = []

    def twenty_then_silence(request):
        with server.lock:
            if len(answered) == 20:
                return Silence()
            answered.append(request.prompt)
        return by_quality(request)

    server.reply = twenty_then_silence
    command = start("judge", folder, *keys, "runner.batch_size=4")
    while command.process.is_alive() and len(server.requests) < 24:
        time.sleep(0.02)
    os.kill(command.process.pid, stop)
    status, told = command.wait()
    assert (status, saved(folder)) == (130 if stop == signal.SIGINT else -stop, 20)
    assert ("20 of 48 verdicts saved" in told) == (stop == signal.SIGINT)
    assert "judge_wise_1" not in harness.load(folder).summary

    journal = next(folder.glob("runs/*/verdicts.jsonl"))
    journal.write_bytes(journal.read_bytes() + b'{"request": "cut sh')
    server.reply = by_quality
    results = harness.judge(folder, keys)
    asked = [request.prompt for request in server.requests[24 + REPLAYED :]]
    assert len(asked) == 28
    assert not set(asked) & set(answered)
    assert results.turns["judge_wise_1"].notna().all()
    assert len(read_lines(journal)) == 16


def test_failed_verdicts_are_counted_and_only_those_with_no_reply_are_asked_again(folder, server, keys, cli):
    server.script = [
        "I cannot say.",
        TOO_LONG,
        Answer("Good [[9]]", cut=True),
        Status(500),
        Answer("It", finish_reason="length"),
        Answer("The code reads x[1] and", finish_reason="content_filter"),
        FILTERED_PROMPT,
    ]
    status, _, told = cli("judge", folder, *keys, "runner.batch_size=1", "judge.retries=0")
    told = " ".join(told.split())
    assert status == 0
    assert "leaves out 4 of 48 answers, for which the judge's reply held no verdict" in told
    assert "leaves out 3 of 48 answers, for which no reply came" in told
    assert "The prompt is too long" in told
    assert "For 1 of 48 answers in judge_wise_1, judge.max_new_tokens" in told
    first = harness.load(folder).judge.iloc[0]
    assert (first["mean"], first["judged"], first["failed"]) == (5, 9, 7)

    assert harness.judge(folder, keys).judge.iloc[0]["failed"] == 4
    assert len(server.requests) == 48 + REPLAYED + 3


@pytest.mark.usefixtures("no_table_files")
def test_a_reply_that_the_server_broke_off_is_no_verdict_and_is_asked_again(folder, server, keys):
    server.script = [Answer("The code reads x[1] and", finish_reason="abort")]
    first = harness.judge(folder, [*keys, "runner.batch_size=1"]).judge.iloc[0]
    assert (first["mean"], first["failed"]) == (5, 1)
    assert harness.judge(folder, keys).judge.iloc[0]["failed"] == 0
    assert len(server.requests) == 48 + REPLAYED + 1


@pytest.mark.parametrize(
    ("reply", "message", "most_requests"),
    [
        (Status(401), "wants a key", 2),
        (Status(503), "503", 26),
        (Status(404), r"Check judge\.url, judge\.name", 2),
        (NO_CREDIT, "no credit left", 2),
        (Status(400, "Roles must alternate"), "No request got a reply.*Roles must alternate", 6),
        (TOO_LONG, "No request got a reply", 48),
    ],
)
def test_a_server_that_answers_nothing_stops_the_judge_and_adds_no_score(
    folder, server, keys, reply, message, most_requests
):
    server.reply = lambda request: reply
    with pytest.raises(RunError, match=message):
        harness.judge(folder, [*keys, "runner.batch_size=2"], retries=0)
    assert len(server.requests) <= most_requests
    assert not list(folder.glob("runs/*/scores.json"))


@pytest.mark.usefixtures("no_table_files")
def test_requests_go_several_at_once(folder, server, keys):
    together = threading.Barrier(6, timeout=20)
    server.reply = lambda request: (together.wait(), by_quality(request))[1]
    harness.judge(folder, [*keys, "runner.batch_size=6"])
    assert (server.most_at_once, saved(folder)) == (6, 48)


def test_the_key_is_sent_only_if_it_is_named_and_is_never_saved_or_printed(folder, server, keys, cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.key = "another"
    assert cli("judge", folder, *keys)[0] == 1
    assert not any("authorization" in request.headers for request in server.requests)

    outputs = [cli("judge", folder, *keys, f"judge.{key}={KEY}") for key in ("api_key", "api_key_env", "label")]
    outputs.append(cli("judge", folder, *keys, "judge.api_key_env=OPENAI_API_KEY"))
    server.key = KEY
    server.script = [Status(400, f"Bad request with {KEY}")]
    outputs.append(cli("judge", folder, *keys, "judge.api_key_env=OPENAI_API_KEY"))
    assert [status for status, _, _ in outputs] == [2, 2, 2, 1, 0]
    assert KEY not in str(outputs)
    assert not any(KEY.encode() in data for data in files_of(folder).values())


def test_a_judged_folder_names_no_judge_for_the_next_command(folder, server, keys):
    server.script = [Status(400, f"No route to {server.url[7:-3]}."), Status(500), TOO_LONG, Answer("It", cut=True)]
    faults = harness.judge(folder, keys, retries=0).verdicts["fault"].dropna()
    assert "The server at judge.url answered 400: No route to judge.url." in list(faults)
    assert not any(b"127.0.0.1" in data for data in files_of(folder).values())
    with pytest.raises(InputError, match=r"needs judge\.name"):
        harness.judge(folder)


@pytest.mark.usefixtures("no_table_files")
def test_a_reasoning_model_s_first_refusal_names_the_fields_that_change_the_request(folder, server, keys, cli):
    server.kind = "openai_reasoning"
    status, _, told = cli("judge", folder, *keys, "runner.batch_size=1")
    assert (status, len(server.requests)) == (1, 1)
    fields = told.partition("add:")[2].split()
    assert cli("judge", folder, *keys, *fields, "--judge.fields.reasoning_effort", "low")[0] == 0
    sent = {name: server.requests[-1].body.get(name) for name in ("max_completion_tokens", "reasoning_effort")}
    assert sent == {"max_completion_tokens": 2048, "reasoning_effort": "low"}


@pytest.mark.usefixtures("no_table_files")
def test_the_kind_of_server_shapes_the_request_and_a_wrong_one_is_found_out(folder, server, keys):
    server.kind = "ollama"
    server.pages["/v1/models"] = {"data": [{"id": "Wise-1", "owned_by": "library"}]}
    for kind in ("vllm", "openai"):
        with pytest.raises(InputError, match=r"cut long prompts.* Use judge\.server=ollama"):
            harness.judge(folder, keys, server=kind)

    harness.judge(folder, keys, server="ollama", fields={"options": {"num_ctx": 8192}})
    request = server.requests[-1]
    options = [request.body["options"][name] for name in ("temperature", "repeat_penalty", "num_predict", "num_ctx")]
    assert (request.path, request.body["truncate"], options) == ("/api/chat", False, [0, 1, 2048, 8192])
    assert saved(folder) == 48


def test_a_journal_that_is_busy_damaged_or_a_link_is_refused_before_any_request(folder, server, keys, tmp_path):
    run = harness.load(folder).runs[1].path
    with verdicts_lock(run), pytest.raises(InputError, match="Another process is judging"):
        harness.judge(folder, keys)
    (run / "verdicts.jsonl").write_text('{"request": "a"}\n')
    with pytest.raises(InputError, match=r"verdicts\.jsonl, line 1 is damaged: it has no judge"):
        harness.judge(folder, keys)
    (tmp_path / "mine.txt").write_text("My notes")
    (run / "verdicts.jsonl").unlink()
    (run / "verdicts.jsonl").symlink_to(tmp_path / "mine.txt")
    with pytest.raises(InputError, match="is a link"):
        harness.judge(folder, keys)
    assert (server.requests, (tmp_path / "mine.txt").read_text()) == ([], "My notes")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("judge.nmae=x", "Did you mean judge.name?"),
        ("judge.mode=pairs", "Did you mean pairwise?"),
        ("judge.max_new_tokens=many", "must be a whole number"),
        ("judge.retries=101", "100"),
        ("judge.url=localhost:80", "is not an address"),
        ("judge.url=null judge.api_key_env=MY_KEY", "is for a judge behind a server"),
        ("judge.scale=[5,1]", "the lowest rating and then the highest"),
        ("judge.rubric=mine.txt", "takes the place of judge.prompts"),
        ("judge.fields.model=other", "cannot set model"),
        ("judge.max_new_tokens=9 judge.fields.max_completion_tokens=8", "Give one of them"),
        ("judge.server=olama", "Did you mean ollama?"),
        ("judge.url=null judge.server=vllm", "is for a judge behind a server"),
        ("model.fields.top_k=1", "type judge.fields.top_k"),
        ("judge.references=absent.jsonl", "There is no file absent.jsonl"),
        ("judge.api_key_env=NO_SUCH_VARIABLE", "is empty or not set"),
        ("model.device=cpu", "is for a local judge"),
        ("sampling.max_new_tokens=5", "judge.max_new_tokens"),
        ("runner.batch_size=0", "whole number from 1"),
        ("--baseline cache=full", "goes with judge.mode=pairwise"),
        ("judge.mode=pairwise --baseline cache=h2o", "No run has cache=h2o"),
        ("judge.mode=pairwise --baseline model.device=cpu", "every run here counts as one"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(folder, server, keys, cli, words, message):
    status, _, told = cli("judge", folder, *keys, *words.split())
    assert (status, server.requests) == (2, [])
    assert message in told
