"""Learned sinks (gpt-oss), chunked attention (Llama 4) and recurrent layers (Qwen3.5 and other hybrids)."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

import harness
from harness.cache import H2O, TOVA, ExpectedAttention, Full, KNorm, KVzip, PromptScored, Reads, Sink, SnapKV
from harness.engine.backends import attention_hook
from harness.engine.backends.base import Feed
from harness.engine.backends.fast_paths import use_cuda_graphs
from harness.records import PromptSpan
from tests.cache.naive import NaiveCache
from tests.cache.naive_schedules import NaiveSchedules
from tests.driving import (
    answer_of,
    backend_for,
    chat_ids,
    feed,
    journal,
    logits_under,
    manifest,
    stock_greedy,
    stock_logits,
)
from tests.models import END, EOS, HYBRIDS, byte_tokenizer, random_ids, save, tiny_model
from tests.simulated import simulated

pytestmark = pytest.mark.usefixtures("no_table_files")

KINDS = ("gpt_oss", "llama4", "qwen3_5")
IDS = random_ids(40)
PROMPT = PromptSpan(0, 24)


@cache
def pair(architecture, **changes):
    model = tiny_model(architecture, **changes)
    return model, backend_for(model)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def fed(backend, strategy, chunk_size, ids=IDS):
    store = backend.new_cache(strategy.retention())
    store.prompts = [PROMPT]
    return store, feed(backend, store, ids, chunk_size)


@pytest.mark.parametrize("architecture", [*HYBRIDS, "gpt_oss", "llama4"])
@torch.inference_mode()
def test_a_ragged_batch_gives_each_row_s_stock_logits(architecture):
    model, backend = pair(architecture)
    assert backend.name == "packed"
    streams = [random_ids(24, seed) for seed in range(4)]
    stores = [backend.new_cache(Full().retention()) for _ in streams]
    pieces = [[] for _ in streams]
    # Rows begin together and apart, decode beside a prefill, and go on in equal and unequal chunks.
    for stops in ([7, 7, 1, 0], [8, 8, 2, 1], [13, 13, 3, 12], [23, 14, 23, 23], [24, 24, 24, 24]):
        rows = [row for row, stop in enumerate(stops) if stop]
        feeds = [Feed(stores[row], streams[row], stops[row], stops[row] - stores[row].length) for row in rows]
        for row, logits in zip(rows, backend.forward(feeds), strict=True):
            pieces[row].append(logits)
    for stream, row_pieces in zip(streams, pieces, strict=True):
        assert_close(torch.cat(row_pieces), stock_logits(model, stream))


def test_every_known_recurrent_layer_is_under_test():
    tested = {type(layer).__name__ for name in HYBRIDS for layer in attention_hook.recurrent_layers(pair(name)[0])}
    assert tested == set(attention_hook._KNOWN_CLASSES)


def test_a_hybrid_with_other_layers_keeps_its_own_cache(monkeypatch):
    monkeypatch.setattr(attention_hook, "_KNOWN_CLASSES", ())
    backend = backend_for(pair("lfm2")[0])
    assert backend.refusal(Sink(budget=8).retention()) == "it has conv layers"
    assert_close(logits_under(backend, Full(), IDS, 7), stock_logits(pair("lfm2")[0], IDS))


@pytest.mark.parametrize("architecture", ["llama4", "qwen3_5"])
def test_a_model_that_fails_the_probe_is_handed_back_as_it_was(monkeypatch, architecture):
    model = pair(architecture)[0]
    monkeypatch.setattr("harness.engine.backends.packed.PackedBackend.forward", lambda *_: [][0])
    backend = backend_for(model)
    assert backend.name == "stock"
    assert_close(logits_under(backend, Full(), IDS, 7), stock_logits(model, IDS))


@pytest.mark.parametrize("architecture", KINDS)
@pytest.mark.parametrize(
    ("kind", "method", "options"),
    [
        ("sink", Sink, {"budget": 7, "sinks": 2, "positions": "original"}),
        ("h2o", H2O, {"budget": 7, "recent": 2}),
        ("h2o", H2O, {"budget": 14, "recent": 3}),
        ("tova", TOVA, {"budget": 6}),
        ("snapkv", SnapKV, {"budget": 7, "window": 2, "pooling": 1}),
    ],
)
def test_eviction_equals_its_naive_version(architecture, kind, method, options):
    model, backend = pair(architecture)
    expected = NaiveCache(model, kind, prompts=[range(PROMPT.stop)], **options).logits(IDS)
    assert not torch.allclose(expected, stock_logits(model, IDS), atol=0.05)
    for chunk_size in (1, 13):
        assert_close(fed(backend, method(**options), chunk_size)[1], expected)


@pytest.mark.parametrize("no_rope_layer_interval", [1, 4])
@pytest.mark.parametrize("budget", [7, 9, 10, 14, 21])
def test_renumbered_chunks_are_those_of_the_kept_tokens(budget, no_rope_layer_interval):
    model, backend = pair("llama4", num_hidden_layers=1, no_rope_layer_interval=no_rope_layer_interval)
    kept = [IDS[:2][:stop] + IDS[max(2, stop - budget + 2) : stop] for stop in range(1, 31)]
    expected = torch.stack([stock_logits(model, ids)[-1] for ids in kept])
    for chunk_size in (1, 13):
        assert_close(logits_under(backend, Sink(budget=budget, sinks=2), IDS[:30], chunk_size), expected)


@pytest.mark.parametrize("architecture", sorted(HYBRIDS.keys() - {"falcon_h1"}))  # whose every layer attends
@torch.inference_mode()
def test_a_hybrid_s_attention_is_renumbered_while_its_state_goes_on(architecture):
    """The oracle gives the stock attention layer only the kept tokens, as the layers before it made them."""
    model, backend = pair(architecture)
    attention = next(module for module in model.modules() if type(module).__name__.endswith("Attention"))
    kept = [0, 1, *range(34, 40)]

    def on_kept_tokens(hidden_states, position_embeddings=None, **_):
        first = position_embeddings and tuple(part[:, : len(kept)] for part in position_embeddings)
        output, _ = type(attention).forward(
            attention, hidden_states[:, kept], position_embeddings=first, attention_mask=None
        )
        return output[:, -1:].expand_as(hidden_states), None

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(attention), "forward", on_kept_tokens)
        expected = stock_logits(model, IDS)[-1]
    assert_close(logits_under(backend, Sink(budget=8, sinks=2), IDS, 13)[-1], expected)


class Watching(PromptScored):
    seen: list = []  # noqa: RUF012

    def reads(self):
        return Reads(queries=PROMPT.stop)

    def score(self, prompt):
        self.seen.append((prompt.positions[0], prompt.attention()))
        return -prompt.positions.float()


@pytest.mark.parametrize("architecture", KINDS)
def test_a_method_sees_the_stock_attention_weights(architecture):
    _, backend = pair(architecture)
    eager = tiny_model(architecture, attn_implementation="eager")
    with torch.inference_mode():
        expected = eager(torch.tensor([IDS[: PROMPT.stop]]), output_attentions=True).attentions
    method = Watching(budget=5)
    fed(backend, method, 13)
    for (positions, weights), stock in zip(method.seen, expected, strict=True):
        assert_close(weights.flatten(0, 1)[:, -1], stock[0, :, -1, positions])


def test_a_compression_wastes_no_place_on_an_earlier_chunk():
    _, backend = pair("llama4", num_hidden_layers=1)
    store, _ = fed(backend, Watching(budget=5), 13, IDS[: PROMPT.stop + 1])
    assert store.held_shares().nonzero()[0].tolist() == [18, 19, 20, 21, 22, 24]


@pytest.mark.parametrize(("kind", "method"), [("knorm", KNorm), ("h2o", H2O)])
def test_a_hybrid_s_compression_equals_its_naive_version(kind, method):
    model, backend = pair("falcon_h1")
    settings = {"schedule": "while_decoding", "allocation": "pyramid", "budget": 10}
    expected = NaiveSchedules(model, kind, [PROMPT], **settings).logits(IDS)
    assert_close(fed(backend, method(**settings), 13)[1], expected)


@pytest.mark.parametrize("architecture", KINDS)
def test_methods_that_keep_nearly_all_stay_near_the_stock_model(architecture):
    """KVzip replays the prompt on a fork, which must leave the recurrent state as it was."""
    model, backend = pair(architecture)
    expected = stock_logits(model, IDS)
    spread = (expected - expected.roll(1, 0)).abs().mean()
    for strategy in (KVzip(budget=23), ExpectedAttention(budget=23), Full(bits=8)):
        assert 0 < (fed(backend, strategy, 13)[1] - expected)[32:].abs().mean() < spread / 8


@pytest.mark.parametrize("architecture", ["qwen3_5", "lfm2", "falcon_h1"])
@torch.inference_mode()
def test_the_cache_s_size_counts_the_recurrent_state(architecture):
    model, backend = pair(architecture)
    layers = model(torch.tensor([IDS]), use_cache=True).cache.layers
    states = [getattr(layer, name, {}).get(0) for layer in layers for name in ("conv_states", "recurrent_states")]
    state = sum(tensor.nbytes for tensor in states if tensor is not None)
    keys_and_values = sum(2 * layer.keys.nbytes for layer in layers if hasattr(layer, "keys"))
    full, sink = (fed(backend, strategy, 13)[0] for strategy in (Full(), Sink(budget=10)))
    assert (full.peak_bytes, sink.peak_bytes) == (state + keys_and_values, state + keys_and_values // 4)
    assert sink.allocated_bytes > sink.peak_bytes > state > 0


def test_rewinding_brings_the_recurrent_state_back():
    _, backend = pair("qwen3_5")
    store, _ = fed(backend, Sink(budget=8), 13, IDS[:20])
    store.rewindable_from = 20
    feed(backend, store, IDS[:20] + random_ids(3, seed=1), 1)
    store.rewind(20)
    assert_close(feed(backend, store, IDS, 13), logits_under(backend, Sink(budget=8), IDS, 40)[20:])


@pytest.mark.parametrize("architecture", KINDS)
def test_a_batched_sweep_gives_the_stock_tokens(run, tmp_path, architecture):
    model = pair(architecture)[0]
    sweep = ("cache=full,sink,recompute", "cache.budget=16", "prompts.limit=3", "sampling.max_new_tokens=4")
    results = run(f"model.name={save(tmp_path / 'm', model)}", "template.system='Be brief.'", *sweep)
    assert manifest(results)["backend"] == "packed"
    for turn in journal(results):
        assert turn["response_ids"] == stock_greedy(model, turn["context"], 4, eos_token_id=[EOS, END])
    full, sink, recompute = results.turns.groupby("run_id", sort=False)["cache_bytes"].max()
    assert full > sink >= recompute > 0.8 * sink
    assert results.turns["batch_size"].max() > 2


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3_5", {"sampling.num_beams": 3}),
        ("qwen3_5", {"model.max_cpu_memory": "100KB"}),
        ("gpt_oss", {"model.max_cpu_memory": "100KB"}),
    ],
)
def test_beams_and_offloading_give_the_stock_tokens(tmp_path, architecture, settings):
    model = pair(architecture)[0]
    chat = harness.ChatModel({"model.name": save(tmp_path, model), "model.device": "cpu", "cache": "sink"} | settings)
    beams = settings.get("sampling.num_beams", 1)
    expected = stock_greedy(model, chat_ids(byte_tokenizer(), "Hi"), 6, num_beams=beams, eos_token_id=[EOS, END])
    assert answer_of(chat, "Hi", max_new_tokens=6).response_ids == expected


@pytest.mark.parametrize("architecture", KINDS)
def test_half_precision_follows_stock_in_the_same_dtype(tmp_path, architecture):
    exact = pair(architecture)[0]
    exact.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16")
    backend, stock = backend_for(model), stock_logits(model, IDS).float()
    assert (backend.name, backend.refusal(Sink(budget=8).retention())) == ("packed", None)
    rounding = (stock - stock_logits(exact, IDS)).norm()
    assert (logits_under(backend, Full(), IDS, 7) - stock).norm() < 1.5 * rounding


@pytest.mark.parametrize("architecture", ["mamba", "jamba"])
def test_a_scan_that_forgets_its_state_gets_single_tokens_though_no_probe_notices(monkeypatch, architecture):
    model = pair(architecture)[0]
    monkeypatch.setattr("harness.engine.backends.probe.is_close", lambda *_: True)
    assert_close(logits_under(backend_for(model), Full(), IDS, 13), stock_logits(model, IDS))


@pytest.mark.parametrize("architecture", KINDS)
def test_they_evict_on_another_device(monkeypatch, architecture):
    model, backend = pair(architecture, **({"experts_implementation": "eager"} if architecture == "gpt_oss" else {}))
    strategies = (Sink(budget=12), H2O(budget=7), SnapKV(budget=7, pool="mean"))
    expected = [fed(backend, strategy, 13, IDS[:27])[1] for strategy in strategies]
    with simulated(monkeypatch) as device:
        there = device.backend_for(model)
        for strategy, logits in zip(strategies, expected, strict=True):
            assert_close(fed(there, strategy, 13, IDS[:27])[1].cpu(), logits)


def test_cuda_graphs_are_refused_for_recurrent_layers():
    assert "recurrent layers" in use_cuda_graphs(pair("qwen3_5")[1], IDS)
