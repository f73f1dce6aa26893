"""The paged store: batches, forks, budgets for each head, and the memory that it really takes."""

import gc
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import InputError
from harness.cache import H2O, RKV, TOVA, BatchScored, Full, Random, Retention, Scored, Sink, SnapKV, Window
from tests.cache.naive import NaiveCache
from tests.cache.turns import PROMPTS, new_cache
from tests.driving import backend_for, feed, logits_under
from tests.internals import Feed
from tests.models import random_ids, save, tiny_model

IDS = random_ids(90)
STRATEGIES = st.sampled_from(
    [
        *(Full(), Window(budget=33), Sink(budget=12), Sink(budget=40, bits=8)),
        *(H2O(budget=12), H2O(budget=35, bits=8), TOVA(budget=12), Random(budget=12)),
        *(SnapKV(budget=12), SnapKV(budget=12, bits=8)),
        *(RKV(budget=12, interval=3), SnapKV(budget=12, schedule="periodic", interval=7, pool="mean")),
    ]
)


@cache
def backend(architecture="llama", native=True):
    return backend_for(tiny_model(architecture), native)


def assert_close(actual, expected, is_quantised=False):
    # Another batch rounds otherwise, which can move a code by a step.
    torch.testing.assert_close(actual, expected, atol=0.1 if is_quantised else 5e-4, rtol=0)


@settings(max_examples=20)
@given(
    STRATEGIES,
    st.lists(st.sampled_from([1, 2, 5, 19, 45]), min_size=2, max_size=4),
    st.sampled_from(["llama", "gemma2"]),
    st.booleans(),
)
@torch.inference_mode()
def test_a_ragged_batch_equals_each_row_alone(strategy, chunk_sizes, architecture, native):
    packed = backend(architecture, native)
    rows = [
        (new_cache(packed, strategy.retention()), random_ids(60, row), size, []) for row, size in enumerate(chunk_sizes)
    ]
    while left := [row for row in rows if row[0].length < 60]:
        feeds = [
            Feed(store, ids, stop := min(store.length + size, 60), stop - store.length) for store, ids, size, _ in left
        ]
        for (*_, pieces), logits in zip(left, packed.forward(feeds), strict=True):
            pieces.append(logits)
    for store, ids, _, pieces in rows:
        alone = new_cache(packed, strategy.retention())
        assert_close(torch.cat(pieces), feed(packed, alone, ids, 64), bool(strategy.bits))
        assert (store.peak_bytes, store.allocated_bytes) == (alone.peak_bytes, alone.allocated_bytes)


@settings(max_examples=20)
@given(STRATEGIES, st.integers(1, 70), st.sampled_from([1, 6]), st.booleans())
def test_a_fork_and_its_parent_leave_each_other_alone(strategy, length, chunk_size, native):
    packed = backend(native=native)
    streams = (IDS[: length + 12], IDS[:length] + random_ids(12, seed=1))

    def fed():
        store = new_cache(packed, strategy.retention())
        feed(packed, store, IDS[:length], 64)
        return store

    parent = fed()
    pairs = list(zip((parent, parent.fork()), streams, strict=True))
    halves = [[feed(packed, store, ids[:stop], chunk_size) for store, ids in pairs] for stop in (-6, None)]
    for ids, *pieces in zip(streams, *halves, strict=True):
        assert torch.equal(torch.cat(pieces), feed(packed, fed(), ids, chunk_size))


def test_a_fork_shares_pages_until_it_writes_and_a_pool_goes_with_its_last_cache():
    packed = backend_for(tiny_model())
    store, small = packed.new_cache(Retention()), packed.new_cache(Retention())
    feed(packed, small, IDS[:5], 5)
    feed(packed, store, random_ids(1290), 256)
    pool = store.groups[0].pool.slots
    heads = 4  # two layers of two
    fork = store.fork()
    assert pool.pages_in_use == heads * (41 + 1)
    feed(packed, fork, random_ids(1291), 1)
    assert pool.pages_in_use == heads * (41 + 1 + 1)
    largest = len(pool.states["keys"][0])
    del store, fork
    assert pool.pages_in_use == heads
    assert len(pool.states["keys"][0]) < largest / 2
    assert_close(feed(packed, small, IDS, 7), logits_under(packed, Full(), IDS, 7)[5:])
    del small, pool
    gc.collect()
    assert not packed._pools


