"""What a GPU asks of a step, on a simulated one: few operations, few waits, and no tensor from the host."""

import time
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness import InputError
from harness.cache import (
    H2O,
    STRATEGIES,
    TOVA,
    ExpectedAttention,
    Full,
    KeyDiff,
    KVzip,
    PyramidKV,
    Recompute,
    Sink,
    SnapKV,
)
from harness.cache.paged import allocator, attention, reservation
from harness.cache.paged.page_tables import PagedCache
from harness.cache.strategies.kvpress import KVPress
from harness.engine import loop
from harness.engine.backends.base import Feed
from harness.engine.backends.fast_paths import has_graphs, use_cuda_graphs, use_fast_paths
from harness.engine.backends.graphs import DecodeGraphs
from harness.engine.backends.recompute import RecomputeBackend
from harness.engine.beams import BeamSearch
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import Generation, Limit, Scoring
from harness.engine.loop import Engine, Finished
from harness.engine.sampling import Sampler
from harness.records import PromptSpan
from harness.settings import ModelSettings, SamplingSettings
from tests.driving import backend_for
from tests.models import EOS, byte_tokenizer, random_ids, tiny_model
from tests.simulated import DEVICE, simulated

SAMPLING = SamplingSettings(temperature=0.8, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.2, min_new_tokens=99)
BUILT_IN = [
    kind(**({} if kind is Full else {"budget": 16}), **({"bits": bits} if bits else {}))
    for kind in STRATEGIES.values()
    if kind is not KVPress  # which runs others' code
    for bits in ((None,) if kind is Recompute else (None, 8, 4))
]
model = cache(tiny_model)


def label(strategy):
    return f"{type(strategy).__name__}-{getattr(strategy, 'bits', None)}"


@pytest.fixture
def device(monkeypatch):
    with simulated(monkeypatch) as simulation:
        yield simulation


def engine_with(backend, strategy, rows, tokens, sampling=SAMPLING, on=DEVICE):
    """The prompts differ in length, so that each row fills its pages and groups at steps of its own."""
    backend = RecomputeBackend(backend) if isinstance(strategy, Recompute) else backend
    engine = Engine(backend, on, 256, metered=False)
    for row in range(rows):
        ids, store = random_ids(20 + row, seed=row), backend.new_cache(strategy.retention())
        store.prompts = [PromptSpan(0, len(ids))]
        sampler = Sampler(sampling, {EOS}, ids, random_stream(0, str(row), 0, 0, "device"))
        kind = BeamSearch if sampling.num_beams > 1 else Generation
        engine.submit(
            kind(
                store, ids, sampler, ResponseText(byte_tokenizer(), ()), frozenset(), Limit(len(ids) + tokens, "length")
            )
        )
    return engine


def answers(engine):
    return [event.job.stream for event in engine.events() if isinstance(event, Finished)]


def step_costs(device, engine, steps, skipped=1):
    """The mean of the operations, and the most waits, over the steps after the first `skipped`."""
    for _ in range(skipped):
        engine.step()
    before, waits = device.operations, []
    for _ in range(steps):
        device.waits = 0
        assert engine.step() is not None
        waits.append(device.waits)
    return (device.operations - before) / steps, max(waits)


def test_the_simulation_refuses_mixed_tensors_and_counts_waits(device):
    there = torch.ones(3).to(DEVICE, non_blocking=True)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises((RuntimeError, TypeError)):
        there.numpy()
    assert device.waits == 0
    assert (there.tolist(), bool(there.any()), len(there[there > 0]), len(torch.ones(1).to(DEVICE))) == (
        [1] * 3,
        True,
        3,
        1,
    )
    assert device.waits == 4


@pytest.mark.parametrize("strategy", BUILT_IN, ids=label)
def test_sixteen_rows_take_hardly_more_operations_than_two_and_two_waits_at_most(device, strategy):
    backend = device.backend_for(model())
    skipped = 2 if strategy.retention().compressor else 1  # the step after the prefill compresses
    few, many = (
        step_costs(device, engine_with(backend, strategy, rows, 33 + skipped), 32, skipped) for rows in (2, 16)
    )
    assert many[0] <= 1.25 * few[0]
    assert max(few[1], many[1]) == (2 if strategy.retention().bits and not isinstance(strategy, Full) else 1)


def compression_costs(device, strategy, rows, layers):
    """The operations and waits of the step that compresses every row's prompt, and then picks a token."""
    engine = engine_with(device.backend_for(model(num_hidden_layers=layers)), strategy, rows, 3)
    return step_costs(device, engine, 1)


