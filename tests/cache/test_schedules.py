"""Scores, schedules and allocations over several turns, against naive versions."""

import itertools
from functools import cache

import pytest
import torch

from harness import InputError
from harness.cache import (
    H2O,
    RKV,
    TOVA,
    BatchScored,
    ExpectedAttention,
    Full,
    KeyDiff,
    KNorm,
    KVzip,
    PromptScored,
    Random,
    Reads,
    Scored,
    Sink,
    SnapKV,
)
from harness.cache.layers import LayerGroup
from harness.cache.retention import shared_retention
from harness.engine.backends.base import Feed
from harness.records import PromptSpan
from tests.cache.naive_schedules import NaiveSchedules
from tests.cache.test_strategies import exactly_projected
from tests.driving import backend_for, feed
from tests.models import VOCABULARY, random_ids, tiny_model

# No token comes twice, since the first layer would give both the same key's length.
IDS = (4 + torch.randperm(VOCABULARY - 4, generator=torch.Generator().manual_seed(0)))[:84].tolist()
PROMPTS = [PromptSpan(0, 38, 31), PromptSpan(46, 49), PromptSpan(55, 75, 69)]
METHODS = {
    "sink": (Sink, {"sinks": 2}),
    "tova": (TOVA, {}),
    "h2o": (H2O, {}),
    "knorm": (KNorm, {}),
    "keydiff": (KeyDiff, {}),
    "snapkv": (SnapKV, {"window": 4, "pooling": 3, "pool": "mean"}),
    "expected_attention": (ExpectedAttention, {}),
    "rkv": (RKV, {"window": 4, "pooling": 3, "mix": 0.3}),
}
SCHEDULES = ("while_decoding", "after_prompt", "before_question")
ALLOCATIONS = ("uniform", "pyramid", "heads", "global")
SERVED = [
    (kind, schedule, allocation)
    for (kind, (method, _)), schedule, allocation in itertools.product(METHODS.items(), SCHEDULES, ALLOCATIONS)
    if schedule in method._schedules and allocation in method._allocations
]
SIZES = ({"ratio": 0.4}, {"budget": 22}, {"ratio": 0.6}, {"budget": 42}, {"ratio": 0.25})


@cache
@torch.inference_mode(False)  # whichever test asks first
def model(architecture="llama"):
    return tiny_model(architecture, num_hidden_layers=3)


@cache
def backend(native=True, architecture="llama"):
    return backend_for(model(architecture), native)


def new_cache(packed, strategy, prompts=PROMPTS):
    store = packed.new_cache(strategy.retention())
    store.prompts = prompts
    return store