@pytest.mark.parametrize("native", [True, False])
def test_a_conversation_that_went_to_nan_leaves_nothing_in_its_pages(native):
    packed = backend(native=native)
    expected = logits_under(packed, Full(), IDS[:9], 4)
    anchor, spoilt = packed.new_cache(Retention()), packed.new_cache(Retention())
    feed(packed, spoilt, IDS[:30], 30)
    feed(packed, anchor, IDS[:1], 1)
    with torch.inference_mode():
        for layer, pages in enumerate(spoilt.groups[0].slots.ids):
            anchor.groups[0].pool.slots.states["values"][layer][pages.ravel().tolist()] = torch.nan
    del spoilt
    assert torch.equal(logits_under(packed, Full(), IDS[:9], 4), expected)


def test_one_strategy_s_statistics_never_reach_another_in_the_same_pool():
    packed = backend_for(tiny_model())
    strategy = SnapKV(budget=12, window=2)
    expected = feed(packed, new_cache(packed, strategy.retention()), IDS, 7)
    other = packed.new_cache(H2O(budget=64).retention())
    feed(packed, other, IDS, 90)
    with torch.inference_mode():
        other.groups[0].pool.slots.metadata["total_attention"][:, 0, :9] = 5  # the empty page takes padding's writes
    assert torch.equal(feed(packed, new_cache(packed, strategy.retention()), IDS, 7), expected)


@pytest.mark.parametrize("kind", ["sink", "h2o", "snapkv"])
@pytest.mark.parametrize("chunk_size", [1, 7, 90])
def test_budgets_may_differ_by_layer_and_head(kind, chunk_size):
    budgets = ((40, 9), (8, 21))
    strategy, options = {
        "sink": (Sink(budget=40, sinks=2, positions="original"), {"sinks": 2}),
        "h2o": (H2O(budget=40, recent=3), {"recent": 3}),
        "snapkv": (SnapKV(budget=40, window=4), {"window": 4, "pooling": 7}),
    }[kind]
    expected = NaiveCache(tiny_model(), kind, budgets, prompts=PROMPTS, **options).logits(IDS)
    for packed in (backend(native=True), backend(native=False)):
        store = new_cache(packed, replace(strategy.retention(), head_budgets=budgets))
        assert_close(feed(packed, store, IDS, chunk_size), expected)
        answer = len(IDS) - PROMPTS[-1].stop if kind == "snapkv" else 0
        assert store.bytes_at(len(IDS)) == (78 + 4 * answer) * 64


def test_a_smaller_budget_takes_fewer_pages():
    even = backend().new_cache(Retention(256))
    uneven = backend().new_cache(Retention(256, head_budgets=((256, 32), (32, 64))))
    for store in (even, uneven):
        feed(backend(), store, random_ids(300), 256)
    assert uneven.allocated_bytes / even.allocated_bytes == pytest.approx(384 / 1024, abs=0.01)
    with pytest.raises(InputError, match="a row for each layer"):
        backend().new_cache(Retention(256, head_budgets=((8, 8),)))
    with pytest.raises(InputError, match="at most the budget"):
        backend().new_cache(Retention(4, head_budgets=((8, 8), (8, 8))))


