"""What a decode step of Llama-3.1-8B costs, counted on torch's meta device. `-rP` shows the figures.

torch's operations are counted at full size. The kernel cannot run there, so its loads and stores are traced in the
interpreter on a smaller batch of the same form, where its fixed costs weigh more, and are scaled by the cache's size.
"""

import contextlib
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig

from harness.cache import GROUP, H2O, Full, Retention, Sink
from harness.cache.layers import LayerGroup
from harness.cache.paged import allocator, reservation
from harness.cache.paged.attention import EagerAttention, FusedPrefillAttention
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import KVPool
from harness.engine.backends import attention_hook
from harness.engine.backends.base import Feed
from harness.engine.backends.graphs import DecodeGraphs
from harness.engine.backends.packed import PackedBackend
from harness.engine.gpu_kernels import attention, check
from harness.engine.gpu_kernels.attention import GPU_TILING, TritonAttention
from tests.gpu_kernels.compiling import LAYERS
from tests.simulated import stand_in_for_cuda

META = torch.device("meta")
HEADS = 8
TOKENS = 16_000
STREAM = [0] * (TOKENS + 100)
# They touch as much of their first argument as they return, or as their index names.
GATHERS = {"embedding", "index_select", "gather"}
SCATTERS = {"index_copy_", "scatter_"}
FREE = {"empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh"}


class Counter(TorchDispatchMode):
    """Counts operations, and the bytes that each reads and writes on the device."""

    def __init__(self):
        super().__init__()
        self.operations = self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        self.operations += 1
        touched = [*args, result]
        if name in GATHERS:
            touched[0] = result
        elif name in SCATTERS:
            touched = [*args[1:], args[-1]]
        if not func.is_view and name not in FREE:
            self.bytes += sum(
                own.nbytes for own in tree_leaves(touched) if isinstance(own, torch.Tensor) and own.is_meta
            )
        return result


@cache
def llama(layers):
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": HEADS}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=128_256, max_position_embeddings=131_072)
    with META:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    attention_hook.take_over(model, contextlib.ExitStack())
    return model


@pytest.fixture
def backend_of(monkeypatch):
    for module in (allocator, reservation):
        monkeypatch.setattr(module, "free_bytes", lambda device: 2**40)
    spec = replace(LAYERS["llama"], states=replace(LAYERS["llama"].states, heads=HEADS, device=META))
    kernel = TritonAttention(FusedPrefillAttention(), GPU_TILING)
    with torch.inference_mode():
        yield lambda layers, kernel=kernel: PackedBackend(llama(layers), [spec] * layers, kernel)


def filled(backend, retention, lengths, shares=1):
    """Caches as if fed so many tokens, of which each head has kept its share."""
    caches = [backend.new_cache(retention) for _ in lengths]
    for store, length in zip(caches, lengths, strict=True):
        (group,) = store.groups
        store.length = length
        store.open_from = length - length % GROUP if retention.bits else 0
        group.written = group.written + (length * np.array(shares)).astype(int)
    PagedCache.unshare(caches, 0)
    return caches


def step(backend, caches):
    backend.forward([Feed(store, STREAM, store.length + 1, 1) for store in caches])


def held_bytes(caches, bits):
    """For each token a key and a value of 128 numbers. A group of 32 quantised numbers has two scales of 16 bits."""
    return sum(int(store.groups[0].held.sum()) for store in caches) * 2 * 128 * (bits + 1 if bits else 16) / 8


def traced_share(traffic, retention, lengths, shares):
    """The bytes that the kernel moves for each byte that is held."""
    spec = LAYERS["llama"]
    budgets = (tuple(max(1, int(lengths[0] * share)) for share in shares),) if shares else None
    retention = replace(retention, budget=min(retention.budget, lengths[0] - 1), head_budgets=budgets)
    pool = KVPool(LayerGroup((0,), (spec,)), retention.bits, retention.statistics)
    caches = [PagedCache([pool], retention) for _ in lengths]
    for store, length in zip(caches, lengths, strict=True):
        while store.length < length:
            check._attend(ForwardPass({store: length}, check._StoringOnly()), spec, 0)
    traffic.is_counting = True
    check._attend(
        ForwardPass({store: store.length + 1 for store in caches}, TritonAttention(EagerAttention(), GPU_TILING)),
        spec,
        0,
    )
    return traffic.bytes / held_bytes(caches, retention.bits)


