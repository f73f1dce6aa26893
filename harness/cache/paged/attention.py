"""Attention over the paged cache in torch's own operations, which run on any device."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from harness.cache.constants import NEVER, TOTAL_ATTENTION, UNBOUNDED
from harness.cache.layers import LayerSpec
from harness.cache.paged.batch import DecodePlan, round_up
from harness.cache.paged.pool import PAGE, Contents
from harness.cache.retention import Retention
from harness.devices import Integers

FLASH_TAKES_NO_MASK = "FlashAttention 2 takes no mask, and an evicting cache needs one"
# torch prefers cuDNN on recent GPUs, and cuDNN builds a plan for each new number of keys.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Visibility:
    """Which keys each query of a prefill sees: a key is seen from its own position until its expiry."""

    query_positions: Tensor  # [rows, tokens]
    positions: Tensor  # [rows, heads, keys]; -1 where there is none
    expiry: Tensor | None = None  # [rows, heads, keys], the position of the first query that no longer sees it
    # Where every query sees all the keys before its own, and each head had this many before the chunk.
    causal_past: int | None = None
    # Under renumbering, the first `sinks` keys meet the queries as the model rotated them.
    sinks: int = 0
    shown_queries: Tensor | None = None  # [rows, tokens, heads, group, dim]

    def mask(self, tokens: slice = slice(None)) -> Tensor:
        """Tells whether each of those queries sees each key, as [rows, heads, tokens, keys]."""
        queries = self.query_positions[:, None, tokens, None]
        is_visible = self.positions.masked_fill(self.positions < 0, NEVER)[:, :, None] <= queries
        return is_visible if self.expiry is None else is_visible & (queries < self.expiry[:, :, None])


class AttentionKernel(Protocol):
    """No strategy has a kernel of its own, so a cache that has evicted nothing does the arithmetic of `full`."""

    name: str

    def fuses_prompts(self) -> bool:
        """Whether a causal prefill keeps no scores in memory."""
        return True

    def refusal(self, retention: Retention) -> str | None:
        """Why this kernel cannot serve that cache, or None if it can."""
        return None

    def decode_widths(self, pages: Integers) -> Integers:
        """The pages that a decode step lets each layer read, where it needs so many."""
        return round_up(pages)

    def decode(self, plan: DecodePlan, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Stores each row's key and value [rows, heads, dim], attends, and updates the statistics.

        The queries and the result are [rows, heads, group, dim].
        """

    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        """The queries and the result are [rows, tokens, heads, group, dim], and the rest [rows, heads, keys, dim]."""


