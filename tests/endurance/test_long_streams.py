import psutil
import pytest
import torch

from harness.cache import Sink
from tests.driving import backend_for, feed, journal, stock_logits
from tests.internals import Feed, MemoryMeter
from tests.models import SMOLLM2, random_ids, tiny_model

BUDGET, SINKS = 64, 4


def window_error(model, backend, cache, ids):
    """Feeds a window of tokens singly. In one layer, a sink cache equals encoding the kept tokens afresh."""
    stops = range(cache.length + 1, cache.length + BUDGET + 1)
    ours = feed(backend, cache, ids[: stops[-1]], chunk_size=1)
    kept = (ids[:SINKS] + ids[stop - BUDGET + SINKS : stop] for stop in stops)
    return float((ours - torch.stack([stock_logits(model, own)[-1] for own in kept])).abs().max())


@pytest.mark.parametrize("chunk_size", [256, 1])
@torch.inference_mode()
def test_a_million_tokens_through_a_sink_cache(chunk_size, soak, record_property):
    if chunk_size == 1 and not soak:
        pytest.skip("needs --soak")
    model = tiny_model(num_hidden_layers=1)
    backend, window = backend_for(model), random_ids(3 * BUDGET, seed=1)
    # The last window has the tokens of the first, so that only their place differs.
    ids = window + random_ids(1_000_000) + window
    cache, resident = backend.new_cache(Sink(budget=BUDGET, sinks=SINKS).retention()), []
    feed(backend, cache, ids[: 2 * BUDGET], chunk_size)
    first, size = window_error(model, backend, cache, ids), cache.peak_bytes
    for end in (100_000, len(ids) - BUDGET):
        while cache.length < end:
            backend.forward([Feed(cache, ids, min(cache.length + chunk_size, end), 1)])
        MemoryMeter(torch.device("cpu"))  # hands back what earlier tests left, which could hide a growth
        resident.append(psutil.Process().memory_info().rss)
    last, growth = window_error(model, backend, cache, ids), resident[1] - resident[0]
    record_property("largest error of a logit", f"{first:.1e} in the first window, {last:.1e} in the last")
    record_property("resident memory from token 100,000 on", f"{growth / 1e6:+.2f} MB")
    assert (cache.length, cache.peak_bytes) == (len(ids), size)
    assert first < 1e-4
    assert last < 3 * first
    assert growth < 4e6


@pytest.mark.pretrained
def test_all_of_mt_bench_as_one_conversation(run, shared, soak, record_property):
    if not soak:
        pytest.skip("needs --soak")
    conversation = (f"prompts.path={shared}/data/mt_bench.jsonl", "prompts.conversation=continuous")
    lengths = ("sampling.min_new_tokens=64", "sampling.max_new_tokens=64")
    results = run(f"model.name={SMOLLM2}", "cache=sink", *conversation, *lengths)
    turns, stream = results.turns, len(journal(results)[-1]["context"]) + 64
    assert turns[["finish_reason", "response_tokens"]].to_numpy().tolist() == [["length", 64]] * 160
    assert stream > 2 * results.runs[0].manifest.trained_context
    assert turns["cache_bytes"][2:].nunique() == 1
    early, late = (part.mean(numeric_only=True) for part in (turns[:40], turns[-40:]))
    record_property("stream", f"{stream:,} tokens in {turns['latency_s'].sum():.0f} s")
    for name in ("peak_memory_bytes", "decode_tokens_per_s", "mean_logprob", "repetition"):
        record_property(name, f"{early[name]:.4g} in the first 40 turns, {late[name]:.4g} in the last")
    assert late["peak_memory_bytes"] < 1.05 * early["peak_memory_bytes"]
    assert late["mean_logprob"] > early["mean_logprob"] - 0.5
    assert late["repetition"] < early["repetition"] + 0.2
