"""What reading a prompt holds beside the cache, counted on the meta device for a layer of Llama-3.1-8B."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.cache import Full, Reads, Retention, Sink
from harness.cache.layers import LayerSpec, Rotary, StateFormat, group_layers
from harness.cache.paged import attention
from harness.cache.paged.attention import EagerAttention, FusedPrefillAttention
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import KVPool
from harness.cache.paged.replay import Replayer
from harness.records import PromptSpan

META = torch.device("meta")
LAYER = LayerSpec(StateFormat(8, 128, 128, torch.bfloat16, META), 0.1, rotary=Rotary.build(torch.ones(64), 128))
CONTEXT = 128_000
GB = 1e9


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not any(value.alias_info for value in func._schema.returns):
            for tensor in result if isinstance(result, tuple | list) else [result]:
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture(autouse=True)
def fused_sdpa(monkeypatch):
    """As on a GPU, where it keeps no scores, and turns a mask into numbers."""

    def sdpa(spec, queries, keys, values, mask):
        numbers = None if mask is None else mask.to(keys.dtype)
        return queries.new_empty(queries.shape), numbers

    monkeypatch.setattr(attention, "_sdpa", lambda *given: sdpa(*given)[0])


def feed(cache, stream, stop, kernel=FusedPrefillAttention):
    while cache.length < stop:
        forward_pass = ForwardPass({cache: stop}, kernel())
        keys = torch.empty(forward_pass.tokens, 8, 128, dtype=torch.bfloat16, device=META)
        forward_pass.attend(0, keys.new_empty(forward_pass.tokens, 8, 4, 128), keys, keys)


def holding(retention, tokens):
    """A cache that has been planned so far. No tensor on the meta device has values that could be missed."""
    cache = PagedCache([KVPool(*group_layers([LAYER]), retention.bits, retention.statistics)], retention)
    while cache.length < tokens:
        ForwardPass({cache: tokens}, FusedPrefillAttention())
    return cache


def test_a_replay_s_scores_do_not_grow_with_the_context():
    cache = holding(Retention(), CONTEXT)
    last_chunk = PromptSpan(0, CONTEXT, head_tokens=CONTEXT - 2048)
    with Allocations() as allocations:
        Replayer(cache, (0,) * CONTEXT, last_chunk, feed, lambda text: [0] * 12)("Repeat it.")
    # One copy of the layer's keys and values takes 0.52 GB, and its pool may grow once. All its scores would take 4.2.
    assert 0.5 * GB < allocations.peak < 2 * GB


@pytest.mark.parametrize(
    ("retention", "kernel"),
    [
        (Retention(read_for_others=Reads(total_attention=True)), FusedPrefillAttention),  # as h2o reads a prompt
        (Sink(budget=CONTEXT - 1).retention(), FusedPrefillAttention),
        (Full(bits=4).retention(), FusedPrefillAttention),
        (Retention(), EagerAttention),
    ],
)
def test_a_gpu_s_chunk_needs_hardly_more_memory_than_one_of_256(retention, kernel):
    cache = holding(retention, CONTEXT)
    ForwardPass({cache.fork(): CONTEXT + 2048}, kernel())  # the pool grows here
    peaks = []
    for tokens in (256, 2048):
        fork = cache.fork()
        with Allocations() as allocations:
            feed(fork, (), CONTEXT + tokens, kernel)
        peaks.append(allocations.peak)
    assert peaks[1] < 1.1 * peaks[0]