@pytest.mark.parametrize(
    "strategy", [H2O(budget=90), TOVA(budget=90), Random(budget=90), SnapKV(budget=90), Sink(budget=90)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_cache_that_has_evicted_nothing_does_the_arithmetic_of_full(strategy, dtype):
    packed = backend_for(tiny_model().to(dtype))
    for chunk_size in (1, 37):
        assert torch.equal(
            feed(packed, new_cache(packed, strategy.retention()), IDS, chunk_size),
            logits_under(packed, Full(), IDS, chunk_size),
        )


def test_in_bfloat16_a_cache_that_evicts_nothing_has_a_kl_of_zero(run):
    sweep = ("cache=full,h2o,snapkv", "cache.budget=900", "prompts.limit=5", "sampling.max_new_tokens=6")
    assert run(*sweep, "model.dtype=bfloat16", "runner.compare=true").comparison["kl"].tolist() == [0, 0]


def test_allocated_bytes_are_within_a_quarter_of_the_keys_and_values(run, tmp_path):
    sweep = (
        f"model.name={save(tmp_path / 'm', tiny_model(head_dim=32))}",
        "cache=full,window,sink,h2o,tova,random,recompute",
    )
    (tmp_path / "texts.jsonl").write_text("".join(f'{{"prompt": "{"~" * count}"}}\n' for count in (230, 241, 500)))
    results = run(
        *sweep,
        "cache.budget=257",
        "cache.schedule=every_token",
        f"prompts.path={tmp_path / 'texts.jsonl'}",
        "sampling.max_new_tokens=20",
        "sampling.min_new_tokens=20",
    )
    turns = results.turns
    assert (turns["cache_tokens"].min() >= 256, turns["batch_size"].max()) == (True, 3)
    assert (turns["allocated_cache_bytes"] / turns["cache_bytes"]).between(1, 1.25, inclusive="right").all()
    largest = turns.groupby("run_id", sort=False)["allocated_cache_bytes"].max()
    assert results.summary["allocated_cache_bytes"].tolist() == largest.tolist()


def test_allocated_bytes_are_what_the_pool_s_tensors_hold():
    packed = backend_for(tiny_model())
    store = new_cache(packed, H2O(budget=50, bits=4).retention())
    feed(packed, store, IDS, 7)
    group = store.groups[0]
    held = 0
    for table in (group.slots, group.open_group, group.scales):
        page = [
            *(by_layer[0][0] for by_layer in table.pool.states.values()),
            *(tensor[0, 0] for tensor in table.pool.metadata.values()),
        ]
        held += table.pool.pages_in_use * sum(part.nbytes for part in page) + table.ids.nbytes
    assert store.allocated_bytes == held


class ShortKeys(Scored):
    def score(self, held):
        assert (held.positions.diff() > 0).all()
        assert (held.positions.dtype, held.keys.dtype, type(held.position)) == (torch.int64, torch.float32, int)
        return (
            held.values.norm(dim=-1) * held.last_attention + held.total_attention / held.keys.norm(dim=-1) + held.layer
        )


class ShortKeysAtOnce(BatchScored):
    def score_batch(self, held):
        return held.values.norm(dim=-1) * held.last_attention + held.total_attention / held.keys.norm(dim=-1)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_strategy_gives_the_same_by_row_and_by_batch(bits):
    expected = logits_under(backend(), ShortKeys(budget=10, bits=bits), IDS[:50], 1)
    assert not torch.allclose(expected, logits_under(backend(), H2O(budget=10, bits=bits), IDS[:50], 1), atol=0.1)
    for strategy, chunk_size in ((ShortKeys, 7), (ShortKeysAtOnce, 1), (ShortKeysAtOnce, 7)):
        assert_close(logits_under(backend(), strategy(budget=10, bits=bits), IDS[:50], chunk_size), expected)


@pytest.mark.parametrize("parent", [H2O, TOVA, Random])
def test_a_subclass_of_a_built_in_strategy_is_scored_by_its_own_score(parent):
    class Same(parent):
        def score(self, held):
            return super().score(held) + 0 * held.last_attention

    class Oldest(parent):
        def score(self, held):
            return held.positions

    for subclass, built_in in (
        (Same(budget=10), parent(budget=10)),
        (Oldest(budget=10), Window(budget=10, positions="original")),
    ):
        assert_close(logits_under(backend(), subclass, IDS[:40], 7), logits_under(backend(), built_in, IDS[:40], 7))


def test_a_batch_s_score_of_the_wrong_shape_is_named():
    class Wrong(BatchScored):
        def score_batch(self, held):
            return held.keys

    with pytest.raises(InputError, match=r"Wrong.score_batch gave \[1, 2, 4, 8\]"):
        logits_under(backend(), Wrong(budget=4), IDS, 7)
    Wrong.score_batch = lambda self, held: held.total_attention * torch.nan
    with pytest.raises(InputError, match="gave NaN"):
        logits_under(backend(), Wrong(budget=4), IDS, 1)


@pytest.mark.parametrize(
    "retention",
    [
        Retention(20, compressor=SnapKV(budget=12)),
        Retention(20, scorer=H2O(budget=20), compressor=SnapKV(budget=12)),
        Retention(20, sinks=4, renumbers=True, scorer=Random(budget=20)),
    ],
)
def test_a_user_s_own_retention_keeps_its_budget_in_any_chunks(retention):
    singly, chunked = (new_cache(backend(), retention) for _ in range(2))
    assert_close(feed(backend(), chunked, IDS, 30), feed(backend(), singly, IDS, 1))
    assert (chunked.tokens, chunked.held_shares()[: retention.sinks].all()) == (20, True)


def test_a_strategy_may_have_a_key_called_statistics_and_finds_no_attention_in_an_empty_slot():
    class Shares(BatchScored):
        statistics: str = "total"

        def score_batch(self, held):
            return held.total_attention / held.total_attention.sum(dim=2, keepdim=True)

    packed = backend_for(tiny_model())
    retention = replace(Shares(budget=40).retention(), head_budgets=((40, 9), (8, 21)))
    expected = feed(packed, packed.new_cache(retention), IDS[:20], 1)
    store = packed.new_cache(retention)
    with torch.inference_mode():
        store.groups[0].pool.slots.metadata["total_attention"][:, 0] = torch.nan  # as padding leaves the empty page
    assert torch.equal(feed(packed, store, IDS[:20], 1), expected)