def assert_close(actual, expected, atol=5e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def assert_as_naive(stock, backends, kind, atol=5e-4, **settings):
    method, options = METHODS[kind]
    naive = NaiveSchedules(stock, kind, PROMPTS, **options, **settings)
    expected = naive.logits(IDS)
    for packed, chunk_size in itertools.product(backends, (3, 84)):
        store = new_cache(packed, method(**options, **settings))
        # Of three tokens, the last goes alone, as in a decode step.
        stops = [stop for stop in range(1, 85) if stop % chunk_size in (0, 2)]
        logits = torch.cat([feed(packed, store, IDS[:stop], chunk_size) for stop in stops])
        assert_close(logits, expected, atol)
        assert store.groups[0].held.ravel().tolist() == list(map(len, naive.held()))
    return naive


@pytest.mark.parametrize(("kind", "schedule", "allocation"), SERVED)
def test_three_turns_equal_the_naive_version(kind, schedule, allocation):
    number = SERVED.index((kind, schedule, allocation))
    size = {"ratio": 0.25} if allocation == "pyramid" else SIZES[number % len(SIZES)]
    backends = [backend(native=True), backend(native=False)]
    naive = assert_as_naive(model(), backends, kind, schedule=schedule, allocation=allocation, **size)
    counts = set(map(len, naive.held()))
    assert min(counts) < len(IDS)
    assert (len(counts) == 1) == (allocation == "uniform")


PERIODIC = [(kind, allocation) for kind, (method, _) in METHODS.items() for allocation in method._allocations]


@pytest.mark.parametrize(("kind", "allocation"), PERIODIC)
def test_periodic_compression_equals_the_naive_version(kind, allocation):
    number = PERIODIC.index((kind, allocation))
    size = {"ratio": 0.25} if allocation == "pyramid" else SIZES[number % len(SIZES)]
    # An interval of 2 ends where the next prompt begins, and is shorter than a window. One of 7 skips an answer.
    settings = {"schedule": "periodic", "interval": (2, 3, 7)[number % 3], "allocation": allocation, **size}
    naive = assert_as_naive(model(), [backend(native=bool(number % 2))], kind, **settings)
    assert min(map(len, naive.held())) < len(IDS)


@pytest.mark.parametrize(
    ("kind", "threshold", "settings"),
    [
        ("keydiff", -0.2, {"schedule": "after_prompt"}),
        ("keydiff", 2.0, {"schedule": "periodic", "interval": 3}),  # above every score
        ("snapkv", 0.025, {"schedule": "before_question"}),
        ("tova", 0.025, {"schedule": "periodic", "interval": 2}),
        ("rkv", -0.012, {"schedule": "periodic", "interval": 5}),
    ],
)
def test_a_threshold_equals_the_naive_version(kind, threshold, settings):
    naive = assert_as_naive(
        model(), [backend(native=True), backend(native=False)], kind, threshold=threshold, **settings
    )
    assert max(map(len, naive.held())) < len(IDS)


@pytest.mark.parametrize("threshold", [-0.2, 2.0])
def test_a_threshold_may_leave_a_quantised_head_nothing(threshold):
    stock, backends = exactly_projected(64)
    assert_as_naive(stock, backends, "keydiff", 2e-3, schedule="periodic", interval=2, threshold=threshold, bits=8)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_ratio_may_leave_fewer_tokens_than_the_sinks(schedule):
    assert_as_naive(model(), [backend()], "sink", schedule=schedule, ratio=0.97)


@pytest.mark.parametrize(
    ("kind", "schedule", "allocation", "bits"),
    [
        ("sink", "while_decoding", "uniform", 2),
        ("tova", "while_decoding", "uniform", 8),
        ("h2o", "while_decoding", "heads", 4),
        ("keydiff", "while_decoding", "global", 2),
        ("keydiff", "before_question", "heads", 4),
        ("snapkv", "after_prompt", "heads", 2),
        ("expected_attention", "before_question", "global", 8),
    ],
)
def test_quantisation_goes_on_top(kind, schedule, allocation, bits):
    stock, backends = exactly_projected(64)
    assert_as_naive(stock, backends, kind, 2e-3, schedule=schedule, allocation=allocation, ratio=0.5, bits=bits)


MIXED = [
    Sink(ratio=0.5, schedule="while_decoding"),
    TOVA(budget=20, schedule="while_decoding", allocation="pyramid"),
    H2O(ratio=0.5, schedule="while_decoding", allocation="global"),
    H2O(ratio=0.3, schedule="before_question"),
    Random(ratio=0.5, schedule="while_decoding", allocation="heads"),
    KeyDiff(ratio=0.5, schedule="while_decoding", allocation="heads"),
    SnapKV(ratio=0.5, window=4, pool="mean", allocation="heads"),
    ExpectedAttention(ratio=0.5, schedule="before_question"),
    RKV(budget=40, window=6, interval=2, allocation="heads"),
    H2O(ratio=0.5, schedule="periodic", interval=3),
    ExpectedAttention(budget=41, schedule="periodic", interval=4),
    KeyDiff(threshold=-0.2, schedule="periodic", interval=3),
    KVzip(ratio=0.5, schedule="before_question"),
    KVzip(ratio=0.25, schedule="before_question", allocation="uniform"),
]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@torch.inference_mode()
def test_a_ragged_batch_from_one_prefill_equals_each_row_alone(architecture):
    packed = backend(architecture=architecture)
    prefill = packed.new_cache(shared_retention([strategy.retention() for strategy in MIXED]))
    feed(packed, prefill, IDS[:31], 9)
    rows = [(strategy, size) for strategy in MIXED for size in (1, 5)]
    stores = [new_cache(packed, strategy) for strategy, _ in rows]
    logits = {store: [] for store in stores}
    for store in stores:
        store.copy_from(prefill)
    while feeds := [
        Feed(store, IDS, stop := min(store.length + size, len(IDS)), stop - store.length)
        for store, (_, size) in zip(stores, rows, strict=True)
        if store.length < len(IDS)
    ]:
        for fed, found in zip(feeds, packed.forward(feeds), strict=True):
            logits[fed.cache].append(found)
    alone = {strategy: feed(packed, new_cache(packed, strategy), IDS, 84)[31:] for strategy in MIXED}
    for store, (strategy, _) in zip(stores, rows, strict=True):
        assert (torch.cat(logits[store]) - alone[strategy]).abs().max() < 5e-4, strategy


@pytest.mark.parametrize("strategy", MIXED[:-1], ids=lambda strategy: type(strategy).__name__)
def test_a_rewind_takes_back_a_compression(strategy):
    store = new_cache(backend(), strategy)
    feed(backend(), store, IDS[:38], 38)
    store.rewindable_from = 38
    feed(backend(), store, IDS[:38] + random_ids(4, seed=1), 1)
    store.rewind(38)
    store.open_turn(len(IDS))
    assert_close(feed(backend(), store, IDS, 7), feed(backend(), new_cache(backend(), strategy), IDS, 7)[38:])


def test_a_common_prefix_does_not_hold_the_replays_of_the_contexts_after_it():
    strategy = KVzip(ratio=0.5, schedule="before_question")
    common = backend().new_cache(shared_retention([strategy.retention()]))
    feed(backend(), common, IDS[:10], 10)
    store = new_cache(backend(), strategy)
    store.copy_from(common)
    feed(backend(), store, IDS[:40], 40)
    assert (store.evicted > 0, common.replays) == (True, {})


def test_a_subclass_of_snapkv_is_scored_in_its_own_way():
    class NewestSnapKV(SnapKV):
        def reads(self):
            return Reads(queries=1)

        def score(self, prompt):
            return prompt.positions + 0 * prompt.attention().sum()

    newest = NewestSnapKV(budget=12)
    window = Sink(budget=12, sinks=0, schedule="after_prompt")
    assert_close(*(feed(backend(), new_cache(backend(), strategy), IDS, 7) for strategy in (newest, window)))


def fed_cache(packed, strategy, prompt_tokens=40):
    store = new_cache(packed, strategy, [PromptSpan(0, prompt_tokens)])
    feed(packed, store, IDS, 16)
    return store


@pytest.mark.parametrize("allocation", ["heads", "global"])
@pytest.mark.parametrize("prompt_tokens", [5, 15, 40])
def test_no_allocation_decodes_with_the_places_that_a_sliding_window_leaves_unused(allocation, prompt_tokens):
    strategy = KeyDiff(budget=22, schedule="while_decoding", allocation=allocation)
    store = fed_cache(backend(architecture="gemma2"), strategy, prompt_tokens)
    assert store.groups[0].held.sum() == 2 * (9 + 22 + 9)  # two heads, and two layers with a window of 9


def test_a_periodic_budget_is_not_spent_on_tokens_that_have_left_a_sliding_window():
    packed = backend(architecture="gemma2")
    store = new_cache(packed, KeyDiff(budget=4, schedule="periodic", interval=2), [PromptSpan(0, 20)])
    feed(packed, store, IDS[:61], 1)  # the last compression was at 60
    sliding, whole, _ = ([row[row >= 0].min() for row in layer] for layer in store.groups[0].slot_positions())
    assert min(sliding) > 60 - 9 > min(whole)


def test_a_global_budget_holds_where_the_layers_lie_in_several_pools():
    split = backend_for(model())
    (group,) = split._groups
    split._groups = [LayerGroup((number,), (spec,)) for number, spec in zip(group.numbers, group.specs, strict=True)]
    strategy = KNorm(budget=22, schedule="while_decoding", allocation="global")
    held = [group.held[0].tolist() for group in fed_cache(split, strategy).groups]
    assert held == fed_cache(backend(), strategy).groups[0].held.tolist()
    assert sum(map(sum, held)) == 3 * 2 * 22


class Newest(PromptScored):
    def score(self, prompt):
        return prompt.positions


class Sloped(Newest):
    def layer_budget(self, prompt):
        return 25 - 5 * prompt.layer


def test_evicted_tokens_are_the_mean_over_the_heads_however_the_budget_is_shared_out():
    for strategy in (Sloped(), Newest(budget=20), KeyDiff(budget=20, allocation="pyramid")):
        assert fed_cache(backend(), strategy).evicted == 20
    for allocation in ("uniform", "heads"):
        assert fed_cache(backend(architecture="gemma2"), KeyDiff(budget=20, allocation=allocation)).evicted == 20


def test_a_pyramid_that_a_layer_budget_would_override_is_refused():
    with pytest.raises(ValueError, match="pyramid would have no effect"):
        Sloped(allocation="pyramid")


@pytest.mark.parametrize("given", [None, Reads(queries=-1), Reads(queries=2.5)])
def test_reads_that_cannot_be_kept_are_named(given):
    class Wrong(Newest):
        def reads(self):
            return given

    with pytest.raises(InputError, match=r"Wrong\.reads gave"):
        fed_cache(backend(), Wrong(ratio=0.5))


def test_a_batch_s_score_of_the_wrong_shape_is_named_when_it_compresses_a_prompt():
    class WithoutRows(BatchScored):
        def score_batch(self, held):
            return held.keys[0].norm(dim=-1)

    with pytest.raises(InputError, match=r"WithoutRows\.score_batch gave \[2, 40\]"):
        fed_cache(backend(), WithoutRows(ratio=0.5, schedule="after_prompt"))


def test_a_score_for_one_row_is_refused_once_heads_hold_unequally_many():
    class ShortKeys(Scored):
        def score(self, held):
            return -held.keys.norm(dim=-1)

    with pytest.raises(InputError, match="Subclass BatchScored"):
        fed_cache(backend(), ShortKeys(ratio=0.5, schedule="while_decoding", allocation="heads"))


def test_a_rotation_is_refused_where_the_model_s_is_not_known():
    class Rotating(PromptScored):
        def score(self, prompt):
            return (prompt.keys @ prompt.mean_rotation(range(3))).sum(dim=-1)

    with pytest.raises(InputError, match="rotary embedding is not known"):
        fed_cache(backend(architecture="gpt2"), Rotating(ratio=0.5))


@pytest.mark.parametrize("allocation", ALLOCATIONS)
def test_removing_half_leaves_at_most_six_tenths_of_the_full_cache_s_pages(allocation):
    packed = wide_backend()
    ids = random_ids(4106)
    stores = []
    for strategy in (Full(), KeyDiff(ratio=0.5, allocation=allocation)):
        stores.append(new_cache(packed, strategy, [PromptSpan(0, 4096)]))
        pool = stores[-1].groups[0].pool.slots
        before = pool.pages_in_use
        feed(packed, stores[-1], ids, 512)
    full, halved = stores
    assert 0.5 <= halved.allocated_bytes / full.allocated_bytes <= 0.6
    assert pool.pages_in_use - before <= 0.6 * before  # the other pages went back to the pool


@cache
def wide_backend():
    return backend_for(tiny_model(head_dim=64, max_position_embeddings=8192))
