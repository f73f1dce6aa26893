"""Pitfall: wrong eviction or positions."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.cache import Full, Recompute, Sink, Window
from harness.cache.layers import LayerSpec, Rotary, StateFormat, group_layers
from harness.cache.paged.attention import FusedPrefillAttention
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import KVPool
from harness.engine.backends.base import Feed
from harness.engine.backends.recompute import RecomputeBackend
from tests.driving import backend_for, feed, logits_under, stock_logits
from tests.models import random_ids, tiny_model

IDS = random_ids(60)


@cache
def pair(architecture="llama", layers=2):
    model = tiny_model(architecture, num_hidden_layers=layers)
    return model, backend_for(model)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def kept(length, budget, sinks):
    return [index for index in range(length) if index < sinks or index >= length - (budget - sinks)]


@st.composite
def sink_caches(draw, positions=("cache", "original")):
    budget = draw(st.integers(1, 24))
    return Sink(budget=budget, sinks=draw(st.integers(0, budget - 1)), positions=draw(st.sampled_from(positions)))


@given(sink_caches(["cache"]), st.integers(1, 64), st.sampled_from(["llama", "mistral"]))
def test_one_layer_equals_encoding_the_kept_tokens(sink, chunk_size, architecture):
    model, backend = pair(architecture, layers=1)
    windows = [[IDS[index] for index in kept(length, sink.budget, sink.sinks)] for length in range(1, 41)]
    expected = torch.stack([stock_logits(model, window)[-1] for window in windows])
    assert_close(logits_under(backend, sink, IDS[:40], chunk_size), expected)


@given(sink_caches(["original"]), st.integers(1, 64), st.sampled_from(["llama", "gpt2"]))
def test_original_positions_equal_a_masked_stock_pass(sink, chunk_size, architecture):
    model, backend = pair(architecture)
    mask = torch.zeros(1, 1, len(IDS), len(IDS), dtype=torch.bool)
    for query in range(len(IDS)):
        mask[0, 0, query, kept(query + 1, sink.budget, sink.sinks)] = True
    assert_close(logits_under(backend, sink, IDS, chunk_size), stock_logits(model, IDS, attention_mask=mask))


@given(sink_caches(), st.lists(st.integers(1, 30), min_size=1), st.sampled_from(["llama", "gemma2"]))
def test_any_chunking_equals_one_token_at_a_time(sink, chunk_sizes, architecture):
    _, backend = pair(architecture)
    store = backend.new_cache(sink.retention())
    pieces = [feed(backend, store, IDS[: store.length + size], size) for size in chunk_sizes if store.length < len(IDS)]
    assert_close(torch.cat(pieces), logits_under(backend, sink, IDS[: store.length], 1))


@given(sink_caches(), st.integers(1, 30), st.integers(1, 30), st.integers(1, 8))
def test_rewinding_brings_back_what_was_evicted(sink, length, taken_back, chunk_size):
    _, backend = pair()
    store = backend.new_cache(sink.retention())
    feed(backend, store, IDS[:length], chunk_size)
    store.rewindable_from = length
    feed(backend, store, IDS[:length] + random_ids(taken_back, seed=1), 1)
    store.rewind(length)
    assert_close(feed(backend, store, IDS, chunk_size), logits_under(backend, sink, IDS, 64)[length:])


def test_a_batch_of_unlike_caches_equals_each_alone():
    _, backend = pair()
    rows = [(Full(), 7), (Sink(budget=8, sinks=2), 1), (Window(budget=5), 3), (Sink(budget=16), 4)]
    stores = [backend.new_cache(strategy.retention()) for strategy, _ in rows]
    streams = [random_ids(12 * size, seed=size) for _, size in rows]
    with torch.inference_mode():
        steps = [
            backend.forward(
                [
                    Feed(store, ids, step * size, size)
                    for store, ids, (_, size) in zip(stores, streams, rows, strict=True)
                ]
            )
            for step in range(1, 13)
        ]
    for row, (strategy, _) in enumerate(rows):
        assert_close(torch.cat([step[row] for step in steps]), logits_under(backend, strategy, streams[row], 64))


@pytest.mark.parametrize("strategy", [Window(budget=60), Sink(budget=60), Sink(budget=60, positions="original")])
@pytest.mark.parametrize("chunk_size", [1, 7])
def test_a_cache_that_evicts_nothing_is_the_full_cache_bit_for_bit(strategy, chunk_size):
    _, backend = pair()
    assert torch.equal(logits_under(backend, strategy, IDS, chunk_size), logits_under(backend, Full(), IDS, chunk_size))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("chunk_size", [1, 7, 64])
def test_recompute_encodes_each_window_afresh(architecture, chunk_size):
    model, backend = pair(architecture)
    expected = torch.stack([stock_logits(model, IDS[max(0, stop - 10) : stop])[-1] for stop in range(1, 31)])
    assert_close(logits_under(RecomputeBackend(backend), Recompute(budget=10), IDS[:30], chunk_size), expected)


def test_a_cache_grows_past_its_first_block():
    model, backend = pair()
    ids = random_ids(600)
    assert_close(logits_under(backend, Full(), ids, 100), stock_logits(model, ids))


def test_a_sink_cache_is_as_accurate_far_into_a_stream():
    model, backend = pair(layers=1)
    ids, sink = random_ids(100_000), Sink(budget=16, sinks=3)
    store = backend.new_cache(sink.retention())
    for stop in range(500, len(ids), 500):
        feed(backend, store, ids[:stop], 500)
    assert_close(feed(backend, store, ids, 1)[-1], stock_logits(model, ids[:3] + ids[-13:])[-1])


@pytest.mark.parametrize("architecture", ["llama", "falcon"])
def test_cache_bytes_are_those_of_the_stock_cache(architecture):
    model, backend = pair(architecture)
    store = backend.new_cache(Full().retention())
    feed(backend, store, IDS, 7)
    stock = model(torch.tensor([IDS]), use_cache=True).cache
    assert store.bytes_at(len(IDS)) == sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)


def test_the_full_cache_holds_no_more_than_a_layer_s_own_window():
    _, backend = pair("mistral")
    store = backend.new_cache(Full().retention())
    feed(backend, store, IDS[:1], 7)
    one_token = store.bytes_at(1)
    feed(backend, store, IDS, 7)
    assert store.bytes_at(len(IDS)) == 9 * one_token


@pytest.mark.parametrize("chunk_size", [1, 40])
def test_large_attention_scores_are_not_rounded_to_sixteen_bits(chunk_size):
    """Pythia's scores share a large offset, which leaves 16 bits no digits for their differences."""
    states = torch.randn(3, 1, 1, 40, 8, generator=torch.Generator().manual_seed(0)).half()
    states[:2, ..., -1] = 40  # an unrotated channel of queries and keys

    def attended(states, size):
        layer = LayerSpec(
            StateFormat(1, 8, 8, states.dtype, states.device), 1.0, rotary=Rotary.build(torch.tensor([0.3]), 8)
        )
        store = PagedCache([KVPool(*group_layers([layer]), None, ())], Sink(budget=8).retention())
        outputs = []
        for queries, keys, values in states[:, 0, 0, :, None].split(size, dim=1):
            forward_pass = ForwardPass({store: store.length + size}, FusedPrefillAttention())
            outputs.append(forward_pass.attend(0, queries[:, None], keys, values))
        return torch.cat(outputs)

    torch.testing.assert_close(attended(states, chunk_size).float(), attended(states.float(), 1), atol=0.01, rtol=0)
