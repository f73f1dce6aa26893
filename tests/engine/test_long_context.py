"""YaRN and LongRoPE, whose context is longer than the one that the model was first trained on."""

import copy
import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

import harness
from harness import InputError
from harness.cache import H2O, ExpectedAttention, Full, Recompute, Sink, SnapKV
from harness.cache.paged.page_tables import PagedCache
from harness.engine.backends import attention_hook
from harness.engine.backends.base import Feed
from harness.engine.backends.fast_paths import use_cuda_graphs
from harness.engine.backends.recompute import RecomputeBackend
from harness.engine.models.checkpoint import PositionScheme
from harness.records import PromptSpan
from harness.store.comparisons import read_predictions
from tests.driving import (
    backend_for,
    edit_journal,
    journal,
    run_folder,
    stock_greedy,
    stock_logits,
    tokens_by_turn,
    write_prompts,
)
from tests.models import END, EOS, byte_tokenizer, random_ids, save, tiny_model
from tests.simulated import simulated

pytestmark = pytest.mark.usefixtures("no_table_files")

SWITCH = 32
CONTEXT = 96
SHORT = [1.0, 1.1, 1.2, 1.3]
LONG = [2.0, 3.0, 5.0, 8.0]
IDS = random_ids(42)
TEXT = "The ferry left the harbour at dawn, and by noon the islands had sunk below the horizon. "


@cache
def longrope(architecture="phi3", always_long=False):
    factors = {"short_factor": LONG if always_long else SHORT, "long_factor": LONG}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": CONTEXT / SWITCH, **factors}
    sizes = {"max_position_embeddings": CONTEXT, "original_max_position_embeddings": SWITCH}
    return tiny_model(architecture, rope_parameters=rope, **sizes)


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return f"model.name={save(tmp_path_factory.mktemp('phi3'), longrope())}", "template=raw"


def text_of(tokens):
    """A text of so many tokens, with the first that the tokenizer adds."""
    return byte_tokenizer().decode(byte_tokenizer().encode(TEXT * 4)[1:tokens])


@torch.inference_mode()
def answered(backend, strategy, prompt):
    """The logits after a prompt of `IDS`, and after each of the rest as it is generated."""
    store = backend.new_cache(strategy.retention())
    store.prompts = [PromptSpan(0, prompt)]
    backend.forward([Feed(store, IDS[:prompt], 7, 0)])
    return torch.cat([backend.forward([Feed(store, IDS[:stop], stop, 1)])[0] for stop in range(prompt, len(IDS) + 1)])


def test_yarn_as_qwen_sets_it_up_reaches_factor_times_its_original_context(run, tmp_path):
    folder = save(tmp_path / "m", tiny_model("qwen2", max_position_embeddings=20))
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config["rope_scaling"] = {"factor": 4.0, "original_max_position_embeddings": 16, "type": "yarn"}
    (folder / "config.json").write_text(json.dumps(config))
    prompts = write_prompts(tmp_path / "p.jsonl", [text_of(5)], [text_of(40)])
    stock = AutoModelForCausalLM.from_pretrained(folder)
    for turn in journal(
        run(f"model.name={folder}", "template=raw", f"prompts.path={prompts}", "sampling.max_new_tokens=70")
    ):
        assert turn["finish_reason"] == "overflow"
        assert turn["response_ids"] == stock_greedy(stock, turn["context"], 64 - len(turn["context"]))


