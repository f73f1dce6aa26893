"""Learns a model's attention layers by running it, and picks the back end that gives its stock results."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import H2O, UNBOUNDED, Full, Retention, Sink
from harness.cache.paged.attention import (
    AttentionKernel,
    EagerAttention,
    FlashAttention,
    FusedPrefillAttention,
    SdpaAttention,
)
from harness.cache.paged.layers import LayerSpec, StateFormat
from harness.cache.paged.rotary import Rotary
from harness.device.free_memory import is_out_of_memory
from harness.engine.backends import attention_hook as attention
from harness.engine.backends.base import Backend, Feed, as_input, call_model
from harness.engine.backends.cuda_graphs import DecodeGraphs
from harness.engine.backends.packed import PackedBackend
from harness.engine.backends.stock import StockBackend
from harness.engine.native import fused_decoder, native_attention
from harness.errors import InputError, first_line
from harness.models.positions import PositionScheme

_PROBE_TEXT_TOKENS = 12
_GPTJ_BASE = 10_000
# The logits' error as a share of their spread. Rounding in 16 bits is large, so there only gross faults show.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.3}
# What a model raises when it is driven in a way that it was not written for.
_MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@torch.inference_mode()
def choose_backend(
    model: PreTrainedModel, sample_ids: Sequence[int], context: int, kernel: str = "auto", native: bool = False
) -> Backend:
    """Picks the fastest back end that gives the model's stock logits.

    `sample_ids` are some tokens of ordinary text. `kernel` is the setting that the model was loaded with.

    `native` allows the kernels for float32 on a CPU.
    """
    ids = list(sample_ids[: min(_PROBE_TEXT_TOKENS, context)])
    expected = _stock_logits(model, ids)
    reason = "it computes attention in code of its own"
    if PositionScheme.of(model.config).alibi:
        reason = "it adds ALiBi biases in its own attention code"
    elif attention.accepts_our_attention(model):
        stock = attention.stock_implementation(model)
        model.set_attn_implementation(attention.IMPLEMENTATION)
        try:
            specs = _layer_specs(model, ids[-1], distance=min(context - 1, 61))
            decoder = fused_decoder(model) if native else None
            for own_decoder in dict.fromkeys([decoder, None]):
                packed = PackedBackend(model, specs, _attention_kernel(kernel, specs, native), own_decoder)
                if _agrees(packed, ids, expected):
                    return packed
            reason = "its logits differ from stock transformers' when the harness holds its keys"
        except _MISFITS as error:
            reason = _misfit(error)
        model.set_attn_implementation(stock)

    for continues_in_chunks in (True, False):
        fallback = StockBackend(model, reason, continues_in_chunks)
        try:
            if _agrees(fallback, ids, expected):
                return fallback
        except _MISFITS as error:
            _misfit(error)
    raise InputError(f"{type(model).__name__} cannot run: its logits change when it is fed a piece at a time.")


def _stock_logits(model: PreTrainedModel, ids: list[int]) -> Tensor:
    try:
        return call_model(model, as_input(model, ids), range(len(ids)), use_cache=False)[0]
    except (AttributeError, TypeError, ValueError) as error:
        if model.config.get_text_config() is model.config:
            raise
        raise InputError(f"{type(model).__name__} cannot run on text alone: {first_line(error)}") from error


def _misfit(error: Exception) -> str:
    """Describes why a back end failed.

    Running out of memory is raised instead, since it must not choose a slower back end.
    """
    if is_out_of_memory(error):
        raise error
    return first_line(error)


def _attention_kernel(asked: str, specs: Sequence[LayerSpec], native: bool) -> AttentionKernel:
    if asked == "flash_attention_2":
        return FlashAttention()
    if asked == "eager" or any(spec.softcap is not None for spec in specs):
        return EagerAttention()
    if asked == "sdpa":
        return SdpaAttention()
    return native_attention() if native else FusedPrefillAttention()


@torch.inference_mode()
def use_cuda_graphs(backend: Backend, sample_ids: Sequence[int]) -> str | None:
    """Turns them on if they give the plain step's logits under each kind of cache. Otherwise it gives the reason."""
    if not isinstance(backend, PackedBackend):
        return "it runs on its own attention and cache"
    strategies = [Full(), Sink(budget=6, sinks=2), H2O(budget=6), Full(bits=8)]
    retentions = [strategy.retention() for strategy in strategies if not backend.refusal(strategy.retention())]
    ids = list(sample_ids[:_PROBE_TEXT_TOKENS])
    expected = torch.cat([_decoded(backend, retention, ids) for retention in retentions])
    backend.graphs = DecodeGraphs(expected.device)
    try:
        replayed = torch.cat([_decoded(backend, retention, ids) for retention in retentions])
    except _MISFITS as error:
        reason = f"its step cannot be captured ({_misfit(error)})"
    else:
        if _is_close(replayed, expected):
            return None
        reason = "a replayed step gives other logits than the plain one"
    backend.graphs = None
    return reason