class EagerAttention(AttentionKernel):
    """Attends by plain products and a softmax."""

    name = "eager"

    def fuses_prompts(self) -> bool:
        return False

    def decode(self, plan: DecodePlan, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spec = plan.pool.layers.specs[layer]
        shift = plan.shifts.get(spec.rotary) if spec.rotary else None
        if shift is not None:
            queries, keys = shift.of_queries_and_keys(queries, keys)
        plan.pool.write(layer, plan.write_slots[layer], keys, values)
        contents = plan.pool.read(layer, plan.addresses)
        if shift is not None and plan.sinks:
            # Only this copy of the sinks moves with the query, so no error builds up.
            shift.apply_(contents.keys[:, :, : plan.sinks])
        is_hidden = contents.positions < 0
        if spec.window < UNBOUNDED:
            expiry = window_expiry(contents.positions, spec, plan.sinks, plan.last_positions)
            is_hidden |= expiry <= plan.positions
        return self._attend_tokens(plan, layer, queries, contents, is_hidden[:, :, None]).to(queries.dtype)

    def _attend_tokens(self, plan: DecodePlan, layer: int, queries: Tensor, held: Contents, hidden: Tensor) -> Tensor:
        spec = plan.pool.layers.specs[layer]
        weights = spec.softmax(spec.scores(queries, held.keys).masked_fill_(hidden, -math.inf))
        if plan.is_observed:
            _record_attention(plan, layer, weights)
        return weights.to(held.values.dtype) @ held.values

    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        scores = prefill_scores(spec, queries, keys)
        if visible.shown_queries is not None:
            scores[..., : visible.sinks] = prefill_scores(spec, visible.shown_queries, keys[:, :, : visible.sinks])
        weights = spec.softmax(scores.masked_fill_(~visible.mask()[:, :, None], -math.inf)).to(values.dtype)
        return (weights.flatten(2, 3) @ values).view(*weights.shape[:4], -1).permute(0, 3, 1, 2, 4)


class FusedPrefillAttention(EagerAttention):
    """Uses SDPA for prompts. A single token takes plain products, which give the weights that some strategies need."""

    name = "sdpa"

    def fuses_prompts(self) -> bool:
        return True

    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        if visible.causal_past is not None:
            seen = visible.causal_past + queries.shape[1]
            return _grouped_sdpa(spec, queries, keys[:, :, :seen], values[:, :, :seen], None)
        mask = visible.mask().flatten(0, 1)[:, None]
        if visible.shown_queries is None:
            return _grouped_sdpa(spec, queries, keys, values, mask)
        # Each query stands at its own distance from the sinks, so their scores enter through the mask.
        # That needs float32, in which the kernel keeps its own scores.
        sinks = visible.sinks
        bias = torch.where(mask, 0.0, -math.inf).float().repeat(1, queries.shape[3], 1, 1)
        bias[..., :sinks] += prefill_scores(spec, visible.shown_queries, keys[:, :, :sinks]).flatten(0, 1)
        others = keys.to(torch.float32, copy=True)
        others[:, :, :sinks] = 0
        return _grouped_sdpa(spec, queries, others, values.float(), bias)


class SdpaAttention(FusedPrefillAttention):
    """Uses SDPA for single tokens too. It gives no weights."""

    def refusal(self, retention: Retention) -> str | None:
        return "SDPA gives no attention weights" if retention.needs_weights else None

    def _attend_tokens(self, plan: DecodePlan, layer: int, queries: Tensor, held: Contents, hidden: Tensor) -> Tensor:
        return _sdpa(plan.pool.layers.specs[layer], queries, held.keys, held.values, ~hidden)


class FlashAttention(FusedPrefillAttention):
    """Uses FlashAttention 2, for the full cache.

    It takes no mask, so a prompt that passes a layer's sliding window falls back on SDPA or plain products.
    """

    name = "flash_attention_2"

    def __init__(self) -> None:
        import flash_attn

        self._flash = flash_attn

    def refusal(self, retention: Retention) -> str | None:
        return None if retention.is_plain else FLASH_TAKES_NO_MASK

    def _attend_tokens(self, plan: DecodePlan, layer: int, queries: Tensor, held: Contents, hidden: Tensor) -> Tensor:
        spec = plan.pool.layers.specs[layer]
        # The full cache fills its slots from the first on, and holds nothing that it hides.
        lengths = (~hidden).sum(dim=-1, dtype=torch.int32).flatten()
        keys, values = (states.flatten(0, 1)[:, :, None] for states in (held.keys, held.values))
        output: Tensor = self._flash.flash_attn_with_kvcache(
            queries.flatten(0, 1)[:, None], keys, values, cache_seqlens=lengths, **_flash_options(spec)
        )
        return output.view(*queries.shape[:3], -1)

    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        if visible.causal_past is None:
            masked = FusedPrefillAttention if spec.softcap is None else EagerAttention
            return masked.prefill(self, spec, queries, keys, values, visible)
        seen = visible.causal_past + queries.shape[1]
        keys, values = (states[:, :, :seen].transpose(1, 2) for states in (keys, values))
        output: Tensor = self._flash.flash_attn_func(
            queries.flatten(2, 3), keys, values, causal=True, **_flash_options(spec)
        )
        return torch.unflatten(output, 2, queries.shape[2:4])


def window_expiry(positions: Tensor, spec: LayerSpec, sinks: int, last_positions: Tensor) -> Tensor:
    """When each key leaves a layer's own window or chunk. A sink stays if the queries' positions stop in time."""
    if spec.is_chunked:
        chunk_ends = positions - positions % spec.window + spec.window
        # Once the queries' positions stop, the last chunk slides along the stream.
        in_last_chunk = torch.where(positions < sinks, NEVER, positions + spec.reach(last_positions))
        return torch.where(chunk_ends <= last_positions, chunk_ends, in_last_chunk)
    expiry = positions + spec.window
    if not sinks:
        return expiry
    return torch.where((positions < sinks) & (expiry > last_positions), NEVER, expiry)


def prefill_scores(spec: LayerSpec, queries: Tensor, keys: Tensor) -> Tensor:
    """[rows, heads, group, tokens, keys]. A group's heads stand in for tokens, so that their keys are read once."""
    by_head = queries.permute(0, 2, 3, 1, 4)
    return spec.scores(by_head.flatten(2, 3), keys).view(*by_head.shape[:4], -1)


def _record_attention(plan: DecodePlan, layer: int, weights: Tensor) -> None:
    drawn = weights.mean(dim=2).view(-1, PAGE)
    pages = plan.addresses.pages(layer).long()
    for name in plan.pool.statistics:
        stored = plan.pool.slots.metadata[name][layer]
        if name == TOTAL_ATTENTION:
            stored.index_add_(0, pages, drawn)
        else:
            stored.index_copy_(0, pages, drawn)


def _grouped_sdpa(spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Each key-value head is a row of the kernel's batch, and its group shares its keys without a copy."""
    rows, _, heads, group, _ = queries.shape
    keys, values = (states.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for states in (keys, values))
    output = _sdpa(spec, queries.permute(0, 2, 3, 1, 4).flatten(0, 1), keys, values, mask)
    return torch.unflatten(output, 0, (rows, heads)).permute(0, 3, 1, 2, 4)


def _sdpa(spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """With no mask it is causal, and the last query sees the last key."""
    tokens = queries.shape[2]
    seen = keys.shape[2]
    if mask is None and tokens < seen:
        if keys.is_cuda:  # no other device has a kernel for a causal mask that is aligned at the end
            mask = causal_lower_right(tokens, seen)
        else:
            mask = keys.new_full((tokens, seen), -math.inf).triu_(seen - tokens + 1)
    with sdpa_kernel(_WITHOUT_CUDNN):
        return scaled_dot_product_attention(
            queries.to(keys.dtype), keys, values, attn_mask=mask, is_causal=mask is None, scale=spec.scale
        )


def _flash_options(spec: LayerSpec) -> dict[str, float]:
    return {"softmax_scale": spec.scale, "softcap": spec.softcap or 0.0}
