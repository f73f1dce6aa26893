"""Schedules as a user meets them: in a sweep, through resume and `--verify`, and with the docs' plug-in."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import harness
from harness.devices import Stopwatch
from harness.engine.backends import packed
from tests.cache.naive_schedules import NaiveSchedules
from tests.driving import backend_for, feed, journal, stock_logits, tokens_by_turn, write_prompts
from tests.internals import PromptSpan
from tests.models import random_ids

pytestmark = pytest.mark.usefixtures("no_table_files")

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "my_cache.py"
CONTEXTS = ("The fox ran over the hill, and the dog slept. " * 3, "Nine ships left the harbour before noon. " * 4)
METHODS = ("cache=sink,snapkv,keydiff,expected_attention", "cache.ratio=0.25,0.75", "cache.schedule=before_question")


@pytest.fixture
def questions(tmp_path):
    records = [{"context": context, "question": question} for context in CONTEXTS for question in ("Who?", "Why so?")]
    return (f"prompts.path={write_prompts(tmp_path / 'questions.jsonl', *records)}", "sampling.max_new_tokens=4")


def test_a_sweep_encodes_each_context_once_and_answers_as_its_cells_do_alone(run, questions, fed):
    shared = run(*questions, *METHODS)
    fed_shared = sum(map(sum, fed))
    fed.clear()
    alone = run(*questions, *METHODS, "runner.batch_size=1")

    assert tokens_by_turn(shared) == tokens_by_turn(alone)
    assert shared.turns["shared_batch"].all() and not alone.turns["shared_batch"].any()
    copied = shared.turns["shared_prefill_tokens"]
    assert (copied > shared.turns["context_tokens"] / 2).all()
    fed_for_contexts = fed_shared - (sum(map(sum, fed)) - copied.sum())
    assert 0 < fed_for_contexts <= sum(set(copied))


@pytest.mark.parametrize(
    "method",
    [
        "cache=tova cache.schedule=while_decoding cache.budget=24",
        "cache=keydiff cache.schedule=after_prompt cache.ratio=0.5 cache.allocation=heads cache.bits=8",
        "cache=kvzip cache.ratio=0.5",
        "cache=rkv cache.budget=24 cache.interval=2 cache.allocation=heads",
        "cache=h2o cache.threshold=0.5",
        "cache=pyramidkv cache.ratio=0.5 cache.window=4",
    ],
)
@pytest.mark.usefixtures("with_table_files")
def test_a_conversation_that_was_stopped_goes_on_as_if_whole_and_verifies(run, questions, stop_after, tmp_path, method):
    settings = (*questions, *method.split(), "prompts.conversation=continuous", "prompts.limit=3")
    whole = run(*settings)
    with stop_after(2):
        run(*settings, f"out={tmp_path / 'stopped'}")
    resumed = harness.resume(tmp_path / "stopped")

    assert tokens_by_turn(resumed) == tokens_by_turn(whole)
    assert resumed.turns["compressed_cache_bytes"].tolist() == whole.turns["compressed_cache_bytes"].tolist()
    assert resumed.turns["evicted_tokens"].min() > 0
    assert harness.verify(resumed.path, [f"out={tmp_path / 'again'}"]).verdict == "identical"


LONG_ANSWERS = ("sampling.max_new_tokens=24", "sampling.min_new_tokens=24", "runner.compare=true", "template=raw")


@pytest.mark.parametrize("budget", [20, 36], ids=["long prompts", "short prompts"])
def test_a_periodic_cache_is_fed_its_baseline_s_answer_as_it_would_have_made_it(run, tmp_path, tiny_folder, budget):
    """Two such runs share a batch, in which they are compared from their compressed prompts."""
    prompts = f"prompts.path={write_prompts(tmp_path / 'p.jsonl', [CONTEXTS[0][:50]])}"
    results = run(prompts, *LONG_ANSWERS, "cache=full,rkv", f"cache.budget={budget}", "cache.interval=5,6")
    (turn,) = journal(results, 0)
    stream, start = turn["context"] + turn["response_ids"], len(turn["context"])
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    full = stock_logits(model, stream)[start - 1 : -1].log_softmax(dim=1)
    for interval, found in zip((5, 6), results.comparison["kl"], strict=True):
        options = {"budget": budget, "interval": interval, "window": 8, "pooling": 7, "mix": 0.07}
        naive = NaiveSchedules(model, "rkv", [PromptSpan(0, start)], "periodic", **options)
        own = naive.logits(stream)[start - 1 : -1].log_softmax(dim=1)
        assert found == pytest.approx(float((full.exp() * (full - own)).sum(dim=1).mean()), rel=1e-2)
        assert found > 0


def test_the_speed_ratio_holds_each_compression_as_often_as_it_comes(run, clock, monkeypatch):
    compress = packed.compress

    def slow(*given):
        clock.now += 0.05
        compress(*given)

    monkeypatch.setattr(packed, "compress", slow)
    monkeypatch.setattr(Stopwatch, "_mark", lambda self: clock.now)
    sweep = ("cache=full,keydiff", "cache.schedule=periodic", "cache.budget=16", "cache.interval=10")
    results = run(*sweep, *LONG_ANSWERS, "prompts.limit=2", "runner.batch_size=2")
    # In 23 steps of 0.01 s, each of 2 rows compresses twice. Its prompt's compression is no part of that.
    assert results.comparison["decode_speed_ratio"][0] == pytest.approx(0.23 / (0.23 + 4 * 0.05))
    seconds = results.turns[["compression_s", "answer_compression_s"]].dropna()
    assert seconds.to_numpy().ravel().tolist() == pytest.approx([0.05, 0.1] * 4)
    last_compressed_at = results.turns["context_tokens"][4:] + 20
    assert results.turns["removed_share"][4:].tolist() == pytest.approx((1 - 16 / last_compressed_at).tolist())
    # It is largest just before a compression, and not at the answer's end.
    longest = results.turns["context_tokens"].max() + 23
    assert results.comparison["compressed_bytes_ratio"][0] == pytest.approx((16 + 10) / longest)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cache=keydiff cache.interval=4", "it goes with cache.schedule=periodic"),
        ("cache=keydiff cache.threshold=0 cache.ratio=0.5", "cache.threshold takes its place"),
        ("cache=keydiff cache.threshold=0 cache.allocation=heads", "cache.threshold takes its place"),
        ("cache=sink cache.threshold=0", "it needs a score"),
        ("cache=h2o cache.threshold=0 cache.schedule=while_decoding", "evicts one token at a time"),
        ("cache=kvzip cache.schedule=periodic", "cannot serve cache.schedule=periodic"),
        ("cache=rkv cache.pooling=4", "cache.pooling=4: it has no middle token"),
        ("cache=rkv cache.budget=4", "cache.window=8 is above cache.budget=4"),
        ("cache=rkv task=score", "task=score has none"),
    ],
)
def test_settings_that_cannot_apply_are_refused(run, settings, message):
    with pytest.raises(harness.InputError, match=message):
        run(*settings.split())


@pytest.mark.parametrize(("caches", "is_warned"), [("keydiff,rkv", False), ("window,rkv", True)])
def test_growing_past_the_budget_is_a_caveat_only_beside_a_cache_that_does_not(run, tmp_path, caches, is_warned):
    prompts = f"prompts.path={write_prompts(tmp_path / 'p.jsonl', ['Hello'])}"
    schedules = ["cache.schedule=periodic"] * (not is_warned)
    results = run(
        prompts, *LONG_ANSWERS[:2], "template=raw", f"cache={caches}", "cache.budget=12", *schedules, "cache.interval=4"
    )
    assert any("A periodic cache grows" in caveat for caveat in results.caveats) == is_warned


def test_the_example_is_short_and_is_the_one_in_the_docs():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 30
    assert source[source.index("import math") :] in (ROOT / "docs" / "caches.md").read_text()


@torch.inference_mode()
def test_the_example_keeps_what_the_stock_models_queries_choose(tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    ids = random_ids(40)
    stock = model(torch.tensor([ids]), use_cache=True, output_hidden_states=True)
    strategy = runpy.run_path(str(EXAMPLE))["MeanQuery"](ratio=0.5, window=4)
    backend = backend_for(model)
    cache = backend.new_cache(strategy.retention())
    cache.prompts = [PromptSpan(0, len(ids))]
    feed(backend, cache, [*ids, ids[0]], 16)

    for number, (layer, budget) in enumerate(zip(model.model.layers, (25, 15), strict=True)):
        keys = stock.past_key_values.layers[number].keys[0]
        queries = layer.self_attn.q_proj(layer.input_layernorm(stock.hidden_states[number]))
        queries = queries.view(1, len(ids), -1, keys.shape[-1]).transpose(1, 2)
        queries, _ = apply_rotary_pos_emb(queries, queries, *model.model.rotary_emb(queries, torch.arange(40)[None]))
        mean = queries[0, :, -4:].reshape(len(keys), -1, keys.shape[-1]).mean(dim=1)
        best = (keys[:, :-4] @ mean[..., None])[..., 0].topk(budget - 4).indices
        assert held_positions(cache, number) == [sorted([*row, *range(36, 41)]) for row in best.tolist()]


def test_the_example_runs_from_the_command_line(run, questions, monkeypatch):
    monkeypatch.chdir(ROOT)
    results = run(*questions, "cache._target_=harness.cache.KNorm,examples.my_cache.MeanQuery", "cache.ratio=0.5")
    sizes = results.summary["compressed_cache_bytes"]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)
    assert journal(results, 0)[0]["tokens"]["nll"] != journal(results, 1)[0]["tokens"]["nll"]


def held_positions(cache, layer):
    (group,) = cache.groups
    return [sorted(row[row >= 0].tolist()) for row in group.slot_positions()[layer]]
