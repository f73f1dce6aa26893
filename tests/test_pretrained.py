"""Behaviour on real models, against stock transformers and the StreamingLLM authors' losses."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness
from harness.cache import Full, Sink
from harness.engine import loaded_model
from harness.engine.cpu_kernels.openmp import HAS_TEAM
from harness.engine.jobs import Scoring
from harness.engine.loop import Finished
from harness.providers.local import group_runner
from tests.conftest import UNADORNED
from tests.driving import backend_for, journal, logits_under, manifest, stock_greedy
from tests.internals import Engine
from tests.models import DISTILGPT2, PYTHIA, SMOLLM2

pytestmark = pytest.mark.pretrained

TOLERANCE = {SMOLLM2: 2e-3, PYTHIA: 2e-2}


def stock(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@cache
def backend_of(name):
    return backend_for(stock(name))


def reference_lines(shared, name):
    lines = map(json.loads, (shared / "reference" / "losses.jsonl").read_text().splitlines())
    selected = [line for line in lines if line["model"] == name]
    assert len(selected) == 4
    return selected


@pytest.mark.parametrize("name", TOLERANCE)
def test_scoring_matches_the_reference_on_every_token(run, shared, name, monkeypatch):
    models, load = {}, loaded_model.LoadedModel

    def load_once(checkpoint):
        if checkpoint.settings not in models:
            models[checkpoint.settings] = load(checkpoint)
        return models[checkpoint.settings]

    monkeypatch.setattr(loaded_model, "LoadedModel", load_once)
    for line in reference_lines(shared, name):
        sizes = [f"cache.{key}={line[key]}" for key in ("budget", "sinks") if line[key]]
        text = [f"prompts.path={shared / 'reference' / 'passage.txt'}", "task.max_tokens=769"]
        results = run(f"model.name={name}", "task=score", f"cache={line['cache']}", *sizes, *text)
        tokens = results.tokens
        assert manifest(results)["compute_path"] == {SMOLLM2: "fused", PYTHIA: "mixed"}[name] or not HAS_TEAM
        assert tokens["token_id"].tolist() == line["token_ids"][1:]
        np.testing.assert_allclose(tokens["nll"], line["nll"], atol=TOLERANCE[name], rtol=0)


@pytest.mark.parametrize("name", TOLERANCE)
@pytest.mark.parametrize("chunk_size", [1, 7])
def test_scoring_in_small_chunks_matches_the_reference(shared, request, name, chunk_size):
    """The four caches share one batch, which takes a third of the time of four runs."""
    length = None if request.config.getoption("whole") else 300  # past the largest budget
    backend = backend_of(name)
    engine, expected = Engine(backend, torch.device("cpu"), chunk_size), {}
    for line in reference_lines(shared, name):
        strategy = Sink(budget=line["budget"], sinks=line["sinks"]) if line["budget"] else Full()
        job = Scoring(backend.new_cache(strategy.retention()), line["token_ids"][:length], "eos")
        engine.submit(job)
        expected[job] = line["nll"][: len(job.stream) - 1]
    for event in engine.events():
        if isinstance(event, Finished):
            losses = [token.nll for token in event.tokens]
            np.testing.assert_allclose(losses, expected.pop(event.job), atol=TOLERANCE[name], rtol=0)
    assert not expected


@pytest.mark.parametrize("name", [SMOLLM2, DISTILGPT2])
def test_greedy_tokens_equal_stock_generate_alone_and_in_a_ragged_batch(run, name):
    tokens = 20
    selection = "prompts.categories=[memory,extraction]"  # conversations of one, two and three turns
    results = run(f"model.name={name}", selection, f"sampling.max_new_tokens={tokens}", "runner.batch_size=1,3")
    model, alone, batched = stock(name), journal(results, 0), journal(results, 1)
    assert len(alone) == 8
    assert max(turn["measures"]["batch_size"] for turn in batched) == 3
    for single, together in zip(alone, batched, strict=True):
        assert single["context"] == together["context"]
        assert single["response_ids"] == together["response_ids"] == stock_greedy(model, single["context"], tokens)
    assert len(manifest(results)["model_commit"]) == 40


def test_generation_under_eviction_equals_scoring_its_own_output(run):
    results = run(
        f"model.name={SMOLLM2}",
        *("cache=sink", "cache.budget=48", "prompts.conversation=continuous", "prompts.limit=2"),
        *("sampling.max_new_tokens=32", "sampling.stop=['. The']"),
    )
    turns, backend = journal(results), backend_of(SMOLLM2)
    assert "stop" in {turn["finish_reason"] for turn in turns}
    for turn in turns:
        stream, response = turn["context"] + turn["response_ids"], turn["response_ids"]
        logits = logits_under(backend, Sink(budget=48), stream[:-1], 256)[-len(response) :]
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="none")
        assert logits.argmax(-1).tolist() == response
        np.testing.assert_allclose(turn["tokens"]["nll"], losses, atol=2e-4, rtol=0)


def test_the_appended_stream_is_the_tokenizer_s_own_conversation(run):
    turns = journal(
        run(f"model.name={SMOLLM2}", "prompts.categories=memory", "prompts.limit=1", "sampling.max_new_tokens=16")
    )
    texts = [("user", turns[0]["prompt"]), ("assistant", turns[0]["response"]), ("user", turns[1]["prompt"])]
    messages = [{"role": role, "content": content} for role, content in texts]
    expected = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(messages, add_generation_prompt=True)
    assert turns[1]["context"] == expected["input_ids"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", TOLERANCE)
def test_half_precision_passes_the_check_at_load(run, name, dtype, monkeypatch):
    # The warm-up checks nothing, and a CPU's 16-bit products are slow.
    monkeypatch.setattr(group_runner, "_FEWEST_TOKENS", 8)
    monkeypatch.setattr(group_runner, "_TOKENS_A_ROW", 8)
    results = run(
        f"model.name={name}", f"model.dtype={dtype}", "cache=sink", "prompts.message=Hi", "sampling.max_new_tokens=1"
    )
    assert (manifest(results)["backend"], manifest(results)["status"]) == ("packed", "done")


def test_memory_figures_do_not_depend_on_the_order_of_the_runs(tmp_path, start):
    """Pitfall: misleading numbers. Each order gets a process of its own, as it would from a user."""
    summaries = []
    for order in ("full,sink", "sink,full"):
        out = tmp_path / order.replace(",", "_")
        settings = ["cache.budget=64", "prompts.conversation=continuous", "sampling.max_new_tokens=2"]
        settings += UNADORNED
        status, printed = start("-m", f"cache={order}", *settings, f"out={out}").wait()
        assert status == 0, printed
        summaries.append(harness.load(out).summary.set_index("cache").sort_index())
    first, second = summaries
    assert first["cache_bytes"].equals(second["cache_bytes"])
    saved = first.loc["full", "cache_bytes"] - first.loc["sink", "cache_bytes"]
    assert (first["peak_memory_bytes"] - second["peak_memory_bytes"]).abs().max() < 0.15 * saved
    for summary in summaries:
        assert summary.loc["full", "peak_memory_bytes"] - summary.loc["sink", "peak_memory_bytes"] > 0.8 * saved


def test_shared_and_resumed_samples_verify_against_runs_of_their_own(run, tmp_path, stop_after):
    sweep = (f"model.name={SMOLLM2}", "sampling=nucleus", "seed=0,1", "prompts.limit=1", "sampling.max_new_tokens=12")
    sweep += ("cache=sink", "cache.budget=40", f"out={tmp_path / 'saved'}")
    with stop_after(2):
        run(*sweep)
    saved = run(*sweep)
    assert (saved.turns["shared_batch"].all(), saved.turns["response"].nunique()) == (True, 4)
    verification = harness.verify(saved.path, ["runner.batch_size=1", f"out={tmp_path / 'again'}"])
    assert [(check.verdict, check.turns) for check in verification.runs] == [("identical", 2)] * 2
