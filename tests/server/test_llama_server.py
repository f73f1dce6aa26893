"""Runs on a real llama-server with SmolLM2. `make test-server` runs these."""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

import harness
from scripts.llama_server import MODEL, SERVED_AS, SLOT_CONTEXT
from tests.processes import journalled, journals

pytestmark = [pytest.mark.llama_server, pytest.mark.pretrained]

STORY = "prompts.message=Write the opening of a story."


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("llama") / "log"
    command = [sys.executable, "-m", "scripts.llama_server", "--port", str(port), "--threads", "1"]
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=file, stderr=file)
    try:
        while not is_ready(port):
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


def is_ready(port):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


@pytest.fixture
def words(url):
    model = ["model=server", "model.server=llama.cpp", f"model.url={url}", f"model.name={SERVED_AS}"]
    return [*model, "runner.report=false", "sampling.max_new_tokens=10"]


@pytest.mark.parametrize("overrides", [[], ["sampling.repetition_penalty=1.5"], ["template=user_assistant"]], ids=str)
def test_greedy_answers_begin_as_the_engine_s_do(served, run, overrides):
    on_server = served("prompts.limit=3", *overrides).turns
    on_engine = run(f"model.name={MODEL}", "sampling.max_new_tokens=10", "prompts.limit=3", *overrides).turns
    for column in ("response", "context_tokens", "response_tokens"):
        assert list(on_server[column][on_server["turn"] == 0]) == list(on_engine[column][on_engine["turn"] == 0])


def test_a_sweep_of_temperature_and_top_k_takes_effect(served):
    turns = served(STORY, "sampling.temperature=0,0.01,5", "sampling.top_k=1,3,0", "sampling.samples=3").turns
    (greedy,) = set(turns.loc[turns["temperature"] == 0, "response"])
    answers = turns.groupby(["temperature", "sampling.top_k"])["response"].agg(set)
    assert answers[0.01, 0] == answers[5, 1] == {greedy}
    assert len(answers[5, 3]) == len(answers[5, 0]) == 3
    assert not answers[5, 3] & answers[5, 0]


def test_the_server_s_own_defaults_are_all_replaced(served, url):
    served(STORY, "sampling.temperature=0.5", "sampling.top_p=0.75", "sampling.max_new_tokens=7")
    slots = httpx2.get(url.removesuffix("v1") + "slots", trust_env=False).json()
    (used,) = (slot["params"] for slot in slots if slot.get("params", {}).get("max_tokens") == 7)
    names = ("temperature", "top_p", "top_k", "min_p", "repeat_last_n")
    assert [used[name] for name in names] == [0.5, 0.75, 0, 0, SLOT_CONTEXT]
    assert used["samplers"][:2] == ["penalties", "temperature"]


def test_a_sweep_that_is_killed_resumes_and_verifies(words, start, url, tmp_path):
    out = tmp_path / "out"
    sweep = ["-m", *words, "sampling.temperature=0,0.8", "prompts.limit=2", "runner.batch_size=1", f"out={out}"]
    command = start(*sweep)
    while journalled(out) < 3:
        assert command.process.is_alive(), command.wait()
        time.sleep(0.02)
    command.process.kill()
    command.wait()
    before = journals(out)
    assert journalled(out) < 8
    results = harness.resume(out, [f"model.url={url}"])
    assert (set(results.summary["status"]), len(results.turns)) == ({"done"}, 8)
    assert all(journals(out)[run_id].startswith(text) for run_id, text in before.items())
    assert results.runs[0].manifest.versions["server"]
    assert harness.verify(out, [f"model.url={url}", f"out={tmp_path}/again"]).verdict == "identical"


def test_a_prompt_that_is_too_long_overflows(served):
    results = served(f"prompts.message={'word ' * SLOT_CONTEXT}end")
    assert list(results.turns["finish_reason"]) == ["overflow"]
