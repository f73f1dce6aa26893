"""FlashAttention 2 needs a GPU, so its two functions are stood in for by what its documentation says of them."""

import sys
from types import SimpleNamespace

import pytest
import torch

from harness.cache import Full, Sink
from tests.driving import feed, stock_logits
from tests.internals import Feed, choose_backend
from tests.models import random_ids, tiny_model


def attend(q, k, v, is_visible, softmax_scale, softcap):
    """Queries are [batch, tokens, heads, dim], and neighbouring heads share a key-value head."""
    k, v = (states.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for states in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * softmax_scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~is_visible, -torch.inf).softmax(-1), v).contiguous()


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@torch.inference_mode()
def test_a_ragged_batch_takes_one_call_for_each_layer(monkeypatch, architecture):
    calls = []

    def flash_attn_func(q, k, v, causal, **options):
        assert causal  # its mask is aligned to the bottom right
        return attend(q, k, v, torch.ones(q.shape[1], k.shape[1]).tril(k.shape[1] - q.shape[1]).bool(), **options)

    def flash_attn_with_kvcache(q, k, v, cache_seqlens, **options):
        calls.append(cache_seqlens.dtype)
        return attend(q, k, v, torch.arange(k.shape[1]) < cache_seqlens[:, None, None, None], **options)

    functions = SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn", functions)
    backend = choose_backend(tiny_model(architecture), random_ids(12), 1024, "flash_attention_2")
    assert (backend.name, backend.kernel) == ("packed", "flash_attention_2")
    assert "takes no mask" in backend.refusal(Sink().retention())
    rows = [(backend.new_cache(Full().retention()), random_ids(length, length)) for length in (5, 21, 40)]
    prompts = [feed(backend, cache, ids[:-1], 4) for cache, ids in rows]
    calls.clear()
    last = backend.forward([Feed(cache, ids, len(ids), 1) for cache, ids in rows])
    assert calls == [torch.int32] * 2
    for (_, ids), *logits in zip(rows, prompts, last, strict=True):
        torch.testing.assert_close(torch.cat(logits), stock_logits(tiny_model(architecture), ids), atol=5e-4, rtol=0)