@pytest.mark.parametrize("kind", ["packed", "stock", "recompute"])
@pytest.mark.parametrize("architecture", ["phi3", "llama"])
def test_longrope_gives_the_logits_of_a_stock_pass_over_the_text_so_far(monkeypatch, architecture, kind):
    model = longrope(architecture)
    monkeypatch.setattr(attention_hook, "accepts_our_attention", lambda model: kind != "stock")
    backend, strategy = backend_for(model), Full()
    assert backend.name == ("stock" if kind == "stock" else "packed")
    if kind == "recompute":
        backend, strategy = RecomputeBackend(backend), Recompute(budget=64)
    expected = torch.stack([stock_logits(model, IDS[:stop])[-1] for stop in range(28, len(IDS) + 1)])
    for prompt in (28, SWITCH, SWITCH + 1):
        torch.testing.assert_close(answered(backend, strategy, prompt), expected[prompt - 28 :], atol=5e-4, rtol=0)
    with torch.inference_mode():  # as teacher forcing feeds an answer, beside a text that is scored
        forced, scored = (backend.new_cache(strategy.retention()) for _ in range(2))
        logits = backend.forward([Feed(forced, IDS, 42, 15, prompt_end=28), Feed(scored, IDS, 9, 9)])
    torch.testing.assert_close(logits, [expected, stock_logits(model, IDS)[:9]], atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "strategy",
    [
        Sink(budget=36),
        Sink(budget=12, positions="original"),
        H2O(budget=12),
        SnapKV(budget=20, window=4),
        ExpectedAttention(budget=12),
        Full(bits=8),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_past_the_switch_a_cache_is_what_it_would_be_had_the_frequencies_always_been_long(strategy):
    ours, always = (answered(backend_for(longrope(always_long=flag)), strategy, 28) for flag in (False, True))
    first_long = SWITCH + 1 - 28
    torch.testing.assert_close(ours[first_long:], always[first_long:], atol=2e-3, rtol=0)
    assert not torch.allclose(ours[first_long - 1], always[first_long - 1], atol=0.01)


@pytest.mark.parametrize("budget", [SWITCH, SWITCH + 1])
def test_a_renumbering_cache_takes_the_frequencies_of_the_tokens_that_it_keeps(budget):
    model = copy.deepcopy(longrope())
    model.config.num_hidden_layers = 1
    del model.model.layers[1:]
    ours = answered(backend_for(model), Sink(budget=budget, sinks=2), 28)[-1]
    torch.testing.assert_close(ours, stock_logits(model, IDS[:2] + IDS[2 - budget :])[-1], atol=5e-4, rtol=0)


def test_a_batch_with_rows_on_both_sides_gives_the_tokens_of_generate(phi3, run, tmp_path):
    # The rows stay short, cross in an answer, cross between turns, begin long, and reach the context.
    asked = [[5], [28, 3], [15, 20], [SWITCH], [SWITCH + 1], [60], [CONTEXT - 4]]
    prompts = write_prompts(tmp_path / "p.jsonl", *[list(map(text_of, turns)) for turns in asked])
    turns = journal(
        run(
            *phi3,
            f"prompts.path={prompts}",
            "sampling.max_new_tokens=8",
            "sampling.samples=2",
            "sampling.temperature=0.7",
            "sampling.top_k=1",
            "runner.chunk_size=16",
        )
    )
    for turn in turns:
        room = min(8, CONTEXT - len(turn["context"]))
        assert turn["response_ids"] == stock_greedy(longrope(), turn["context"], room, eos_token_id=[EOS, END])
    assert [turn["finish_reason"] for turn in turns].count("overflow") == 2
    crossed = next(turn for turn in turns if 0 < turn["kept_tokens"] <= SWITCH)
    assert crossed["measures"]["prefill_tokens"] == len(crossed["context"]) > SWITCH
    assert max(turn["measures"]["shared_prefill_tokens"] for turn in turns) > SWITCH


def test_beams_cross_the_switch(phi3, run):
    (turn,) = journal(
        run(*phi3, f"prompts.message='{text_of(29)}'", "sampling.max_new_tokens=8", "sampling.num_beams=3")
    )
    assert turn["response_ids"] == stock_greedy(longrope(), turn["context"], 8, num_beams=3, use_cache=False)


def test_a_stop_string_that_straddles_the_switch_is_taken_back():
    backend = backend_for(longrope())
    store = backend.new_cache(Full().retention())
    store.rewindable_from = SWITCH - 2
    with torch.inference_mode():
        for stop in range(SWITCH - 2, SWITCH + 3):
            backend.forward([Feed(store, IDS[:stop], stop, 1)])
        store.rewind(SWITCH - 2)
        (logits,) = backend.forward([Feed(store, IDS[:SWITCH], SWITCH, 1)])
    torch.testing.assert_close(logits[0], stock_logits(longrope(), IDS[:SWITCH])[-1], atol=5e-4, rtol=0)


@torch.inference_mode()
def test_forks_from_both_sides_get_memory_of_their_own_for_a_timing():
    backend, lengths = backend_for(longrope()), (9, 40)
    stores = [backend.new_cache(Full().retention()) for _ in lengths]
    backend.forward([Feed(store, IDS[:length], length, 0) for store, length in zip(stores, lengths, strict=True)])
    forks = [store.fork() for store in stores]
    PagedCache.unshare(forks, coming_tokens=1)
    for fork, length in zip(forks, lengths, strict=True):
        (logits,) = backend.forward([Feed(fork, IDS[: length + 1], length + 1, 1)])
        torch.testing.assert_close(logits[0], stock_logits(longrope(), IDS[: length + 1])[-1], atol=5e-4, rtol=0)


def test_a_text_is_scored_as_in_one_stock_pass(phi3, run, tmp_path):
    prompts = write_prompts(tmp_path / "p.jsonl", *([text_of(tokens)] for tokens in (SWITCH, SWITCH + 1, 70)))
    for turn in journal(run(phi3[0], "task=score", f"prompts.path={prompts}", "runner.chunk_size=16")):
        ids = turn["added_ids"]
        losses = torch.nn.functional.cross_entropy(
            stock_logits(longrope(), ids)[:-1], torch.tensor(ids[1:]), reduction="none"
        )
        assert turn["tokens"]["nll"] == pytest.approx(losses.tolist(), abs=5e-4)


def test_teacher_forcing_finds_the_losses_that_the_answers_had(phi3, run, tmp_path):
    prompts = write_prompts(tmp_path / "p.jsonl", [text_of(28), text_of(3)], [text_of(15), text_of(20)], [text_of(50)])
    results = run(
        *phi3,
        f"prompts.path={prompts}",
        "sampling.max_new_tokens=8",
        "cache=full,snapkv",
        "cache.budget=90",
        "runner.compare=true",
    )
    forced = [turn for told in read_predictions(run_folder(results, 1)).values() for turn in told.turns]
    expected = sorted(nll for turn in journal(results) for nll in turn["tokens"]["nll"])
    assert sorted(nll for turn in forced for nll in turn.nll) == pytest.approx(expected, abs=5e-4)
    assert sorted(nll for turn in forced for nll in turn.baseline_nll) == pytest.approx(expected, abs=5e-4)


@pytest.mark.usefixtures("with_table_files")
def test_a_conversation_resumes_and_verifies_across_the_switch(phi3, run, tmp_path):
    prompts = write_prompts(tmp_path / "p.jsonl", [text_of(15), text_of(20)])
    saved = run(*phi3, f"prompts.path={prompts}", "sampling.max_new_tokens=4", "cache=h2o", "cache.budget=12")
    expected = tokens_by_turn(saved)
    edit_journal(run_folder(saved), list.pop)
    assert tokens_by_turn(harness.resume(saved.path)) == expected
    assert harness.verify(saved.path, [f"out={tmp_path / 'again'}"]).verdict == "identical"


@pytest.mark.usefixtures("with_table_files")
def test_a_folder_that_an_earlier_release_held_to_the_short_context_stays_at_it(phi3, run, tmp_path, monkeypatch):
    prompts = write_prompts(tmp_path / "p.jsonl", [text_of(29), text_of(9)], [text_of(30)])
    with monkeypatch.context() as patch:
        scheme = PositionScheme.of
        patch.setattr(PositionScheme, "of", lambda config: replace(scheme(config), context=SWITCH))
        saved = run(*phi3, f"prompts.path={prompts}", "sampling.max_new_tokens=8")
    assert journal(saved)[1]["measures"]["prefill_tokens"] == 0
    assert harness.verify(saved.path, [f"out={tmp_path / 'again'}"]).verdict == "identical"
    edit_journal(run_folder(saved), list.pop)
    resumed = run(*phi3, f"prompts.path={prompts}", "sampling.max_new_tokens=8", f"out={saved.path}")
    assert list(resumed.turns["finish_reason"]) == ["overflow"] * 3


def test_graphs_are_replayed_on_both_sides(monkeypatch):
    model = longrope()
    with torch.no_grad():
        model(torch.tensor([IDS[:2]]))  # it makes its long frequencies now, which the simulation could not
    with simulated(monkeypatch) as device:
        backend = device.backend_for(model)
        expected = answered(backend, Full(), 28).cpu()
        assert use_cuda_graphs(backend, IDS[:2]) is None
        before = [side.graphs.replays for side in (backend.short, backend.long)]
        torch.testing.assert_close(answered(backend, Full(), 28).cpu(), expected, atol=5e-4, rtol=0)
    assert backend.short.graphs.replays > before[0]
    assert backend.long.graphs.replays > before[1]


def test_what_cannot_cross_the_switch_is_refused_with_the_cause(phi3, run, monkeypatch):
    with pytest.raises(InputError, match=r"kvzip repeats a context .* frequencies where that passes 32 tokens"):
        run(*phi3, "cache=kvzip")
    monkeypatch.setattr("harness.engine.backends.longrope._is_longrope", lambda module: False)
    backend = backend_for(longrope())
    with pytest.raises(InputError, match="past 32 tokens, in code of its own"):
        answered(backend, Full(), 28)