@pytest.mark.parametrize(
    ("strategy", "waits_a_row"),
    [
        *((kind(budget=16, schedule="after_prompt"), 0) for kind in (Sink, H2O, TOVA, KeyDiff, ExpectedAttention)),
        (SnapKV(budget=16), 0),
        (SnapKV(budget=16, bits=8), 1),
        (PyramidKV(budget=16, window=1), 0),
        (H2O(budget=16, schedule="while_decoding"), 0),
        (KVzip(budget=16), 1),  # the host has to know how many pages each head needs
        (KeyDiff(budget=16, allocation="heads"), 1),
        (KeyDiff(budget=16, bits=4), 1),  # and which scales are still in use
        (KeyDiff(budget=16, allocation="global", bits=4), 2),
    ],
    ids=lambda given: given if isinstance(given, int) else f"{label(given)}-{given.allocation}-{given.schedule}",
)
def test_a_compression_s_waits_do_not_grow_with_the_layers(device, strategy, waits_a_row):
    for rows, layers in ((1, 2), (3, 4)):
        assert compression_costs(device, strategy, rows, layers)[1] == 1 + rows * waits_a_row


def test_beams_are_ranked_with_one_wait(device):
    beams = SamplingSettings(num_beams=3, temperature=1.0, top_p=0.9)
    assert step_costs(device, engine_with(device.backend_for(model()), H2O(budget=16), 4, 8, beams), 5)[1] == 1


def test_scored_eviction_inside_prompts_takes_all_rows_at_once(device):
    backend, operations = device.backend_for(model()), []
    for rows in (2, 16):
        feeds = [Feed(backend.new_cache(H2O(budget=8).retention()), random_ids(40, row), 40, 1) for row in range(rows)]
        before, device.waits = device.operations, 0
        backend.forward(feeds)
        operations.append(device.operations - before)
    assert (operations[1] < 1.05 * operations[0], device.waits) == (True, 0)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("strategy", [Sink(budget=16, bits=4), SnapKV(budget=16), H2O(budget=16)], ids=label)
def test_a_second_device_gives_the_cpu_s_tokens_and_losses(monkeypatch, architecture, strategy):
    def results(backend, on):
        engine = engine_with(backend, strategy, 3, 16, on=on)
        engine.submit(Scoring(backend.new_cache(strategy.retention()), random_ids(70), "eos"))
        ended = [event for event in engine.events() if isinstance(event, Finished)]
        return [
            (event.tokens and [token.nll for token in event.tokens], event.job.cache.held_shares().tolist())
            for event in ended
        ]

    expected = results(backend_for(model(architecture), native=False), torch.device("cpu"))
    with simulated(monkeypatch) as device:
        assert results(device.backend_for(model(architecture)), DEVICE) == expected


def test_a_prompt_that_evicts_nothing_needs_no_mask(monkeypatch):
    masks, sdpa = [], attention._sdpa
    monkeypatch.setattr(attention, "_sdpa", lambda *given: masks.append(given[-1] is not None) or sdpa(*given))
    backend = backend_for(model(), native=False)
    for strategy in (Full(), Sink(budget=64), H2O(budget=64), SnapKV(budget=16), Sink(budget=16)):
        masks.clear()
        answers(engine_with(backend, strategy, 3, 1, on=torch.device("cpu")))
        assert masks == [strategy == Sink(budget=16)] * 2  # one call for each layer


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("strategy", [Full(), Sink(budget=24), H2O(budget=24, bits=8), SnapKV(budget=16)], ids=label)
def test_replayed_graphs_give_the_tokens_of_plain_steps(device, architecture, strategy):
    backend = device.backend_for(model(architecture))
    expected = answers(engine_with(backend, strategy, 9, 20))  # they are padded to 10 rows
    backend.graphs = DecodeGraphs(DEVICE)
    assert answers(engine_with(backend, strategy, 9, 20)) == expected
    assert backend.graphs.replays >= 12


def test_graphs_are_used_unless_a_step_waits_or_replays_wrongly(device):
    backend = device.backend_for(model(num_hidden_layers=1))
    norm, calls = backend._model.model.norm, []
    with norm.register_forward_hook(lambda module, inputs, output: output * float(output.any())):
        assert "cannot be captured (called a synchronizing" in use_cuda_graphs(backend, random_ids(8))
    with norm.register_forward_hook(lambda module, inputs, output: calls.append(0) or output * (-1) ** len(calls)):
        assert "other logits" in use_cuda_graphs(backend, random_ids(8))
    assert backend.graphs is None
    assert use_cuda_graphs(backend, random_ids(8)) is None
    assert backend.graphs.replays > 20


