"""A long chunk, with its tiles of queries and the quantised groups that close in it, against single tokens."""

from dataclasses import replace

import pytest
import torch

from harness.cache import H2O, TOVA, Full, KeyDiff, Sink, Window
from harness.cache.paged import forward_pass, prefill
from harness.engine.backends import packed
from harness.records import PromptSpan
from tests.cache.test_strategies import exactly_projected
from tests.driving import backend_for, feed
from tests.internals import Feed
from tests.models import random_ids, tiny_model

IDS = random_ids(230)
PROMPTS = [PromptSpan(0, 101), PromptSpan(110, 215)]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for module in (forward_pass, prefill):
        monkeypatch.setattr(module, "QUERY_TILE", 24)


def new_cache(backend, retention):
    store = backend.new_cache(retention)
    store.prompts = PROMPTS
    return store


def counts(store):
    return store.peak_bytes, store.allocated_bytes, store.tokens, store.held_shares().tolist()


@torch.inference_mode()
def assert_as_single_tokens(backends, retention, stops_by_row=((5, 150, 170, 230), (70, 97, 230))):
    """The rows share their steps. A fork of each is then fed other tokens, which must leave its pages alone."""
    single = new_cache(backends[-1], retention)
    logits, sizes, counted = [], {}, {}
    for stop in range(1, len(IDS) + 1):
        logits.append(feed(backends[-1], single, IDS[:stop], 1))
        sizes[stop] = single.bytes_at(stop)
        if any(stop in stops for stops in stops_by_row):
            counted[stop] = counts(single)
    expected = torch.cat(logits)
    for backend in backends:
        rows = {new_cache(backend, retention): iter(stops) for stops in stops_by_row}
        while stops := {store: next(stops) for store, stops in rows.items() if store.length < len(IDS)}:
            forks = [store.fork() for store in stops]
            feeds = [Feed(store, IDS, stop, stop - store.length) for store, stop in stops.items()]
            for fed, actual in zip(feeds, backend.forward(feeds), strict=True):
                start = fed.stop - fed.num_logits
                torch.testing.assert_close(actual, expected[start : fed.stop], atol=2e-3, rtol=0)
                assert all(fed.cache.bytes_at(n) == sizes[n] for n in range(start + 1, fed.stop + 1))
                assert counts(fed.cache) == counted[fed.stop]
            backend.forward([Feed(fork, IDS[: fork.length] + [7] * 20, fork.length + 20, 0) for fork in forks])


@pytest.mark.parametrize(
    "retention",
    [
        Full(bits=2).retention(),
        Sink(budget=12, bits=2).retention(),
        Sink(budget=50, sinks=40, bits=2).retention(),
        replace(Sink(budget=90, positions="original", bits=2).retention(), head_budgets=((90, 36),)),
        H2O(budget=20, schedule="while_decoding", allocation="heads", bits=2).retention(),
        TOVA(budget=60, schedule="every_token").retention(),
    ],
)
def test_long_chunks_give_the_logits_and_bytes_of_single_tokens(retention):
    assert_as_single_tokens(exactly_projected(24)[1], retention)


def test_tiles_serve_plain_products_and_sliding_windows():
    assert_as_single_tokens([backend_for(tiny_model("gemma2"))], Sink(budget=40).retention(), [(5, 150, 230)])


@pytest.mark.parametrize(
    ("strategy", "passes"),
    [
        (Full(bits=4), [5, 225]),
        (Window(budget=40, bits=4), [5, 225]),
        (Sink(budget=40, bits=4), [5, 35, 190]),  # the sinks get their codes before any is renumbered
        (KeyDiff(budget=40, bits=4), [5, 96, 9, 18, 87, 9, 6]),  # prompts end passes, and so does the next group
        (H2O(budget=150, schedule="every_token", bits=4), [5, 145, 10, 32, 32, 6]),
    ],
)
def test_a_quantised_cache_takes_a_chunk_in_few_passes(monkeypatch, strategy, passes):
    backend = exactly_projected(24)[1][0]
    seen, run = [], packed.PackedBackend._run
    monkeypatch.setattr(packed.PackedBackend, "_run", lambda *given: seen.append(given[1].tokens) or run(*given))
    store = new_cache(backend, strategy.retention())
    for stop in (5, len(IDS)):
        feed(backend, store, IDS[:stop], 256)
    assert seen == passes