def _decoded(backend: Backend, retention: Retention, ids: list[int]) -> Tensor:
    """Gives the logits of two conversations that are fed a token at a time."""
    rows = [(backend.new_cache(retention), stream) for stream in (ids, ids[::-1])]
    steps = [backend.forward([Feed(*row, stop, 1) for row in rows]) for stop in range(1, len(ids) + 1)]
    return torch.cat([logits for step in steps for logits in step])


def _agrees(backend: Backend, ids: list[int], expected: Tensor) -> bool:
    """Feeds the text in pieces, behind another conversation in the same batch."""
    other = backend.new_cache(Retention())
    tested = backend.new_cache(Retention())
    pieces = []
    for stop in (len(ids) // 2, len(ids) - 1, len(ids)):
        feeds = [Feed(other, ids[::-1], stop, 0), Feed(tested, ids, stop, stop - tested.length)]
        pieces.append(backend.forward(feeds)[1])
    return _is_close(torch.cat(pieces), expected)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    ours = actual.float()
    stock = expected.float()
    if not torch.equal(ours.isfinite(), stock.isfinite()):
        return False
    # Logits that are not finite are left to the guard, which reports them.
    ours, stock = (logits.nan_to_num(0.0, 0.0, 0.0) for logits in (ours, stock))
    return bool((ours - stock).std(-1).norm() <= _TOLERANCE[expected.dtype] * stock.std(-1).norm())


def _layer_specs(model: PreTrainedModel, token_id: int, distance: int) -> list[LayerSpec]:
    """Shows one token at two positions with attention switched off, so that only the rotation tells them apart."""
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or []
    foreign = set(layer_types) - {"full_attention", "sliding_attention"}
    if foreign:
        raise NotImplementedError(f"it has {min(foreign)} layers")
    frequencies = [buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    dim = getattr(config, "rotary_dim", None)
    if dim:  # GPT-J keeps a table of sines in place of its frequencies
        frequencies.append(1 / _GPTJ_BASE ** (torch.arange(0, dim, 2) / dim))
    # Made once and shared between layers, which can then share a step's rotation.
    layouts = cache(lambda dim: list(_rotary_layouts(frequencies, dim)))
    specs = []

    def observe(layer: int, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        extra = [name for name, value in options.items() if isinstance(value, Tensor) and name != "position_ids"]
        if extra:
            raise NotImplementedError(f"its attention takes {extra[0]}")
        dim = keys.shape[-1]
        rotary = _matching_rotary(layouts(dim), torch.cat([queries.flatten(1, 2), keys], dim=1), distance)
        window = options.get("sliding_window") or UNBOUNDED
        states = StateFormat(keys.shape[1], dim, values.shape[2], keys.dtype, keys.device)
        specs.append(LayerSpec(states, options.get("scaling") or dim**-0.5, options.get("softcap"), window, rotary))
        return values.new_zeros(*queries.shape[:3], values.shape[2])

    tokens = as_input(model, [token_id, token_id, 0, distance]).view(2, 2)
    attention.forward_with(model, observe, tokens, wanted=[0])
    slides = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    if slides and all(spec.window == UNBOUNDED for spec in specs):
        raise NotImplementedError("it does not tell its attention layers of its sliding window")
    return specs


def _rotary_layouts(frequencies: Sequence[Tensor], dim: int) -> Iterator[Rotary]:
    yield Rotary.build(torch.empty(0), dim)  # a layer without positions
    for inverse in frequencies:
        spare = dim - 2 * len(inverse)
        for offset in {0, spare} if spare >= 0 else ():
            yield from (Rotary.build(inverse, dim, interleaved, offset) for interleaved in (False, True))


def _matching_rotary(candidates: Sequence[Rotary], states: Tensor, distance: int) -> Rotary | None:
    """Gives the rotation that takes `states` [2, heads, dim] from the first position to the second, if there is one."""
    before, after = states.float()
    shifts = (rotary.shift(np.array([distance]), states.device) for rotary in candidates)
    errors = [float((shift.apply_(before.clone()) - after).norm()) for shift in shifts]
    rounding = max(1e-4, 2 * torch.finfo(states.dtype).eps) * float(after.norm())
    return candidates[errors.index(min(errors))] if min(errors) <= rounding else None