UNEVEN = [0.9, 0.1] * (HEADS // 2)
# The cache, the rows' lengths, and those of the traced batch.
BATCHES = {
    "one row": (Full().retention(), [TOKENS], [500]),
    "full": (Full().retention(), [TOKENS] * 32, [500]),
    "sink": (Sink(budget=1024).retention(), [TOKENS] * 32, [500]),
    "h2o": (H2O(budget=1024).retention(), [TOKENS] * 32, [500]),
    "uneven heads": (Retention(), [TOKENS] * 32, [800]),
    "unequal rows": (Full().retention(), [TOKENS] + [1000] * 31, [1000, 60, 60]),
    "4 bits": (Full(bits=4).retention(), [TOKENS + 1] * 32, [481]),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_step_moves_little_more_than_the_weights_and_the_cache(name, backend_of, interpreted, monkeypatch):
    retention, lengths, sample = BATCHES[name]
    shares = UNEVEN if name == "uneven heads" else None
    share = traced_share(interpreted, retention, sample, shares and shares[:2])
    launched = []
    monkeypatch.setattr(attention, "launch", lambda program, grid, arguments: launched.append(program))
    backend = backend_of(32)
    caches = filled(backend, retention, lengths, shares or 1)
    ForwardPass({store: store.length + 1 for store in caches}, backend.attention)  # the first sends whole tables
    with Counter() as counter:
        step(backend, caches)
    weights = sum(parameter.nbytes for parameter in llama(32).parameters())
    held = held_bytes(caches, retention.bits)
    moved = counter.bytes + share * held
    print(f"{name}: {moved / 1e9:.1f} GB moved for {weights / 1e9:.1f} + {held / 1e9:.1f}, the kernel {share:.3f}")
    assert launched.count(attention.decode.attend_split) == 32
    assert share >= 1
    assert 0.9 < moved / (weights + held) <= 1.15


def test_the_count_shows_the_copy_that_torch_s_path_makes(backend_of):
    backend = backend_of(1, EagerAttention())
    caches = filled(backend, Retention(), [TOKENS] * 32)
    with Counter() as counter:
        step(backend, caches)
    assert counter.bytes > 3 * held_bytes(caches, None)


def replayed_operations(backend, retention, rows):
    """The host's operations in each of 32 steps, in which every row opens a page."""
    backend.graphs = DecodeGraphs(META)
    operations = []
    with backend.reserving(retention, rows, TOKENS + 100):
        caches = filled(backend, retention, [TOKENS - 1 - GROUP * row for row in range(rows)])
        for _ in range(2):  # these capture the graph, and clear pages ahead
            step(backend, caches)
        for _ in range(GROUP):
            with Counter() as counter:
                step(backend, caches)
            operations.append(counter.operations)
    assert (backend.graphs.captures, backend.graphs.replays) == (1, GROUP + 2)
    return sorted(operations)


@pytest.mark.parametrize("name", ["full", "sink", "h2o", "4 bits"])
def test_a_replayed_step_s_operations_are_flat_in_layers_and_rows(name, backend_of, monkeypatch):
    stand_in_for_cuda(monkeypatch)
    monkeypatch.setattr(attention, "launch", lambda program, grid, arguments: None)
    retention = BATCHES[name][0]
    small, large = (replayed_operations(backend_of(layers), retention, rows) for layers, rows in ((2, 2), (32, 32)))
    print(f"{name}: {large[0]} to {large[-1]} operations")
    flat = slice(-1 if retention.bits else None)  # the step that closes a group writes its codes layer by layer
    assert small[flat] == large[flat]
    assert large[GROUP // 2] < 100