def test_auto_falls_back_with_a_note_where_true_is_refused(device):
    backend = device.backend_for(model(num_hidden_layers=1))
    settings = partial(ModelSettings, name="m", device="cuda", kernels="torch")
    with backend._model.model.norm.register_forward_hook(lambda module, inputs, output: output * float(output.any())):
        (note,) = use_fast_paths(backend, settings(), random_ids(8))
        with pytest.raises(InputError, match=r"model\.cuda_graphs cannot run on m: its step cannot be captured"):
            list(use_fast_paths(backend, settings(cuda_graphs=True), random_ids(8)))
    assert note.startswith("Warning: m decodes without CUDA graphs")
    assert (list(use_fast_paths(backend, settings(cuda_graphs=False), random_ids(8))), has_graphs(backend)) == (
        [],
        False,
    )


@pytest.mark.parametrize("strategy", [Full(), Sink(budget=40, bits=4)], ids=label)
def test_a_reserved_pool_keeps_its_place_from_one_conversation_to_the_next(device, strategy):
    backend = device.backend_for(model(num_hidden_layers=1))
    backend.graphs = DecodeGraphs(DEVICE)
    with backend.reserving(strategy.retention(), rows=2, tokens=100), torch.inference_mode():
        (pool,) = backend._pools.values()
        version = pool.version
        for _ in range(2):
            feeds = [(backend.new_cache(strategy.retention()), random_ids(100, row)) for row in range(2)]
            for stop in (63, 64, 65, 97, 98):
                backend.forward([Feed(*feed, stop, 0) for feed in feeds])
            del feeds
        assert pool.version == version
    assert pool.slots.take_spare_bytes() <= 34 * pool.slots.page_bytes


def test_neither_a_reservation_nor_growth_fills_the_device(device, monkeypatch):
    backend = device.backend_for(model())
    backend.graphs = DecodeGraphs(DEVICE)
    store = backend.new_cache(Full().retention())
    pool = store.groups[0].pool.slots
    for module in (allocator, reservation):
        monkeypatch.setattr(
            module, "free_bytes", lambda device: 2000 * pool.page_bytes - sum(pool._sizes) * pool.page_bytes
        )
    with backend.reserving(Full().retention(), rows=1000, tokens=1000):
        assert 1300 < sum(pool._sizes) <= 1410
        for pages in range(300, 496, 5):
            store.groups[0].written = np.full((2, 2), pages * 32)
            PagedCache.unshare([store], 0)
            assert pool.pages_in_use <= sum(pool._sizes) <= 2000


def test_reserved_room_that_no_cache_used_is_no_part_of_the_peak(device, monkeypatch):
    backend = device.backend_for(model())
    backend.graphs = DecodeGraphs(DEVICE)
    keeper = backend.new_cache(Full().retention())
    pool = keeper.groups[0].pool.slots
    monkeypatch.setattr(
        loop, "MemoryMeter", lambda device: SimpleNamespace(take_peak=lambda: sum(pool._sizes) * pool.page_bytes)
    )
    with backend.reserving(Full().retention(), rows=50, tokens=1000):
        engine, peaks = Engine(backend, DEVICE, 256), []
        for tokens in (100, 40):
            engine.submit(Scoring(backend.new_cache(Full().retention()), random_ids(tokens), "eos"))
            peaks += [event.measures.peak_memory_bytes for event in engine.events() if isinstance(event, Finished)]
    # Two layers, each with the empty page, the scratch page and the pages of two heads.
    assert peaks == [2 * (2 + 2 * pages) * pool.page_bytes for pages in (4, 2)]


def test_all_graphs_share_their_memory_until_a_wider_step_starts_it_afresh(device):
    backend = device.backend_for(model(num_hidden_layers=1))
    backend.graphs, memories = DecodeGraphs(DEVICE), []
    ids, full, quantised = random_ids(700), *(backend.new_cache(Full(bits=bits).retention()) for bits in (None, 8))
    for store, stop in ((full, 1), (full, 699), (full, 700), (quantised, 1)):
        backend.forward([Feed(store, ids, stop, 0)])
        memories.append([graph.graph.pool() for graph in backend.graphs._graphs()])
    (narrow,), _, (wide,), both = memories
    assert (narrow is wide, both) == (False, [wide, wide])


def test_a_capture_and_its_rehearsals_are_outside_the_clock(device, monkeypatch):
    backend = device.backend_for(model(num_hidden_layers=1))
    backend.graphs = DecodeGraphs(DEVICE)
    monkeypatch.setattr(time, "perf_counter", lambda: device.operations)
    engine = engine_with(backend, Full(), 1, 5)
    _, capturing, *replayed = [event.token.step_s for event in engine.events() if not isinstance(event, Finished)]
    assert backend.graphs.capture_s > capturing
    assert capturing == pytest.approx(replayed[0], rel=0.1)
